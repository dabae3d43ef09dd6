"""Small trees under any sequence of operations and faults, checked against a ledger.

When a tree has ended, each compensable effect stands once under a completed execution, or has been
undone once, or is shown as a failed compensation. LEDGER_RUNS and LEDGER_SEED make a longer run.
"""

import logging
import os
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import timedelta
from uuid import UUID

import sqlalchemy as sa
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from durable import ExecutionFailed, NotRetryable, PermanentError, Retry
from durable.runtime.worker.maintenance import pruner
from durable.services import clock
from durable.services.executions.wake import TIMERS
from tests.support.by_hand import HandWorker
from tests.support.invariants import broken_invariants

RUNS = int(os.environ.get("LEDGER_RUNS", "40"))
SEED = int(os.environ.get("LEDGER_SEED", "1"))
UNSUCCESSFUL = ("failed", "cancelled")
ROWS = sa.text("""
    SELECT id, task, status, ready, role, parent_id, stop_cause, stop_status, origin,
        ARRAY(SELECT key FROM durable.steps WHERE execution_id = e.id ORDER BY position) AS keys
    FROM durable.executions e ORDER BY id
""")

leaves = st.sampled_from([*["charge", "fail once", "nap"] * 4, "unstorable"])
# The usual shapes are drawn more often: one that is undone when cancelled, and one that fails.
leaf_plans = st.sampled_from(
    [["charge", "nap"], ["fail once"], ["charge", "fail once"]]
) | st.lists(leaves, min_size=1, max_size=3)


def plans(children):
    ways = st.sampled_from(["await", "await briefly", "gather", "result", "spawn"])
    family = st.tuples(ways, st.lists(children, min_size=2, max_size=2))
    family_first = st.builds(
        lambda first, rest: [first, *rest], family, st.just(["nap"]) | st.lists(leaves, max_size=2)
    )
    return family_first | st.lists(leaves | family, min_size=1, max_size=3)


trees = plans(leaf_plans) | plans(leaf_plans | plans(leaf_plans))
faults = st.sampled_from(
    [None, None, "raise", "lost before", "lost", "timeout", "cancel", "lost, then cancel"]
)
choices = st.integers(0, 50)


@dataclass
class Charge:
    place: tuple  # in the order's tree, so the same in a child that replaces another
    execution: UUID
    key: str
    refunds: int = 0


class Shop:
    """The handlers, and what they have done to the outside world."""

    def __init__(self, app):
        self.app = app
        brief = {"remove_on_complete": "3h", "remove_on_fail": "3h"}
        app.task(self.node, name="node", retry=Retry(attempts=2, delay="1m"))
        app.task(self.node, name="brief node", retry=Retry(attempts=1), **brief)
        app.task(self.refund, name="refund", **brief)
        self.worker = HandWorker(app)
        self.reset()

    def reset(self):
        self.charges, self.mistakes, self.fault = [], [], None
        self._failed, self._unanswered = set(), {}
        self.used = {}  # by execution: the charges and the children of its latest run

    def node(self, ctx, job):
        place, plan = job
        charges, children = self.used[ctx.execution_id] = [], []
        for index, move in enumerate(plan):
            key, here = str(index), (*place, index)
            if move in ("charge", "unstorable"):
                charges.append(ctx.step(key, self._charge, ctx, here, move, compensate="refund"))
                self._unanswered.pop((ctx.execution_id, key), None)
            elif move == "fail once":
                ctx.step(key, self._fail_once, here)
            elif move == "nap":
                ctx.sleep(key, "1h")
            else:
                self._family(ctx, key, here, *move, children)

    def _family(self, ctx, key, here, way, plans, children):
        task = "brief node" if len(plans[0]) == 2 else "node"
        jobs = [((*here, n), plan) for n, plan in enumerate(plans)]
        if way.startswith("await"):
            ctx.invoke_and_wait(key, task, jobs[0], timeout="30m" if "briefly" in way else None)
            return
        started = ctx.invoke_many(key, task, jobs, cancel_with_parent=True)
        children += [each.id for each in started]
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
        fault, self.fault = self.fault, None
        if fault == "raise":
            raise ConnectionError
        if fault == "lost before":
            self.worker.lose(ctx)
            raise ConnectionError
        # As with an idempotency key: a charge whose answer was lost is not made again.
        call = ctx.execution_id, str(place[-1])
        if (number := self._unanswered.setdefault(call, len(self.charges))) == len(self.charges):
            self.charges.append(Charge(place, *call))
        if fault in ("lost", "lost, then cancel"):
            self.worker.lose(ctx)
        if fault == "timeout":
            self.worker.time_out(ctx)
        if fault in ("cancel", "lost, then cancel"):
            self.app.cancel(ctx.execution_id)
        return object() if move == "unstorable" else number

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
        shop.reset()
        with self.pool.transaction() as conn:
            conn.execute(sa.text("DELETE FROM durable.executions"))

    def rows(self):
        with self.pool.statement() as conn:
            rows = conn.execute(ROWS).all()
        self.last_seen |= {row.id: row for row in rows}
        orders = [row for row in rows if not row.parent_id and not row.stop_status]
        assert sum(row.status in ("pending", "waiting") for row in orders) <= 1, "two hold one key"
        return rows

    def pick(self, choice, is_fit):
        fit = [row for row in self.rows() if is_fit(row)]
        return fit[choice % len(fit)] if fit else None

    def start(self, plan):
        self.orders += 1
        self.app.invoke("node", ((self.orders,), plan), dedupe_key="order", supersede=True)

    @initialize(plan=trees, fault=faults)
    def invoke(self, plan, fault):
        self.start(plan)
        self.work(fault, refunds=False)

    @rule(plan=leaf_plans, really=st.integers(0, 3))
    def supersede(self, plan, really):
        if really == 3:  # or most trees would be gone before anything else had happened to them
            self.start(plan)

    @rule(choice=choices, fault=faults)
    def run_one(self, choice, fault):
        if row := self.pick(choice, lambda row: row.ready):
            self.shop.fault = fault
            self.shop.worker.run(row.id)

    @rule(fault=faults, refunds=st.booleans())
    def work(self, fault, refunds):
        self.shop.fault = fault
        while ready := [r for r in self.rows() if r.ready and (refunds or r.task != "refund")]:
            self.shop.worker.run(ready[0].id)

    @rule(hours=st.sampled_from([0.6, 1.1]))
    def let_time_pass(self, hours):
        with self.pool.transaction() as conn:
            clock.advance(conn, timedelta(hours=hours))
            TIMERS.run(conn)

    @rule(choice=st.just(0) | choices, then_work=st.booleans())
    def cancel(self, choice, then_work):
        if row := self.pick(choice, lambda row: row.status in ("pending", "waiting")):
            self.app.cancel(row.id)
        if then_work:
            self.work(None, refunds=True)

    @rule(choice=st.just(0) | choices, then_work=st.booleans())
    def retry(self, choice, then_work):
        if row := self.pick(choice, lambda row: row.status in UNSUCCESSFUL):
            with suppress(NotRetryable):
                self.app.retry(row.id)
        if then_work:
            self.work(None, refunds=False)

    @rule(choice=choices, step=choices)
    def retry_from_step(self, choice, step):
        if row := self.pick(choice, lambda row: row.status in UNSUCCESSFUL and row.keys):
            with suppress(NotRetryable):
                self.app.retry(row.id, from_step=row.keys[step % len(row.keys)])

    @rule()
    def prune(self):
        self.rows()
        self.let_time_pass(4)
        pruner.prune(self.pool, None)

    def teardown(self):
        for _ in range(100):
            self.work(None, refunds=True)
            if all(row.status not in ("pending", "waiting") for row in self.rows()):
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
        completed = [id_ for id_, row in self.last_seen.items() if row.status == "completed"]
        standing = {number for id_ in completed for number in shop.used.get(id_, [[]])[0]}
        for number, charge in enumerate(shop.charges):
            if number in standing:
                assert charge.refunds == 0, "an execution completed with a charge that is undone"
            elif (charge.execution, charge.key) not in shown:
                assert charge.refunds == 1, f"a charge was undone {charge.refunds} times"
        # Once retention has removed a child, only `from_step` repeats it, on the operator's word.
        stored = {row.id for row in rows}
        places = Counter(
            shop.charges[n].place for n in standing if shop.charges[n].execution in stored
        )
        assert max(places.values(), default=1) == 1, "a charge stands twice"
        for child in (child for id_ in completed for child in shop.used.get(id_, [[], []])[1]):
            last = self.last_seen[child]
            assert last.stop_cause != "parent", "a parent completed without the child it cancelled"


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
