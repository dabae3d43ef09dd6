"""Small trees under any sequence of operations and faults, checked against a ledger.

When a tree has ended, each compensable effect stands once under a completed execution, or has been
undone once, or is shown as a failed compensation. Meanwhile no finished step runs again, no limit
is exceeded, and one call at a time has the entity. LEDGER_RUNS and LEDGER_SEED lengthen the run.
"""

import logging
import os
import threading
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from uuid import UUID

import sqlalchemy as sa
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from durable import Call, ExecutionFailed, NotRetryable, PermanentError, Retry, WaitTimeout
from durable.runtime.worker.maintenance import pruner
from durable.services import clock
from durable.services.permits.room import read_rooms
from tests.support.barriers import PATIENCE
from tests.support.by_hand import HandWorker
from tests.support.invariants import broken_invariants

RUNS = int(os.environ.get("LEDGER_RUNS", "24"))
SEED = int(os.environ.get("LEDGER_SEED", "1"))
OPEN, UNSUCCESSFUL = ("pending", "waiting"), ("failed", "cancelled")
RATE, PERIOD, TILL = 2, timedelta(minutes=20), "the till"
BRANCHES = {
    "branches": ["charge", "limited", "charge"],
    "limited branches": ["limited"] * 3,
    "failing branches": ["fail once", "charge"],
}
FAMILIES = [
    *(
        "await",
        "await briefly",
        "await with a deadline",
        "await calls",
        "gather",
        "result",
        "spawn",
    ),
    *("map", "map briefly", "map briefly or not", "map calls", "each", "each briefly"),
]
ROWS = sa.text("""
    SELECT id, task, status, ready, role, parent_id, stop_cause, stop_status, origin, generation,
        entity, line_at, after_id, result, blocked_reason,
        ARRAY(SELECT key FROM durable.steps WHERE execution_id = e.id
            AND status = 'completed' AND compensate IS NOT NULL) AS charged,
        ARRAY(SELECT key FROM durable.steps WHERE execution_id = e.id ORDER BY position) AS keys
    FROM durable.executions e ORDER BY id
""")

LEAVES = [*["charge", "fail once", "nap"] * 3, *BRANCHES, "limited", "continue", "unstorable"]
# The usual shapes are drawn more often: those that are undone when cancelled, and those that fail.
USUAL = [
    ["charge", "nap"],
    ["branches", "nap"],
    ["limited branches"],
    ["fail once"],
    ["charge", "fail once"],
    ["charge", "continue", "charge", "fail once"],
]


def leaf_plan(rng):
    return rng.choice(USUAL) if rng.random() < 0.6 else rng.choices(LEAVES, k=rng.randint(1, 3))


def tree(rng, depth=2):
    children = [
        tree(rng, depth - 1) if depth > 1 and rng.random() < 0.2 else leaf_plan(rng) for _ in "ab"
    ]
    before, after = (rng.choices(LEAVES, k=rng.choice([0, 0, 1])) for _ in "ab")
    return [*before, (rng.choice(FAMILIES), children), *(after or ["nap"] * rng.randrange(2))]


# Evenly, where Hypothesis's own strategies would seldom get past the first few moves of a list.
randoms = st.randoms(use_true_random=True)
leaf_plans, trees = randoms.map(leaf_plan), randoms.map(tree)
faults = st.sampled_from(
    [
        None,
        None,
        "raise",
        "lost before",
        "lost",
        "timeout",
        "step timeout",
        "cancel",
        "lost, then cancel",
    ]
)
choices = st.integers(0, 50)


@dataclass
class Charge:
    place: tuple  # in the order's tree, so the same in a child that replaces another
    execution: UUID
    generation: int
    key: str
    refunds: int = 0


@dataclass
class Till:
    calls: list[UUID] = field(default_factory=list)


class Shop:
    """The handlers, and what they have done to the outside world."""

    def __init__(self, app):
        self.app = app
        brief = {"remove_on_complete": "3h", "remove_on_fail": "3h"}
        twice = Retry(attempts=2, delay="1m")
        app.task(self.node, name="node", retry=twice)
        app.task(self.node, name="brief node", retry=Retry(attempts=1), **brief)
        app.task(self.refund, name="refund", **brief)
        self.tills = app.entity("till", Till)
        self.tills.task(self.ring, retry=twice)
        self.tills.task(self.refund, **brief)
        self._bank = app.limit("bank", rate=(RATE, PERIOD), concurrency=1)
        self.worker = HandWorker(app)
        self._one_charge = threading.Lock()
        self.reset()

    def reset(self):
        self.charges, self.mistakes, self.fault = [], [], None
        self.limited = []  # when each try under the limit began
        self.finished = set()  # the charges' steps that have been seen stored
        self._failed, self._numbers = set(), {}
        self.used = {}  # by execution and generation: the charges and children of its latest run

    def ring(self, ctx, job):
        ctx.state.calls.append(ctx.execution_id)
        self.node(ctx, job)
        return len(ctx.state.calls)

    def node(self, ctx, job):
        place, plan = job
        charges, children = self.used[ctx.execution_id, ctx._run.claim.generation] = [], []
        for index, move in enumerate(plan):
            key, here = str(index), (*place, index)
            if move in ("charge", "limited", "unstorable"):
                call = self._charging(ctx, here, move)
                charges.append(ctx.step(key, call.fn, *call.args, **call.options))
            elif move in BRANCHES:
                calls = [self._charging(ctx, (*here, n), it) for n, it in enumerate(BRANCHES[move])]
                charges += [it for it in ctx.parallel(key, calls, concurrency=2) if it is not None]
            elif move == "fail once":
                ctx.step(key, self._fail_once, here)
            elif move == "nap":
                ctx.sleep(key, "1h")
            elif move == "continue":
                if ctx.task != "till.ring":
                    ctx.continue_as_new((here, plan[index + 1 :]))
            else:
                self._family(ctx, key, here, *move, children)

    def _charging(self, ctx, place, move):
        if move == "fail once":
            return Call(self._fail_once, place)
        return Call(
            self._charge,
            *(ctx, place, move),
            compensate="till.refund" if ctx.task == "till.ring" else "refund",
            limit=self._bank if move == "limited" else None,
            timeout="20ms" if self.fault == "step timeout" else None,
        )

    def _family(self, ctx, key, here, way, plans, children):
        task, options = "brief node" if len(plans[0]) == 2 else "node", {}
        jobs = [((*here, n), plan) for n, plan in enumerate(plans)]
        timeout = "30m" if "briefly" in way else None
        if "calls" in way and all(isinstance(move, str) for plan in plans for move in plan):
            task, options = "till.ring", {"entity_id": TILL}
        if "deadline" in way:
            options = {"deadline": "30m"}
        if way.startswith("await"):
            ctx.invoke_and_wait(key, task, jobs[0], timeout=timeout, **options)
            return
        if way.startswith("map"):
            with suppress(*[WaitTimeout] * ("or not" in way)):
                ctx.map(key, task, jobs, concurrency=1, timeout=timeout, **options)
            return
        started = ctx.invoke_many(key, task, jobs, cancel_with_parent=True)
        children += [each.id for each in started]
        if way.startswith("each"):
            # Keyed by its place in the order, so that another order on a replay would show.
            for n, (child, _) in enumerate(
                ctx.as_completed(f"{key} each", started, timeout=timeout)
            ):
                if ctx.step(f"{key} got {n}", str, child) != str(child):
                    self.mistakes.append("as_completed gave another order on a replay")
            return
        known = ctx._run.steps.get(f"{key} wait")
        try:
            if way == "gather":
                ctx.wait_for_all(f"{key} wait", started)
            elif way == "result":
                ctx.wait_for_result(f"{key} wait", started[0])
        except ExecutionFailed as error:
            is_news = known is None or known.status == "waiting"
            if is_news and self.app.get_execution(error.execution_id).status != "failed":
                self.mistakes.append(f"a parent was given a failure that has been retried: {error}")
            raise

    def _charge(self, ctx, place, move):
        run = ctx._run
        step = ctx.execution_id, run.claim.generation, run.current_step.key
        with self._one_charge:
            fault, self.fault = self.fault, None
            if step in self.finished or run.steps[step[-1]].status == "completed":
                self.mistakes.append(f"step {step} ran again after it had finished")
            if move == "limited":
                self._note_limited()
            if fault == "lost before":
                self.worker.lose(ctx)
            if fault in ("raise", "lost before"):
                raise ConnectionError
            # As at a real provider, a charge is made once for each idempotency key.
            number = self._numbers.setdefault(ctx.idempotency_key, len(self.charges))
            if number == len(self.charges):
                self.charges.append(Charge(place, *step))
        if fault in ("lost", "lost, then cancel"):
            self.worker.lose(ctx)
        if fault == "timeout":
            self.worker.time_out(ctx)
        if fault == "step timeout":
            ctx.cancel_event.wait(PATIENCE)
        if fault in ("cancel", "lost, then cancel"):
            self.app.cancel(ctx.execution_id)
        return object() if move == "unstorable" else number

    def _note_limited(self):
        with self.worker.pool.statement() as conn:
            self.limited.append(clock.now(conn))
            if read_rooms(conn, [self._bank])[self._bank.id].slots < 0:
                self.mistakes.append("more steps held the limit than it allows")

    def _fail_once(self, place):
        if place not in self._failed:
            self._failed.add(place)
            raise PermanentError("the supplier is down")

    def refund(self, ctx, number):
        def undo():
            if number % 5 == 4:
                self._fail_once(number)
            self.charges[number].refunds += 1

        ctx.step("refund", undo)


class Operations(RuleBasedStateMachine):
    def __init__(self, shop):
        super().__init__()
        self.shop, self.app, self.pool = shop, shop.app, shop.worker.pool
        self.last_seen, self.orders = {}, 0
        self.sent, self.retried, self.has_redone = [], set(), False
        shop.reset()
        with self.pool.transaction() as conn:
            for table in ("executions", "entities", "limit_starts"):
                conn.execute(sa.text(f"DELETE FROM durable.{table}"))

    def rows(self):
        with self.pool.statement() as conn:
            rows = conn.execute(ROWS).all()
        self.last_seen |= {row.id: row for row in rows}
        self.shop.finished |= {(r.id, r.generation, key) for r in rows for key in r.charged}
        assert [row.blocked_reason for row in rows if row.blocked_reason] == []
        free = [row for row in rows if row.status in OPEN and not row.after_id]
        orders = [row for row in rows if not (row.parent_id or row.stop_status or row.entity)]
        assert sum(row.status in OPEN for row in orders) <= 1, "two hold one key"
        assert sum(bool(row.entity and not row.line_at) for row in free) <= 1, "two have the turn"
        mapped = Counter(
            (row.parent_id, *row.origin["map"])
            for row in free
            # One that an operator retries by itself runs at once.
            if "map" in (row.origin or ()) and row.id not in self.retried and not row.stop_status
        )
        assert max(mapped.values(), default=1) == 1, "a map has more children open than it allows"
        return rows

    def pick(self, choice, is_fit):
        fit = [row for row in self.rows() if is_fit(row)]
        return fit[choice % len(fit)] if fit else None

    def start(self, plan, deadline=None):
        self.orders += 1
        job = (self.orders,), plan
        self.app.invoke("node", job, dedupe_key="order", supersede=True, deadline=deadline)

    @initialize(plan=trees, fault=faults, deadline=st.sampled_from([None, None, "30m", "90m"]))
    def invoke(self, plan, fault, deadline):
        self.start(plan, deadline)
        self.work(fault, refunds=False)

    @rule(plan=leaf_plans, really=st.integers(0, 3))
    def supersede(self, plan, really):
        if really == 3:  # or most trees would be gone before anything else had happened to them
            self.start(plan)

    @rule(plans=st.lists(leaf_plans, min_size=1, max_size=2), fault=faults)
    def call_the_entity(self, plans, fault):
        for plan in plans[: 4 - len(self.sent)]:
            self.orders += 1
            job = (self.orders,), plan
            self.sent.append(self.app.invoke("till.ring", job, entity_id=TILL).id)
        self.work(fault, refunds=False)

    @rule(choice=choices, fault=faults)
    def run_one(self, choice, fault):
        if row := self.pick(choice, lambda row: row.ready):
            self.shop.fault = fault
            self.shop.worker.run(row.id)

    @rule(fault=faults, refunds=st.booleans())
    def work(self, fault, refunds):
        self.shop.fault = fault
        while True:
            if ready := [r for r in self.rows() if r.ready and (refunds or "refund" not in r.task)]:
                self.shop.worker.run(ready[0].id)
            elif not self.shop.worker.do_chores():
                return

    @rule(hours=st.sampled_from([0.6, 1.1]))
    def let_time_pass(self, hours):
        with self.pool.transaction() as conn:
            clock.advance(conn, timedelta(hours=hours))
        self.shop.worker.do_chores()

    @rule(choice=st.just(0) | choices, then_work=st.booleans())
    def cancel(self, choice, then_work):
        if row := self.pick(choice, lambda row: row.status in OPEN):
            self.app.cancel(row.id)
        if then_work:
            self.work(None, refunds=True)

    @rule(choice=st.just(0) | choices, then_work=st.booleans())
    def retry(self, choice, then_work):
        if row := self.pick(choice, lambda row: row.status in UNSUCCESSFUL):
            with suppress(NotRetryable):
                self.app.retry(row.id)
                self.retried.add(row.id)
        if then_work:
            self.work(None, refunds=False)

    @rule()
    def change_of_mind(self):
        """The oldest is cancelled, and retried once its tree's refunds have run."""
        self.cancel(0, then_work=True)
        self.retry(0, then_work=True)

    @rule(choice=choices)
    def cancel_retry_and_cancel(self, choice):
        """What is reopened may be out of turn, or behind a sibling, when it ends again."""
        if row := self.pick(choice, lambda row: row.status in OPEN and row.keys):
            self.app.cancel(row.id)
            with suppress(NotRetryable):
                self.app.retry(row.id)
                self.retried.add(row.id)
                self.shop.worker.do_chores()
                self.app.cancel(row.id)

    @rule(choice=choices, step=choices)
    def retry_from_step(self, choice, step):
        if row := self.pick(choice, lambda row: row.status in UNSUCCESSFUL and row.keys):
            with suppress(NotRetryable):
                self.app.retry(row.id, from_step=row.keys[step % len(row.keys)])
                self.retried.add(row.id)
                self.has_redone = True

    @rule()
    def prune(self):
        self.rows()
        self.let_time_pass(4)
        pruner.prune(self.pool, None)

    def teardown(self):
        for _ in range(100):
            self.work(None, refunds=True)
            if all(row.status not in OPEN for row in self.rows()):
                return self.audit()
            self.let_time_pass(1.1)
        raise AssertionError("a tree never ended")

    def audit(self):
        rows, shop = self.rows(), self.shop
        with self.pool.statement() as conn:
            assert broken_invariants(conn) == {}
        assert shop.mistakes == []
        shown = {
            (row.parent_id, row.origin["compensates"])
            for row in rows
            if row.role == "compensation" and row.status in UNSUCCESSFUL
        }
        seen = self.last_seen
        completed = [
            (id_, row.generation) for id_, row in seen.items() if row.status == "completed"
        ]
        continued = [(id_, nth) for id_, nth in shop.used if nth < seen[id_].generation]
        standing = {n for each in completed + continued for n in shop.used.get(each, [[]])[0]}
        for number, charge in enumerate(shop.charges):
            if number in standing:
                assert charge.refunds == 0, "an execution completed with a charge that is undone"
            elif (charge.execution, charge.key) not in shown:
                assert charge.refunds == 1, f"a charge was undone {charge.refunds} times"
        # Once retention has removed a child, only `from_step` repeats it, on the operator's word.
        stored = {row.id for row in rows}
        repeatable = {id_ for id_, _ in continued if self.has_redone}  # and so with these
        places = Counter(
            shop.charges[n].place
            for n in standing
            if shop.charges[n].execution in stored - repeatable
        )
        assert max(places.values(), default=1) == 1, "a charge stands twice"
        for child in (child for each in completed for child in shop.used.get(each, [[], []])[1]):
            last = self.last_seen[child]
            assert last.stop_cause != "parent", "a parent completed without the child it cancelled"
        # A try notes its time a moment after its permit was granted.
        for first, later in zip(shop.limited, shop.limited[RATE:], strict=False):
            assert later - first > PERIOD - timedelta(minutes=1), "the rate was exceeded"
        self.audit_the_entity()

    def audit_the_entity(self):
        calls = (self.app.get_state(self.shop.tills, TILL) or Till()).calls
        answers = {
            row.id: row.result
            for row in self.last_seen.values()
            if row.task == "till.ring" and row.status == "completed"
        }
        assert answers == {id_: n for n, id_ in enumerate(calls, 1)}, "the state lost a change"
        in_order = [id_ for id_ in self.sent if id_ in answers and id_ not in self.retried]
        assert [id_ for id_ in calls if id_ in in_order] == in_order


def test_no_sequence_of_operations_loses_or_repeats_an_effect(app, drain, caplog):
    caplog.set_level(logging.CRITICAL, "durable")
    shop = Shop(app)
    drain()  # registers the tasks
    options = settings(
        max_examples=RUNS,
        stateful_step_count=14,
        derandomize=False,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    with closing(shop.worker):
        run_state_machine_as_test(seed(SEED)(lambda: Operations(shop)), settings=options)
