"""Each cause is set up for real, and its explanation read."""

import re
from contextlib import closing
from datetime import UTC, datetime, timedelta
from uuid import uuid4

import pytest
import sqlalchemy as sa
from pydantic import BaseModel
from sqlalchemy.orm import Session

from durable import Durable, ExecutionNotFound, PermanentError, Retry, Worker, services
from durable.models import LeaseRecord
from durable.services import leases
from durable.services.runs.claim import Claimant, claim
from durable.services.workers import rescue
from durable.services.workers.register import register_tasks, register_worker
from tests.support.barriers import eventually

NOON = datetime(2040, 3, 1, 12, tzinfo=UTC)
AT = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d UTC \([^)]+\)"


@pytest.fixture
def reads(url):
    """Asserts the whole text, read by an app that has no code. <time> is any moment."""
    with closing(Durable(url)) as operator:

        def reads(execution, expected):
            pattern = re.escape(expected).replace("<time>", AT).replace("<any>", ".+")
            sentence = operator.explain(execution)
            assert re.fullmatch(pattern, sentence), f"\n{sentence}\n{expected}"

        yield reads


@pytest.fixture
def idle_worker(app, engine):
    """A live worker's registration with nothing behind it, so that nothing moves."""

    def register(queues=("default",), tasks=None):
        worker_id, declared = uuid4(), tasks or app.tasks
        claimant = Claimant(worker_id, rescue.worker_lease(worker_id), list(queues))
        with engine.begin() as conn:
            leases.acquire(conn, claimant.lease_name, worker_id, timedelta(hours=1))
            register_tasks(conn, claimant.queues, declared)
            register_worker(conn, claimant, declared, 4)
        return claimant

    return register


def noop(ctx, payload=None):
    pass


def test_a_sleep_says_until_when_and_then_that_nobody_is_there_to_wake_it(app, drain, clock, reads):
    @app.task
    def remind(ctx):
        ctx.sleep_until("nap", NOON + timedelta(days=2))

    clock.move_to(NOON)
    handle = app.invoke(remind)
    drain()
    reads(handle, '"remind" is sleeping at step "nap" until 2040-03-03 12:00:00 UTC (in 2d).')

    clock.advance("2d3h")
    reads(
        handle,
        '"remind" was due to wake at step "nap" at 2040-03-03 12:00:00 UTC (3h ago), '
        'but no live worker serves queue "default".',
    )


@pytest.mark.parametrize(
    ("timeout", "until"),
    [(None, "with no timeout"), ("5h", "until 2040-03-01 17:<any> (in <any>)")],
)
def test_an_event_wait_names_the_event_the_match_and_the_deadline(
    app, drain, clock, reads, timeout, until
):
    @app.task
    def fulfil(ctx):
        ctx.wait_for_event("paid", "payment.settled", match={"order": 7}, timeout=timeout)

    clock.move_to(NOON)
    handle = app.invoke(fulfil)
    drain()
    event = 'event "payment.settled" matching {"order": 7}'
    app.emit("payment.settled", {"order": 8})
    reads(handle, f'"fulfil" is waiting at step "paid", {until}, for {event}.')

    app.emit("payment.settled", {"order": 7})
    reads(
        handle,
        f'"fulfil" has been sent the {event} that it awaits at step "paid", '
        'but no live worker serves queue "default".',
    )


def test_a_chain_of_children_is_followed_to_its_root(app, drain, reads):
    label = app.task(noop, name="label", queue="printer")

    @app.task
    def ship(ctx):
        ctx.invoke_and_wait("print", label)

    @app.task
    def fulfil(ctx):
        ctx.invoke_and_wait("ship", ship, timeout="2d")

    app.pause_queue("printer")
    handle = app.invoke(fulfil)
    drain()
    grandchild, child, _ = app.list_executions()
    reads(
        handle,
        f'"fulfil" is waiting at step "ship", until <time>, for its child "ship" {child.id}.\n'
        f'"ship" is waiting at step "print", with no timeout, for its child "label" {grandchild.id}'
        '.\n"label" has been due to start since <time>, but queue "printer" is paused.',
    )


def test_a_long_chain_loses_its_middle_and_keeps_its_root(app, drain, reads):
    @app.task
    def descend(ctx, depth: int):
        if depth:
            ctx.invoke_and_wait(f"from {depth}", descend, depth - 1)
        ctx.sleep("bottom", "1h")

    handle = app.invoke(descend, 20)
    drain()
    reads(
        handle,
        '"descend" is waiting at step "from 20"<any>\n<any>"from 19"<any>\n<any>"from 18"<any>\n'
        '"descend" is waiting, through 15 more executions, for "descend" <any>.\n'
        '"descend" is waiting at step "from 1", <any>.\n'
        '"descend" is sleeping at step "bottom" until <time>.',
    )


def test_a_gather_counts_what_is_left_and_a_race_names_its_branches(app, drain, reads):
    @app.task
    def part(ctx, hours: int):
        ctx.sleep("work", f"{hours}h")

    @app.task
    def gather(ctx):
        ctx.wait_for_all("parts", ctx.invoke_many("start", part, [0, 1, 2]))

    @app.task
    def race(ctx, other: str):
        ctx.wait_for_any("first", {"stop": ctx.subscribe("stop", "halt"), "done": other})

    gathering = app.invoke(gather)
    racing = app.invoke(race, str(gathering))
    drain()
    slow = next(each for each in app.list_executions(task=part) if each.payload == 1)
    reads(
        racing,
        '"race" is waiting at step "first", with no timeout, for event "halt" or '
        f'"gather" {gathering}.\n"gather" is waiting at step "parts", with no timeout, '
        "for 2 of 3 "
        f'executions, among them its child "part" {slow.id}.\n"part" is sleeping <any>.',
    )


@pytest.mark.parametrize(
    ("timeout", "way_out"),
    [(None, "until one of them is cancelled"), ("1h", "until a timeout at <time>")],
)
def test_executions_that_wait_on_each_other_are_found_behind_a_harmless_wait(
    app, drain, reads, timeout, way_out
):
    @app.task
    def nap(ctx):
        ctx.sleep("nap", "1d")

    @app.task
    def wait(ctx):
        others = ctx.wait_for_event("told", "others")
        ctx.wait_for_all("others", others, timeout=timeout)

    harmless, outsider, first, second = (app.invoke(task) for task in (nap, wait, wait, wait))
    app.emit("others", [str(harmless), str(first)], to=outsider)
    app.emit("others", [str(harmless), str(second)], to=first)
    app.emit("others", [str(first)], to=second)
    drain()
    reads(
        outsider,
        f'"wait" is waiting <any> "wait" {first}.\n"wait" is waiting <any> "wait" {second}.\n'
        f'"wait" is waiting <any> "wait" {first}, so they are waiting on each other {way_out}.',
    )


def test_a_backoff_names_the_error_and_so_does_the_failure(app, drain, clock, reads):
    def charge():
        raise ConnectionError("the bank\nis away.")

    @app.task(retry=Retry(attempts=2, delay="1h"))
    def pay(ctx):
        ctx.step("charge", charge)

    handle = app.invoke(pay)
    drain()
    failure = 'after 1 failed attempt in step "charge" (ConnectionError: the bank is away)'
    reads(handle, f'"pay" is backing off until <time> {failure}.')
    clock.advance("1h")
    reads(handle, f'"pay" has been due a retry since <time> {failure}, but no live worker <any>.')
    drain()
    reads(handle, '"pay" failed in step "charge" at <time> after 2 attempts: <any>bank is away.')


@pytest.mark.parametrize(
    ("task_options", "worker_options", "reason"),
    [
        ({"concurrency": 1}, {}, "its task is at its concurrency limit of 1"),
        ({"group_concurrency": 1}, {}, 'group "acme" is at its concurrency limit of 1'),
        (
            {"rate_limit": (1, "1h")},
            {},
            "its task is at its rate limit of 1 start in 1h until <time>",
        ),
        (
            {},
            {"concurrency": 1},
            'the workers of queue "default" have no free thread, with 1 execution ahead of it',
        ),
    ],
)
def test_a_limit_that_is_reached_is_named(
    app, start_worker, gate, reads, task_options, worker_options, reason
):
    export = app.task(lambda ctx: gate.pass_through(), name="export", **task_options)
    running = app.invoke(export, group="acme")
    start_worker(**worker_options)
    gate.await_arrival()
    _, held = app.invoke_many(export, [None, None], group="acme")

    reads(running, '"export" is running in worker <any> on <any>.')
    eventually(lambda: len(app.list_executions(status="pending")) == 2)
    reads(held, f'"export" has been due to start since <time>, but {reason}.')
    app.cancel(running, reason="Too slow")
    reads(running, '"export" is running in <any>, and stops at its next ctx call: Too slow.')
    gate.open()


def test_a_limit_with_room_left_is_not_blamed(app, idle_worker, reads):
    export = app.task(noop, concurrency=1, group_concurrency=1, rate_limit=(1, "1h"))
    idle_worker()
    reads(
        app.invoke(export, group="acme"),
        '"noop" has been due to start since <time>, and a worker is about to take it.',
    )


def test_a_window_is_named_only_while_it_is_closed(app, idle_worker, clock, reads):
    nightly = app.task(noop, window=("22:00", "06:00"), timezone="Europe/Berlin")
    idle_worker()
    clock.move_to(NOON)
    handle = app.invoke(nightly)
    reads(handle, "<any>, but its task runs only in the window from 22:00 to 06:00 Europe/Berlin.")
    clock.advance("10h")
    reads(handle, "<any>, and a worker is about to take it.")


def test_a_batch_that_is_gathering_says_how_full_it_is(app, idle_worker, reads):
    @app.batch_task(size=10, wait="1h")
    def index(ctx, documents):
        pass

    idle_worker()
    handle, _ = app.invoke_many(index, [1, 2])
    reads(handle, "<any>, but its batch has 2 of 10 members, and gathers until <time>.")

    app.set_limit(index, group="paused", concurrency=0)
    app.invoke_many(index, range(20), group="paused")
    reads(handle, "<any>, but its batch has 2 of 10 members, and gathers until <time>.")


def test_a_queue_or_task_that_nobody_serves_comes_with_the_nearest_name(app, idle_worker, reads):
    app.task(noop, name="send_email", queue="emails")
    retired = app.task(noop, name="send_mail", queue="emails")
    idle_worker(["elsewhere"])
    idle_worker(["emails"], {"send_email": app.tasks["send_email"]})

    near = '(the nearest known name is "send_email")'
    for typo in ("sned_email", "SEND_EMAIL", "shop.notifications.tasks.send_email"):
        reads(app.invoke(typo), f'<any>, but no worker has ever declared task "{typo}" {near}.')
    reads(app.invoke("xyz"), '<any>, but no worker has ever declared task "xyz".')
    reads(
        app.invoke(retired),
        f'<any>, but no live worker of queue "emails" has task "send_mail" {near}.',
    )
    reads(
        app.invoke("send_email", queue="email"),
        '<any>, but no live worker serves queue "email" (the nearest known name is "emails").',
    )


def test_a_dead_owner_means_that_a_takeover_is_due(app, engine, idle_worker, reads):
    handle = app.invoke(app.task(noop))
    owner = idle_worker()
    with engine.begin() as conn:
        assert claim(conn, owner, 1, ["noop"], 1)
        conn.execute(sa.update(LeaseRecord).values(expires_at=sa.func.now()))
    due = '"noop" was running in worker <any>, which has lost its lease, so a takeover is due'
    reads(handle, f"{due}, but no worker is alive to make it.")
    idle_worker()
    reads(handle, f"{due}.")


def test_a_stored_step_that_the_deployed_code_cannot_read_is_named(app, url, drain, clock, reads):
    class Before(BaseModel):
        cents: int

    class After(Before):
        currency: str

    def release(model):
        def pay(ctx):
            ctx.step("quote", lambda: Before(cents=5), returns=model)
            ctx.sleep("nap", "1m")

        return pay

    handle = app.invoke(app.task(release(Before)))
    drain()
    clock.advance("1m")
    with closing(Durable(url)) as deployed:
        deployed.task(release(After))
        Worker(deployed).drain()
    reads(
        handle,
        '"pay" is blocked because the deployed code cannot read it: step "quote" is not a valid '
        "<any>(currency: Field required); it is tried again at <time>.",
    )


def test_a_failure_leads_on_to_the_compensation_that_is_still_owed(app, drain, reads):
    release = app.task(noop, name="release")
    refund = app.task(noop, name="refund", queue="bank")

    @app.task
    def fulfil(ctx):
        ctx.step("reserve", int, compensate=release)
        ctx.step("charge", int, compensate=refund)
        raise PermanentError("out of stock")

    app.pause_queue("bank")
    handle = app.invoke(fulfil)
    drain()
    [releasing], [refunding] = (app.list_executions(task=task) for task in (release, refund))
    failed = '"fulfil" failed at <time>: PermanentError: out of stock'
    paused = f'"refund" {refunding.id}.\n"refund" <any>, but queue "bank" is paused.'
    reads(handle, f"{failed}; undoing it falls to {paused}")
    reads(releasing, f'"release" may not start before the end of {paused}')

    app.resume_queue("bank")
    drain()
    reads(handle, f"{failed}.")


def test_a_delay_a_completion_and_a_cancellation(app, drain, reads):
    task = app.task(noop)
    done, later = app.invoke(task), app.invoke(task, run_at=NOON)
    drain()
    reads(done, '"noop" completed at <time>.')
    reads(later, '"noop" is due to start at 2040-03-01 12:00:00 UTC (in <any>).')
    app.cancel(later, reason="\x1b[2Jgone")
    reads(later, '"noop" was cancelled at <time>: \\x1b[2Jgone.')


def test_an_unknown_execution_is_an_error(app):
    with pytest.raises(ExecutionNotFound):
        app.explain(uuid4())


def test_the_service_reads_in_the_callers_transaction_and_schema(empty_url):
    with closing(Durable(empty_url, schema="jobs")) as app:
        app.migrate()
        with Session(app.database.engine.execution_options(**app.execution_options)) as session:
            invoked = services.invoke(session, "uncommitted")
            assert 'declared task "uncommitted"' in services.explain(session, invoked)
