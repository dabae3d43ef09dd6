"""Races between transactions, each forced at every point and in both orders."""

from contextlib import closing
from itertools import count

import pytest
import sqlalchemy as sa
from psycopg.errors import SerializationFailure

from durable import Durable, ExecutionBusy, services
from durable.db.urls import parse_url
from durable.models import Execution, StepKind
from durable.services.executions.cancel import cancellation
from durable.services.executions.fence import Verdict
from durable.services.executions.finish import end
from durable.services.steps.save import StoredStep
from durable.services.steps.wait import Undecided, evaluate_waits
from durable.services.workers.register import register_tasks
from durable.sql.contention import PATIENCE
from tests.support.claims import KEEP, REMOVE_AT_ONCE
from tests.support.interleaving import every_interleaving
from tests.support.invariants import broken_invariants

_numbers = count()


@pytest.fixture
def race(engine):
    def run(set_up, **options):
        every_interleaving(engine, set_up, **options)
        with engine.connect() as conn:
            assert broken_invariants(conn) == {}

    return run


@pytest.fixture
def state(engine):
    """An execution's status; for a running one that is flagged, the status that it will get."""

    def read(execution):
        shown = sa.func.coalesce(Execution.stop_status, Execution.status)
        with engine.connect() as conn:
            return conn.scalar(sa.select(shown).filter_by(id=getattr(execution, "id", execution)))

    return read


@pytest.fixture
def settles(puppeteer):
    return lambda *outcomes: [lambda: puppeteer.settle(*outcomes)]


@pytest.fixture
def cancels(puppeteer):
    return lambda one: [lambda: puppeteer.do(None, lambda c: end(c, [cancellation(one, None)]))]


class Waits:
    """An actor that looks at a wait, and suspends unless the look decided it."""

    def __init__(self, puppeteer, waiter, *branches, **options):
        self._puppeteer, self._waiter = puppeteer, waiter
        self._branches, self._options = branches, options
        self.is_decided = False

    def __iter__(self):
        return iter([self._evaluate, self._suspend])

    def _evaluate(self):
        answer = self._waiter.evaluate(*self._branches, **self._options)
        self.is_decided = isinstance(answer, StoredStep)
        return answer

    def _suspend(self):
        return self.is_decided or self._puppeteer.settle(self._waiter.suspension())


@pytest.mark.parametrize("ending", ["completion", "failure"])
def test_a_wait_that_registers_while_its_target_settles_wakes(
    race, puppeteer, state, settles, ending
):
    def set_up():
        waiter, target = puppeteer.running(), puppeteer.running()
        waits = Waits(puppeteer, waiter, target)

        def check():
            assert waits.is_decided or state(waiter) == "pending"

        return waits, settles(getattr(target, ending)()), check

    race(set_up)


def test_a_wait_that_registers_while_a_parent_completes_wakes(race, puppeteer, state, settles):
    def set_up():
        waiter, parent = puppeteer.running(), puppeteer.running()
        parent.spawn()  # so its flag cannot show that it has gained a waiter
        waits = Waits(puppeteer, waiter, parent)

        def check():
            assert waits.is_decided or state(waiter) == "pending"

        return waits, settles(parent.completion()), check

    race(set_up)


def test_a_wait_that_registers_while_its_event_is_delivered_wakes(race, puppeteer, scene, state):
    def deliver():
        scene.deliver()
        return scene.is_delivered() or Verdict.BUSY

    def set_up():
        waiter = scene.reader(event := f"event {next(_numbers)}")

        def emit():
            puppeteer.do(None, lambda conn: services.emit(conn, event))

        def suspend():
            return waiter.taken or puppeteer.settle(waiter.puppet.suspension(waiter.key))

        def check():
            assert waiter.taken or state(waiter) == "pending"

        return [waiter.evaluate, suspend], [emit, deliver], check

    race(set_up)


def test_two_settlements_together_wake_those_who_gather_both(race, puppeteer, state, settles):
    def set_up():
        a, b, *waiters = (puppeteer.running() for _ in range(4))
        waiters[0].suspend_on(a, b, kind=StepKind.WAIT_FOR_ALL)
        waiters[1].suspend_on(b, a, kind=StepKind.WAIT_FOR_ALL)

        def check():
            assert [state(waiter) for waiter in waiters] == ["pending"] * 2

        return settles(a.completion()), settles(b.completion()), check

    race(set_up, both_orders=False)


class Spawns:
    def __init__(self, child):
        self._child, self.grandchild = child, None

    def __iter__(self):
        yield self._spawn

    def _spawn(self):
        verdict, self.grandchild = self._child.spawn()
        return verdict


@pytest.mark.parametrize("how", ["fails", "fails and is removed", "is cancelled"])
def test_a_grandchild_started_while_the_parent_ends_is_cancelled_or_never_exists(
    race, puppeteer, state, settles, cancels, how
):
    def set_up():
        parent = puppeteer.running()
        child = parent.running_child()
        spawns = Spawns(child)
        failure = parent.failure(KEEP if how == "fails" else REMOVE_AT_ONCE)

        def check():
            assert state(child) == "cancelled"
            assert state(spawns.grandchild) in ("cancelled", None)

        return cancels(parent) if how == "is cancelled" else settles(failure), spawns, check

    race(set_up)


@pytest.mark.parametrize("isolation", ["AUTOCOMMIT", "REPEATABLE READ"])
@pytest.mark.parametrize("whose", ["the engine's", "the session's"])
def test_no_isolation_level_leaves_an_orphan(race, url, puppeteer, state, isolation, whose):
    host = sa.create_engine(parse_url(url), isolation_level=isolation)
    app = Durable(host)

    def cancel(parent):
        if whose == "the engine's":
            return app.cancel(parent)
        try:
            with host.begin() as conn:
                return app.cancel(parent, session=conn)
        except sa.exc.OperationalError as error:
            if not isinstance(error.orig, SerializationFailure):
                raise
            return Verdict.BUSY

    def set_up():
        parent = puppeteer.running()
        spawns = Spawns(parent.running_child())

        def check():
            assert state(parent) == "cancelled"
            assert state(spawns.grandchild) in ("cancelled", None)

        return [lambda: cancel(parent)], spawns, check

    with closing(app):
        cancel(puppeteer.running())  # so that no first-use statement shifts the points
        race(set_up, both_orders=False)
    host.dispose()


def test_a_cancel_and_a_completion_agree_on_one_final_state(
    race, puppeteer, state, settles, cancels
):
    def set_up():
        running, answers = puppeteer.running(), []
        [cancel] = cancels(running)

        def check():
            assert state(running) == ("cancelled" if answers[-1] == [Verdict.OK] else "completed")

        return (
            [lambda: answers.append(cancel()) or answers[-1]],
            settles(running.completion()),
            check,
        )

    race(set_up)


@pytest.mark.parametrize("ending", ["completion", "failure"])
def test_a_cascade_meets_the_end_of_what_its_child_awaits(race, puppeteer, state, settles, ending):
    def set_up():
        parent, awaited = puppeteer.running(), puppeteer.running()
        child = parent.running_child()
        child.suspend_on(awaited)

        def check():
            assert (state(parent), state(child)) == ("failed", "cancelled")
            assert state(awaited) == ("completed" if ending == "completion" else "failed")

        return settles(parent.failure()), settles(getattr(awaited, ending)()), check

    race(set_up)


def test_a_parent_is_cancelled_while_its_awaited_child_completes(
    race, puppeteer, state, settles, cancels
):
    def set_up():
        parent = puppeteer.running()
        child = parent.running_child()
        parent.suspend_on(child)

        def check():
            assert (state(parent), state(child)) in [
                ("cancelled", "cancelled"),
                ("cancelled", "completed"),
            ]

        return cancels(parent), settles(child.completion()), check

    race(set_up)


def test_a_race_registers_on_two_of_which_one_awaits_the_other(race, puppeteer, state, settles):
    def set_up():
        racer, x, y = (puppeteer.running() for _ in range(3))
        x.suspend_on(y)
        waits = Waits(puppeteer, racer, x, y)

        def check():
            assert state(x) == "pending"
            assert waits.is_decided or state(racer) == "pending"

        return waits, settles(y.completion()), check

    race(set_up)


def test_a_result_goes_to_a_waiter_whose_failure_cascades_to_that_child(
    race, puppeteer, state, settles
):
    def set_up():
        parent = puppeteer.running()
        child = parent.running_child()
        parent.prepare_to_suspend(child)

        def check():
            assert (state(parent), state(child)) in [
                ("failed", "cancelled"),
                ("failed", "completed"),
            ]

        return settles(parent.failure()), settles(child.completion()), check

    race(set_up)


def test_a_child_timeout_and_the_childs_completion_agree(race, puppeteer, app, state, settles):
    def set_up():
        parent = puppeteer.running()
        child = parent.running_child()

        def check():
            [wait] = [step for step in app.get_execution(parent).steps if step.key == "wait"]
            # A child that completes between the deadline and the look is late, and stays complete.
            assert (wait.status, state(child)) in [
                ("timed_out", "cancelled"),
                ("timed_out", "completed"),
                ("completed", "completed"),
            ]
            ended_at = app.get_execution(child).ended_at
            assert wait.status == "completed" or ended_at > wait.deadline

        waits = Waits(puppeteer, parent, child, timeout=0, child=child)
        return waits, settles(child.completion()), check

    race(set_up)


@pytest.mark.slow
def test_a_queue_is_dropped_while_a_worker_registers_it_and_dead_letters_into_it(
    race, puppeteer, app
):
    def set_up():
        release, queue = Durable(), f"queue {next(_numbers)}"
        letter = release.task(lambda ctx, p: None, name=f"letter for {queue}", queue=queue)
        source = release.task(lambda ctx: None, name=f"source for {queue}", dead_letter=letter)
        victim, failing = app.invoke("victim", queue=queue), puppeteer.running()
        app.resume_queue(queue)

        def register():
            puppeteer.do(None, lambda conn: register_tasks(conn, [queue], release.tasks))

        def check():
            assert victim.id not in [each.id for each in app.list_executions(queue=queue)]
            assert app.get_execution(failing).status == "failed"

        worker = [register, lambda: puppeteer.settle(failing.failure(source.end_policy))]
        return [lambda: app.drop_queue(queue, force=True)], worker, check

    race(set_up, may_wait=True)


def test_a_lost_claim_writes_nothing(app, puppeteer):
    stale = puppeteer.running()
    child = stale.running_child()
    puppeteer.settle(stale.backoff())
    before = app.get_execution(stale)

    assert stale.save(stale.step("late")) is Verdict.GONE
    assert stale.spawn()[0] is Verdict.GONE
    assert stale.evaluate(child, timeout=0, child=child) is Verdict.GONE
    for outcome in (stale.completion(), stale.failure(), stale.nap()):
        assert puppeteer.settle(outcome) == [Verdict.GONE]
    after = app.get_execution(stale)
    assert (after.status, len(after.steps)) == ("pending", len(before.steps))
    assert [(c.id, c.stop_status) for c in app.list_executions(parent=stale)] == [(child.id, None)]


def test_a_waiter_wakes_when_its_target_is_timed_out_in_the_same_batch(puppeteer, state):
    parent, waiter = puppeteer.running(), puppeteer.running()
    child = parent.running_child()
    puppeteer.settle(child.nap())

    waits = [parent.wait(child, timeout=0, child=child), waiter.wait(child)]
    assert puppeteer.do(None, lambda conn: evaluate_waits(conn, waits))[1] is Undecided.SUSPEND
    puppeteer.settle(waiter.suspension())

    assert (state(child), state(waiter)) == ("cancelled", "pending")


def test_a_retry_against_the_look_of_a_parent_that_holds_the_failure(app, race, puppeteer):
    def set_up():
        parent = puppeteer.running()
        failing, slow = parent.running_child(), parent.running_child()
        gathering = {"kind": StepKind.WAIT_FOR_ALL}
        parent.prepare_to_suspend(failing, slow, **gathering)
        puppeteer.settle(failing.failure())
        puppeteer.settle(slow.completion())
        waits = Waits(puppeteer, parent, failing, slow, **gathering)

        def retry():
            try:
                with puppeteer.engine.connect().execution_options(**{PATIENCE: 0}) as conn:
                    services.retry(conn, failing.id)
                    conn.commit()
            except ExecutionBusy:
                return Verdict.BUSY

        def check():
            held = [each.status for each in app.get_execution(parent.id).subscriptions]
            assert waits.is_decided or sorted(held, key=str) == [None, "completed"]

        return waits, [retry], check

    race(set_up)


def test_a_start_mark_against_a_cancel(app, race, puppeteer, cancels):
    def set_up():
        payer, verdicts = puppeteer.running(), []
        mark = payer.step("charge", status="started", compensate="refund")

        def marks():
            verdicts.append(payer.save(mark))
            return verdicts[-1]

        def check():
            puppeteer.settle(payer.backoff())
            execution = app.get_execution(payer.id)
            may_have_charged = verdicts[-1] is Verdict.OK
            assert (execution.last_try, len(execution.steps)) == (may_have_charged,) * 2

        return [marks], cancels(payer), check

    race(set_up)
