"""Tasks as ordinary functions: how arguments are given, stored, and fitted after a deploy."""

import functools
import json
from contextlib import closing
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Annotated, Any
from uuid import UUID, uuid4

import pytest
import sqlalchemy as sa
from cryptography.fernet import Fernet
from pydantic import AfterValidator, SecretStr
from sqlalchemy.orm import Session

from durable import (
    ConfigurationError,
    Context,
    Durable,
    EntityContext,
    ExecutionFailed,
    InvalidValue,
    Invocation,
    PermanentError,
    Retry,
    UsageError,
    Was,
    Worker,
    services,
)
from durable.testing import replay_history, save_history


@dataclass
class Order:
    id: int
    total: Decimal = Decimal(0)


@dataclass
class Cart:
    items: int = 0


@pytest.fixture
def send(app):
    @app.task
    def send(order_id: int, address: str, copy: bool = False) -> list:
        return [order_id, address, copy]

    return send


@pytest.fixture
def stranger(url):
    """A caller that has none of the tasks."""
    with closing(Durable(url)) as other:
        yield other


@pytest.fixture
def deploy(url):
    """Give it handlers by their tasks' names. It returns what `check` said, after a drain."""

    def deploy(**handlers):
        with closing(Durable(url)) as new:
            for name, handler in handlers.items():
                new.task(handler, name=name)
            problems = new.check()
            for blocked in new.list_executions(blocked=True):
                new.retry(blocked.id)
            Worker(new).drain()
            return problems

    return deploy


def results(*handles):
    return [handle.result(0) for handle in handles]


def test_every_spelling_gives_the_same_call(app, send, stranger, drain, engine):
    named = {"address": "a", "order_id": 7}
    handles = [
        send.invoke(7, "a"),
        send.invoke(address="a", order_id="7"),
        app.invoke(send.bind(7, "a"), priority=1),
        app.invoke(send, arguments=named),
        app.invoke("send", arguments=named),
        stranger.invoke("send", arguments=named),
        stranger.invoke(send.bind(7, "a")),
        *app.invoke_many([send.bind(7, "a"), Invocation(send.bind(7, "a"), priority=2)]),
        *app.invoke_many(send, [send.bind(7, "a")]),
        *stranger.invoke_many("send", [Invocation(arguments=named)]),
    ]
    with engine.begin() as conn:
        ids = [services.invoke(conn, send.bind(7, "a")).id]
        ids += [each.id for each in services.invoke_many(conn, [send.bind(7, "a")])]
        stored = conn.scalars(sa.text("SELECT payload->>'address' FROM durable.executions")).all()
    drain()

    assert [app.wait_for_result(each, timeout=0) for each in handles + ids] == [
        [7, "a", False]
    ] * 13
    assert stored == ["a"] * 13
    assert app.get_execution(handles[0]).payload == {"order_id": 7, "address": "a"}


def test_a_payload_and_arguments_are_never_taken_for_each_other(app, stranger, drain):
    echo = app.task(lambda value, other=None: [value, other], name="echo")
    lookalike = {"value": 1, "$durable": {"stored_as": None, "arguments": True}}
    handles = [
        app.invoke(echo, {"value": 1, "other": 2}),
        stranger.invoke("echo", lookalike),
        echo.invoke({"value": 1}, lookalike),
        stranger.invoke("echo", arguments={"other": (1, 2), "value": '"arguments"\0'}),
    ]
    drain()

    assert results(*handles) == [
        [{"value": 1, "other": 2}, None],
        [lookalike, None],
        [{"value": 1}, lookalike],
        ['"arguments"\0', (1, 2)],
    ]


def test_arguments_keep_their_types_and_are_validated_once(app, stranger, drain, clock):
    @app.task
    def typed(
        ctx, key: UUID, /, order: Order, n: Annotated[int, AfterValidator(lambda n: n + 1)], *, on
    ):
        ctx.sleep("nap", "1h")
        return key, order, n, on

    key, day = uuid4(), date(2027, 1, 31)
    loose = {"key": str(key), "order": {"id": 1, "total": "9.90"}, "n": 1, "on": day}
    handles = [
        typed.invoke(key, Order(1, Decimal("9.90")), 1, on=day),
        app.invoke(typed, arguments=loose),
        stranger.invoke("typed", arguments=loose),
    ]
    drain()
    clock.advance("1h")
    drain()

    expected = (key, Order(1, Decimal("9.90")), 2, day)
    assert [app.wait_for_result(each.id, timeout=0) for each in handles] == [expected] * 3


def test_a_wrong_call_is_refused_and_stores_nothing(app, send):
    @app.task
    def pay(order: Order, db: Session | None = None): ...

    batch = app.batch_task(name="batch")(lambda payloads: None)
    ported = app.task(lambda self, n, copy=False: None, name="ported")
    find = app.task(lambda _id: None, name="find")
    for call, why in [
        (lambda: ported.invoke(7, True), "name it ctx"),
        (lambda: find.invoke(7), "first parameter gets the context"),
        (lambda: send.invoke(7, "a", entity_id=1), "An option goes to app.invoke"),
        (lambda: send.bind(7), "needs the argument 'address'"),
        (lambda: send.bind(7, adress="a"), "no argument 'adress'. Did you mean 'address'"),
        (lambda: send.bind(7, "a", True, 1), "takes 3 arguments by position, not 4"),
        (lambda: send.bind(7, "a", order_id=8), "'order_id' twice"),
        (lambda: send.invoke("seven", "a"), "order_id: Input should be a valid integer"),
        (lambda: app.invoke(send), "needs the arguments 'order_id', 'address'"),
        (lambda: app.invoke(send, 7), "needs the argument 'address'"),
        (lambda: app.invoke("send", arguments={"order_id": 7}), "needs the argument"),
        (lambda: app.invoke("other", arguments=[7]), "values by their names"),
        (lambda: app.invoke("other", arguments={"$durable": 7}), "values by their names"),
        (lambda: app.invoke(send, 7, arguments={}), "contradict"),
        (lambda: app.invoke(send.bind(7, "a"), 8), "has its arguments already"),
        (lambda: app.invoke_many(pay, [send.bind(7, "a")]), 'was given to "pay"'),
        (lambda: app.invoke_many([7]), "which task"),
        (lambda: app.invoke_many(send), "a list of bound tasks"),
        (lambda: app.invoke(send.bind(7, "a"), debounce="1s"), "give a dedupe_key"),
        (lambda: pay.invoke({"id": 1, "totl": 2}), "Did you mean 'total'"),
        (lambda: pay.invoke("one"), "not a valid set of arguments"),
        (lambda: pay.invoke(Order(1), Session()), "is a Session"),
        (lambda: batch.invoke(1, 2), "one payload"),
        (lambda: app.invoke(batch, arguments={"payloads": [1]}), "is a batch task"),
        (lambda: app.task(lambda: 1, name="t", dead_letter=send.bind(7, "a")), "would be lost"),
    ]:
        with pytest.raises(InvalidValue, match=why):
            call()
    assert app.list_executions() == []


@pytest.mark.parametrize(
    ("first", "gets_one"),
    [
        *((it, True) for it in ("ctx", "context", "_", "_c: Any", "c: Context", "c: 'Context'")),
        *((it, True) for it in ("c: Context | None", "c: 'unimported.Context'", "ctx: 'Alias'")),
        *((it, False) for it in ("c", "c: Any", "context: str", "_id: str", "c: 'Alias'")),
    ],
)
def test_the_first_parameter_says_whether_a_handler_gets_a_context(first, gets_one):
    scope = {"Any": Any, "Context": Context}
    exec(f"def handler({first}): return 'called'", scope)
    task = Durable().task(scope["handler"])
    if gets_one:
        task.bind()
        with pytest.raises(UsageError, match="start it with invoke"):
            task("text")
    else:
        task.bind("text")
        assert task("text") == "called"


def test_a_task_that_is_called_runs_as_part_of_its_caller(app, send, drain):
    carts, others = app.entity("cart", Cart), app.entity("other", Cart)

    @carts.task
    def add(ctx: EntityContext[Cart], n: int, times: int = 1):
        ctx.state.items += ctx.step(f"count {n}", lambda: n * times)

    @carts.task
    def fill(ctx):
        add(ctx, 1)
        add(ctx=ctx, n=2, times=10)
        return ctx.step("send", send, 7, "a")

    meddle = others.task(lambda ctx: add(ctx, 1), name="meddle")
    filled, meddled = app.invoke(fill, entity_id=1), app.invoke(meddle, entity_id=1)
    app.invoke(add.bind(100, times=2), entity_id=1)
    with pytest.raises(InvalidValue, match=r"task.bind\(...\), entity_id="):
        add.invoke(1)
    drain()

    assert filled.result(0) == [7, "a", False]
    keys = [step.key for step in app.get_execution(filled).steps if step.kind == "step"]
    assert keys == ["count 1", "count 2", "send"]
    assert app.get_state(carts, 1) == Cart(221)
    with pytest.raises(ExecutionFailed, match='part of a call to "cart"'):
        meddled.result(0)


def test_a_bound_task_stands_in_each_call_of_a_context(app, send, drain):
    @app.task
    def order(n: int) -> Order:
        return Order(n)

    @app.task
    def parent(ctx, n: int, rounds: int = 2):
        if rounds == 2:
            ctx.continue_as_new(parent.bind(n + 1, 1))
        if rounds == 1:
            ctx.continue_as_new(arguments={"n": n + 1, "rounds": 0})
        outside = send.invoke(n, "once")
        started = [ctx.invoke("one", send.bind(n, "a")), outside]
        started += ctx.invoke_many("many", [order.bind(n), send.bind(n, "b")])
        return [
            *ctx.wait_for_all("all", started),
            ctx.invoke_and_wait("wait", "send", arguments={"order_id": n, "address": "c"}),
            *ctx.map("map", order, [order.bind(1), 2], concurrency=1),
            *ctx.map("mixed", [order.bind(3), send.bind(4, "d", True)], concurrency=1),
        ]

    handle = parent.invoke(5)
    drain()

    assert handle.result(0) == [
        *([7, "a", False], [7, "once", False], Order(7), [7, "b", False], [7, "c", False]),
        *(Order(1), Order(2), Order(3), [4, "d", True]),
    ]
    assert len(app.list_executions(task=send)) == 5


def test_schedules_events_batches_and_compensations_need_no_context(app, send, drain, clock):
    seen = []
    app.task(lambda: seen.append("tick"), name="tick", cron="0 * * * *")
    app.task(lambda event, n=1: seen.append((event, n)), name="heard", on_event="rang")
    undo = app.task(lambda *, result, n=2: seen.append((result, n)), name="undo")
    batch = app.batch_task(name="batch", wait=0)(lambda numbers: [n * 2 for n in numbers])

    @app.task
    def fails(ctx):
        ctx.step("do", lambda: None, compensate=undo)
        raise PermanentError

    app.schedule("hourly", send.bind(7, "a"), cron="0 * * * *")
    app.schedule("by name", "send", arguments={"order_id": 8, "address": "b"}, cron="0 * * * *")
    doubled = [batch.invoke(1), *app.invoke_many([batch.bind(2)])]
    fails.invoke()
    drain()
    app.emit("rang")
    clock.advance("1h")
    drain()

    assert sorted(seen, key=str) == [(None, 1), (None, 2), "tick"]
    assert results(*doubled) == [2, 4]
    ticks = sorted(each.result for each in app.list_executions(task=send))
    assert ticks == [[7, "a", False], [8, "b", False]]


def test_what_gives_only_a_payload_refuses_a_task_that_needs_more(app, send, drain):
    for options in ({"cron": "* * * * *"}, {"on_event": "rang"}):
        with pytest.raises(ConfigurationError, match="default"):
            app.task(send.handler, name="other", **options)
    done = []
    handle = app.task(
        lambda ctx: ctx.step("do", done.append, 1, compensate=send), name="t"
    ).invoke()
    drain()

    with pytest.raises(ExecutionFailed, match="also needs 'address'"):
        handle.result(0)
    assert done == []


Bumped = Annotated[int, AfterValidator(lambda n: n + 1)]


def takes_some(ctx, n: Bumped, extra: str = "none"):
    return n, extra


def takes_the_same_type(ctx, payload: Order):
    return payload


@pytest.mark.parametrize(
    ("letter", "given", "expected"),
    [
        (lambda ctx, payload: payload, {"n": 1}, {"order": {"id": 7, "total": "0"}, "n": 2}),
        (takes_some, {"n": 1, "note": "dropped"}, (2, "none")),
        (takes_the_same_type, {}, Order(7)),
        (lambda: "nothing", {"n": 1}, "nothing"),
    ],
)
def test_a_dead_letter_gets_the_arguments_that_it_names_or_else_a_payload(
    app, drain, letter, given, expected
):
    letter = app.task(letter, name="letter")

    @app.task(dead_letter=letter)
    def fails(order: Order, n: Bumped = 0, note: str = ""):
        raise PermanentError

    fails.invoke(Order(7), **given)
    drain()

    [sent] = app.list_executions(task=letter)
    assert app.wait_for_result(sent.id, timeout=0) == expected


def test_open_executions_outlast_a_new_default_a_new_order_and_a_declared_rename(send, deploy):
    def later(email: Annotated[str, Was("address")], order_id: int, copy=False, bcc: str = "x"):
        return [order_id, email, bcc]

    handle = send.invoke(7, "a")

    assert deploy(send=later) == []
    assert handle.result(0) == [7, "a", "x"]


@pytest.mark.parametrize(
    ("later", "why"),
    [
        (lambda order_id, email="default": None, "Was('address')"),
        (lambda order_id: None, "argument 'address'"),
        (lambda: None, "argument 'address'"),
        (lambda order_id, address, cents: None, "cents: Field required"),
    ],
)
def test_a_deploy_that_does_not_suit_the_arguments_blocks_until_one_does(
    app, send, deploy, later, why
):
    handle = send.invoke(7, "a")

    [problem] = deploy(send=later)
    deploy(send=later)  # which retries it, and that must not accept a default
    execution = app.get_execution(handle)
    assert why in problem.reason
    assert why in execution.blocked_reason
    assert execution.attempts == 0

    deploy(send=send.handler)
    assert handle.result(0) == [7, "a", False]


def test_a_field_that_is_renamed_within_an_argument_blocks_whoever_gave_it(app, stranger, deploy):
    @dataclass
    class Basket:
        count: int = 0

    def before(cart: Cart): ...

    def after(cart: Basket): ...

    handles = [
        app.task(before, name="job").invoke(Cart(5)),
        stranger.invoke("job", arguments={"cart": Cart(5)}),
        stranger.invoke("job", Cart(5)),
    ]

    assert sum(problem.count for problem in deploy(job=after)) == 3
    assert all('Was("items")' in app.get_execution(each).blocked_reason for each in handles)


def test_a_saved_history_has_the_arguments(app, drain, tmp_path):
    handle = app.task(lambda ctx, n, to: ctx.sleep(f"{n} {to}", "1h"), name="job").invoke(7, "a")
    drain()
    save_history(app, handle, path := tmp_path / "job.json")
    renamed = Durable()
    renamed.task(lambda ctx, n, address="a": ctx.sleep(f"{n} {address}", "1h"), name="job")

    replay_history(app, path)
    with pytest.raises(AssertionError, match="argument 'to'"):
        replay_history(renamed, path)


def test_no_arguments_are_not_a_payload_of_none(app, deploy):
    handle = app.task(lambda ctx: None, name="job").invoke()

    [problem] = deploy(job=lambda ctx, order: order)

    assert "order: Field required" in problem.reason
    assert app.get_execution(handle).blocked_reason


def test_a_caller_without_the_task_is_checked_by_the_worker(app, send, stranger, drain):
    app.task(lambda order: None, name="one")

    @app.task
    def pay(order: Order): ...

    failed = {
        "address: Field required": stranger.invoke("send", arguments={"order_id": 7}),
        "needs the argument 'address'": stranger.invoke("send", 7),
        "needs the argument 'order'": stranger.invoke("one"),
        "Did you mean 'total'": stranger.invoke("pay", arguments={"order": {"id": 1, "totl": 2}}),
    }
    blocked = stranger.invoke("send", arguments={"order_id": 7, "adress": "a"})
    drain()

    for why, handle in failed.items():
        with pytest.raises(ExecutionFailed, match=why):
            handle.result(0)
    assert "'adress'" in app.get_execution(blocked).blocked_reason


def test_a_handler_that_loses_its_context_does_not_run_again_over_its_steps(
    app, drain, deploy, clock
):
    ran = []
    handle = app.task(lambda ctx, n=1: ctx.sleep("nap", "1h"), name="job").invoke()
    drain()
    clock.advance("1h")

    [problem] = deploy(job=lambda c=None, n=1: ran.append(n))

    assert "takes no context" in problem.reason
    assert "takes no context" in app.get_execution(handle).blocked_reason
    assert ran == []


@pytest.mark.parametrize(
    ("handler", "payload"),
    [(lambda c, n=None: n, [7]), (lambda c, n: n, [7]), (lambda c: 7, [])],
)
def test_work_of_a_release_that_always_gave_a_context_is_neither_shifted_nor_failed(
    stranger, engine, deploy, handler, payload
):
    handle, lone, typed = (
        stranger.invoke("job", *payload),
        stranger.invoke("lone", 7),
        stranger.invoke("typed", 7),
    )
    with engine.begin() as conn:
        conn.exec_driver_sql("UPDATE durable.executions SET payload_lenient = DEFAULT")

    def annotated(n: int, copy=False):
        return n

    [problem] = deploy(job=handler, lone=lambda n: n, typed=annotated)

    assert "name it ctx" in problem.reason
    assert "name it ctx" in stranger.get_execution(handle).blocked_reason
    assert deploy(job=lambda ctx, n=7: n) == []
    assert results(handle, lone, typed) == [7] * 3


def test_a_default_never_takes_the_place_of_a_missing_argument(app, drain):
    def pay(account, amount, fee=0):
        return amount

    task = app.task(functools.wraps(pay)(lambda *args: pay(*args)), retry=Retry(attempts=1))
    handle = task.invoke("acme")
    drain()

    with pytest.raises(ExecutionFailed, match="'amount'"):
        handle.result(0)


def test_a_decorator_may_pass_arguments_on_or_supply_some(app, drain):
    def passes(fn):
        return functools.wraps(fn)(lambda *args, **kwargs: fn(*args, **kwargs))

    def supplies(fn):
        return functools.wraps(fn)(lambda *args: fn("db", *args))

    def spells_out(fn):
        return functools.wraps(fn)(lambda ctx, n, text="b": fn(ctx, n, text, db="db"))

    @app.task
    @passes
    def plain(n: int, text: str, *, db: str = "db"):
        return n, text, db

    @app.task
    @supplies
    def supplied(db: Session, n: int, text: str):
        return n, text, db

    @app.task
    @spells_out
    def explicit(ctx, n: int, text: str, db):
        return n, text, db

    def renames(fn):
        return functools.wraps(fn)(lambda c, given, *, db="db": fn(c, given, db))

    @app.task
    @renames
    def renamed(ctx, n: int, db):
        return n, "a", db

    handles = [task.invoke("1", text="a") for task in (plain, supplied, explicit)]
    handles += [app.invoke(renamed, "1"), renamed.invoke(n="1")]
    with pytest.raises(ConfigurationError, match=r"takes \*args"):
        app.task(passes(lambda *args: None), name="variadic")
    with pytest.raises(InvalidValue, match="needs the argument 'text'"):
        plain.invoke(1)
    drain()

    assert results(*handles) == [(1, "a", "db")] * 5


def test_a_secret_argument_is_stored_encrypted_and_survives_a_rotation(url, stranger, engine):
    old, new = (Fernet.generate_key().decode() for _ in range(2))

    def log_in(user: str, password: SecretStr):
        return password.get_secret_value()[::-1]

    with closing(Durable(url, secret_keys=[old])) as app:
        handle = app.task(log_in).invoke("ada", "hunter2")
    with engine.begin() as conn:
        stored = conn.scalar(sa.text("SELECT CAST(payload AS text) FROM durable.executions"))
    with closing(Durable(url, secret_keys=[new, old])) as app:
        assert app.rotate_secrets() == 1
    with closing(Durable(url, secret_keys=[new])) as app:
        app.task(log_in)
        Worker(app).drain()

    assert "hunter2" not in stored
    assert json.loads(stored)["user"] == "ada"
    assert stranger.wait_for_result(handle.id, timeout=0) == "2retnuh"


def test_a_task_invokes_in_the_cell_of_the_run(url):
    with closing(Durable(url, schemas=["eu", "us"])) as app:
        app.migrate()
        child = app.task(lambda ctx, n: (ctx.schema, n), name="child")
        parent = app.task(lambda n: child.invoke(n).id, name="parent")
        with pytest.raises(UsageError, match=r"app\.using"):
            parent.invoke(1)
        handle = app.using("us").invoke(parent.bind(1))
        Worker(app).drain()

        assert app.using("us").wait_for_result(handle.result(0), timeout=0) == ("us", 1)
