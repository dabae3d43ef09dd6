"""Small trees under any sequence of operations and faults, checked against a provider's ledger.

When a tree has ended, each compensable effect stands once under a completed execution, or has been
undone once, or is shown as a failed compensation. Meanwhile no finished step runs again, no step
starts under a pause, no limit is exceeded, and one call at a time has the entity. LEDGER_RUNS
sequences are run, with the seeds from LEDGER_SEED up, so each can be run again alone.
"""

import logging
import os
import random
from collections import Counter
from contextlib import closing, suppress
from copy import deepcopy
from datetime import timedelta

import pytest
import sqlalchemy as sa

from durable import NotRetryable
from durable.runtime.worker.maintenance import pruner
from durable.services import actions, clock
from tests.ledger.backup import Backup
from tests.ledger.plans import FAULTS, leaf_plan, tree
from tests.ledger.shop import PERIOD, RATE, TILL, Shop, Till
from tests.support.invariants import broken_invariants

pytestmark = pytest.mark.both_drivers(slow=True)

RUNS = int(os.environ.get("LEDGER_RUNS", "40"))
SEED = int(os.environ.get("LEDGER_SEED", "1"))
OPEN, UNSUCCESSFUL = ("pending", "waiting"), ("failed", "cancelled")
SLIPS = {"TypeError", "KeyError", "AttributeError", "NameError", "IndexError", "ValueError"}
ROWS = sa.text("""
    SELECT id, task, status, ready, role, parent_id, stop_cause, stop_status, origin, generation,
        entity, line_at, after_id, result, blocked_reason, payload, error_type, forked_from,
        paused_at IS NOT NULL AND ended_at IS NULL AND stop_status IS NULL AS is_paused,
        ARRAY(SELECT key FROM durable.steps WHERE execution_id = e.id
            AND status = 'completed' AND compensate IS NOT NULL) AS charged,
        ARRAY(SELECT key FROM durable.steps WHERE execution_id = e.id ORDER BY position) AS keys
    FROM durable.executions e ORDER BY id
""")


class Operations:
    def __init__(self, shop, backup):
        self.shop, self.app, self.pool = shop, shop.app, shop.worker.pool
        self.backup, self.last_seen, self.orders = backup, {}, 0
        self.undoes, self.dismissed = {}, set()  # the charge of each compensation, if there was one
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
        for row in rows:
            if row.role == "compensation" and row.id not in self.undoes:
                self.undoes[row.id] = self.charge_behind(row)
        assert [row.blocked_reason for row in rows if row.blocked_reason] == []
        assert not {row.error_type for row in rows} & SLIPS, "a handler of the shop is broken"
        free = [row for row in rows if row.status in OPEN and not row.after_id]
        orders = [row for row in rows if not (row.parent_id or row.stop_status or row.entity)]
        assert sum(row.status in OPEN and not row.forked_from for row in orders) <= 1, (
            "two hold one key"
        )
        assert sum(bool(row.entity and not row.line_at) for row in free) <= 1, "two have the turn"
        mapped = Counter(
            (row.parent_id, *row.origin["map"])
            for row in free
            # One that an operator retries by itself runs at once.
            if "map" in (row.origin or ()) and row.id not in self.retried and not row.stop_status
        )
        assert max(mapped.values(), default=1) == 1, "a map has more children open than it allows"
        return rows

    def charge_behind(self, compensation):
        """One that has no payload sends an operator to the provider, to see what was charged."""
        if "lacks" not in compensation.origin:
            return compensation.payload
        parent = self.last_seen[compensation.parent_id]
        generation = compensation.origin.get("generation", parent.generation)
        step = parent.id, generation, compensation.origin["compensates"]
        charges = self.shop.provider.all("charge")
        return max((each.number for each in charges if each.step == step), default=None)

    def pick(self, choice, is_fit):
        fit = [row for row in self.rows() if is_fit(row)]
        return fit[choice % len(fit)] if fit else None

    def start(self, plan, deadline=None):
        self.orders += 1
        job = {"place": (self.orders,), "plan": plan}
        self.app.invoke(
            "node", arguments=job, dedupe_key="order", supersede=True, deadline=deadline
        )

    def invoke(self, plan, fault, deadline):
        self.start(plan, deadline)
        self.work(fault, refunds=False)

    def call_the_entity(self, plans, fault):
        for plan in plans[: 4 - len(self.sent)]:
            self.orders += 1
            job = (self.orders,), plan
            self.sent.append(self.app.invoke("till.ring", job, entity_id=TILL).id)
        self.work(fault, refunds=False)

    def run_one(self, choice, fault):
        if row := self.pick(choice, lambda row: row.ready):
            self.shop.fault = fault
            self.shop.worker.run(row.id)

    def work(self, fault, refunds):
        self.shop.fault = fault
        while True:
            if ready := [r for r in self.rows() if r.ready and (refunds or "refund" not in r.task)]:
                self.shop.worker.run(ready[0].id)
            elif not self.shop.worker.do_chores():
                return

    def let_time_pass(self, hours):
        with self.pool.transaction() as conn:
            clock.advance(conn, timedelta(hours=hours))
        self.shop.worker.do_chores()

    def cancel(self, choice, then_work):
        if row := self.pick(choice, lambda row: row.status in OPEN):
            self.app.cancel(row.id)
        if then_work:
            self.work(None, refunds=True)

    def retry(self, choice, then_work):
        if row := self.pick(choice, lambda row: row.status in UNSUCCESSFUL):
            with suppress(NotRetryable):
                self.app.retry(row.id, force=then_work)
                self.retried.add(row.id)
        if then_work:
            self.work(None, refunds=False)

    def change_of_mind(self):
        """The oldest is cancelled, and retried once its tree's refunds have run."""
        self.cancel(0, then_work=True)
        self.retry(0, then_work=True)

    def cancel_retry_and_cancel(self, choice):
        """What is reopened may be out of turn, or behind a sibling, when it ends again."""
        if row := self.pick(choice, lambda row: row.status in OPEN and row.keys):
            self.app.cancel(row.id)
            with suppress(NotRetryable):
                self.app.retry(row.id)
                self.retried.add(row.id)
                self.shop.worker.do_chores()
                self.app.cancel(row.id)

    def retry_from_step(self, choice, step):
        if row := self.pick(choice, lambda row: row.status in UNSUCCESSFUL and row.keys):
            with suppress(NotRetryable):
                self.app.retry(row.id, from_step=row.keys[step % len(row.keys)])
                self.retried.add(row.id)
                self.has_redone = True

    def retry_all(self, then_work):
        """As `durable retry --all` does."""
        with self.pool.transaction() as conn:
            ids, _ = actions.targets(conn, actions.RETRY, [{}])
        outcomes = actions.retry_each(self.app.database.writing, ids)
        self.retried.update(id_ for id_, refusal in outcomes if not refusal)
        if then_work:
            self.work(None, refunds=True)

    def pause(self, choice, then_hours):
        if row := self.pick(choice, lambda row: row.status in OPEN and not row.stop_status):
            self.app.pause(row.id)
            held = {each.id: each.keys for each in self.rows() if each.is_paused}
            assert row.id in held
            self.let_time_pass(then_hours)
            self.work(None, refunds=False)
            still = [each for each in self.rows() if each.is_paused and each.id in held]
            assert all(each.keys == held[each.id] for each in still), "a paused one went on"

    def resume(self, choice, fault):
        if row := self.pick(choice, lambda row: row.is_paused):
            assert self.app.resume(row.id)
        self.work(fault, refunds=False)

    def resume_all(self):
        """As `durable resume --all` does."""
        with self.pool.transaction() as conn:
            ids, _ = actions.targets(conn, actions.RESUME, [{}])
        list(actions.resume_each(self.app.database.writing, ids))
        assert not any(row.is_paused for row in self.rows())

    def try_now(self, first, then):
        self.work(first, refunds=False)
        with self.pool.transaction() as conn:
            ids, _ = actions.targets(conn, actions.TRY_NOW, [{}])
        assert not any(why for _, why in actions.try_now_each(self.app.database.writing, ids))
        assert {row.id for row in self.rows() if row.ready} >= set(ids)
        self.work(then, refunds=False)

    def fork(self, choice, step, fault):
        self.work_for_an_hour()
        if row := self.pick(choice, lambda row: row.status == "completed" and row.keys):
            first = step % len(row.keys)
            for key in row.keys[first:]:  # as an operator who is refused tries a later step
                with suppress(NotRetryable):
                    self.app.fork(row.id, key)
                    self.has_redone = True
                    break
        self.work(fault, refunds=False)

    def refund_by_hand(self, choice, then_retry):
        self.work(None, refunds=True)
        if row := self.pick(choice, lambda row: self.is_shown(row) and row.status == "failed"):
            provider, charge = self.shop.provider, self.undoes[row.id]
            if charge is not None and not provider.refunds_of(charge):
                provider.act(f"by hand {row.id}", "refund", charge)
            self.app.dismiss(row.id)
            self.dismissed.add(row.id)
        if then_retry:
            self.retry_all(then_work=True)

    def is_shown(self, row):
        is_owed = row.role == "compensation" and row.status in UNSUCCESSFUL
        return is_owed and row.id not in self.dismissed

    def prune(self, then_retry):
        self.rows()
        self.work(None, refunds=True)
        self.let_time_pass(4)
        pruner.prune(self.pool, None)
        if then_retry:
            self.retry(0, then_work=True)

    def restore_a_copy(self, first, plan):
        """The provider remembers what the database has lost, and must be asked under those keys."""
        if first == "order":
            self.start(plan)
        if first == "cancel":
            self.cancel(0, then_work=False)
        shop, known = self.shop, set(self.shop.provider.effects)
        self.rows()
        memory = deepcopy((shop.limited, shop.finished, shop.failed, shop.used))
        last_seen = dict(self.last_seen)
        self.backup.take()
        self.work_for_an_hour()

        self.backup.restore()
        shop.limited, shop.finished, shop.failed, shop.used = memory
        self.last_seen = last_seen
        shop.provider.lose_all_but(known)
        self.work_for_an_hour()
        shop.provider.write_off_the_lost()

    def work_for_an_hour(self):
        self.work(None, refunds=True)
        self.let_time_pass(1.1)
        self.work(None, refunds=True)

    def finish(self):
        for _ in range(100):
            self.resume_all()
            self.work(None, refunds=True)
            if all(row.status not in OPEN for row in self.rows()):
                return self.audit()
            self.let_time_pass(1.1)
        raise AssertionError("a tree never ended")

    def audit(self):
        rows, shop = self.rows(), self.shop
        with self.pool.statement() as conn:
            assert broken_invariants(conn) == {}
        provider = shop.provider
        assert shop.mistakes + provider.mistakes == []
        shown = {self.undoes[row.id] for row in rows if self.is_shown(row)}
        seen = self.last_seen
        completed = [
            (id_, row.generation) for id_, row in seen.items() if row.status == "completed"
        ]
        continued = [(id_, nth) for id_, nth in shop.used if nth < seen[id_].generation]
        standing = {n for each in completed + continued for n in shop.used.get(each, [[]])[0]}
        for charge in provider.all("charge"):
            refunds = provider.refunds_of(charge.number)
            if charge.number in standing:
                assert refunds == 0, "an execution completed with a charge that is undone"
            elif refunds or charge.number not in shown:
                assert refunds == 1, f"a charge was undone {refunds} times"
        stands = [each for each in provider.all("charge") if each.number in standing]
        if self.has_redone:  # the operator's word repeats what has been removed or left behind
            known = {row.id for row in rows} - {id_ for id_, _ in continued}
            stands = [each for each in stands if each.step[0] in known]
        else:
            stands += provider.all("tip")
        places = Counter(each.of for each in stands)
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


def moves(rng):
    """The name and the arguments of each operation in a sequence."""

    def one_of(*values):
        return rng.choice(values)

    def any_move():
        fault, then, choice = one_of(*FAULTS), one_of(False, True), rng.randrange(50)
        mostly_the_oldest = one_of(0, choice)
        return one_of(
            # Seldom, or most trees would be gone before anything else had happened to them.
            ("start", leaf_plan(rng)) if rng.random() < 0.25 else ("work", fault, then),
            ("call_the_entity", [leaf_plan(rng) for _ in range(one_of(1, 2))], fault),
            ("run_one", choice, fault),
            ("work", fault, then),
            ("let_time_pass", one_of(0.6, 1.1)),
            ("cancel", mostly_the_oldest, then),
            ("retry", mostly_the_oldest, then),
            ("change_of_mind",),
            ("cancel_retry_and_cancel", choice),
            ("retry_from_step", choice, rng.randrange(50)),
            ("retry_all", then),
            ("pause", mostly_the_oldest, one_of(0, 1.1)),
            ("resume", mostly_the_oldest, fault),
            ("try_now", one_of("raise", "lost reply"), fault),
            ("fork", mostly_the_oldest, rng.randrange(50), fault),
            ("refund_by_hand", choice, then),
            ("prune", then),
            ("restore_a_copy", one_of("nothing", "order", "cancel"), tree(rng)),
        )

    first = "invoke", tree(rng), one_of(*FAULTS), one_of(None, None, "30m", "90m")
    return [first, *(any_move() for _ in range(rng.randint(1, 13))), ("finish",)]


# In halves, so that a long run can use two processes.
@pytest.mark.parametrize("half", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_no_sequence_of_operations_loses_or_repeats_an_effect(app, drain, caplog, half):
    caplog.set_level(logging.CRITICAL, "durable")
    shop = Shop(app)
    drain()  # registers the tasks
    backup = Backup(shop.worker.pool)
    with closing(shop.worker):
        for seed in range(SEED + half, SEED + RUNS, 2):
            operations, sequence = Operations(shop, backup), moves(random.Random(seed))
            try:
                for name, *arguments in sequence:
                    getattr(operations, name)(*arguments)
            except Exception as error:
                error.add_note("\n".join([f"LEDGER_SEED={seed}", *map(repr, sequence)]))
                raise
