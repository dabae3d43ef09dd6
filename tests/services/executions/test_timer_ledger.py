"""An entity's timers under any sequence of changes and faults, checked against a model of them.

Each tick gets one turn, in order, while its timer is set, and is charged once. A tenth of
LEDGER_RUNS sequences are run, with the seeds from LEDGER_SEED up, so each can be run again alone.
"""

import logging
import random
from collections import Counter, defaultdict
from contextlib import closing, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

import pytest
import sqlalchemy as sa

from durable import NotRetryable, PermanentError, Retry
from durable.services import clock
from durable.services.entities.lines import advance, lines_to_advance
from durable.services.executions.wake import TIMERS
from durable.services.schedules.firing import due_schedules, fire_schedules
from tests.services.executions.test_ledger import RUNS, SEED
from tests.support.by_hand import HandWorker
from tests.support.invariants import broken_invariants

EPOCH, MINUTE = datetime(2031, 1, 1, tzinfo=UTC), timedelta(minutes=1)
NAMES = ("a", "b")
TIMINGS = (("every", 60), ("every", 60), ("every", 180), ("delay", 40), ("run_at", 200))
FAULTS = (None,) * 8 + ("fails", "stumbles", "is killed", "is cancelled")
READY = sa.text("SELECT id FROM durable.executions WHERE ready")


@dataclass
class Account:
    charges: list[str] = field(default_factory=list)


@dataclass
class Expected:
    timing: tuple[str, int]
    next_minute: int  # of the tick that gets a turn next


class Model:
    def __init__(self, app, hand):
        self.app, self.hand, self.reached = app, hand, Counter()
        accounts = app.entity("account", Account)
        options = {"retry": Retry(attempts=100, delay="10m", factor=1)}
        self.change = accounts.task(lambda ctx: self._finish(ctx), name="change", **options)
        self.tick = accounts.task(lambda ctx, name: self._tick(ctx, name), name="tick", **options)

    def begin(self, seed):
        self.random, self.minute, self.is_calm = random.Random(seed), 0, False
        self.timers, self.plans, self.keys = {}, {}, defaultdict(set)
        self.begun, self.charges, self.wrong = set(), [], []
        self.spent = set()  # the names whose `run_at` has had its tick
        with self.hand.pool.transaction() as conn:
            for table in ("executions", "entities"):
                conn.execute(sa.text(f"DELETE FROM durable.{table}"))

    def _tick(self, ctx, name):
        id_ = ctx.execution_id
        if id_ not in self.begun:
            self.begun.add(id_)
            self._check_turn(name, (ctx.scheduled_for - EPOCH) // MINUTE)
            self.plans[id_] = self._plan() if self.random.random() < 0.15 else []
        ctx.step("charge", lambda: self.keys[id_].add(ctx.idempotency_key))
        ctx.state.charges.append(str(id_))
        self._finish(ctx)

    def _check_turn(self, name, minute):
        expected = self.timers.get(name)
        if not expected or expected.next_minute != minute or minute > self.minute:
            self.wrong.append(f"{name} ticked for minute {minute}, and not as in {expected}")
        elif expected.timing[0] == "every":
            expected.next_minute += expected.timing[1]
        elif self.timers.pop(name).timing[0] == "run_at":
            self.spent.add(name)

    def _plan(self):
        verbs = self.random.choices(["set", "remove", "delete"], [8, 3, 1], k=2)
        plan = [(verb, *map(self.random.choice, (NAMES, TIMINGS))) for verb in verbs]
        return plan[: 1 if verbs[0] == "delete" else self.random.randint(1, 2)]

    def _finish(self, ctx):
        for verb, name, (kind, minutes) in self.plans[ctx.execution_id]:
            if verb == "set":
                when = EPOCH + minutes * MINUTE if kind == "run_at" else minutes * MINUTE
                ctx.schedule(name, self.tick, name, **{kind: when})
            elif verb == "remove":
                ctx.unschedule(name)
            else:
                ctx.state = None
        self.reached[fault := None if self.is_calm else self.random.choice(FAULTS)] += 1
        match fault:
            case "fails":
                raise PermanentError("declined")
            case "stumbles":
                raise ConnectionError
            case "is killed":
                self.hand.lose(ctx)
            case "is cancelled":
                ctx.step("cancel", self.app.cancel, ctx.execution_id)

    def _completed(self, id_):
        self.charges += [str(id_)] if id_ in self.begun else []
        before = self.timers.copy()  # of two settings in one call, only the last counts
        removed = set()
        for verb, name, timing in self.plans[id_]:
            old, (kind, minutes) = before.get(name), timing
            if verb == "delete":
                self.timers, self.charges = {}, []
            elif verb == "remove":
                self.timers.pop(name, None), before.pop(name, None), removed.add(name)
            elif old and old.timing == timing and kind != "delay":
                self.timers[name] = old
                self.reached["kept a tick that was due"] += old.next_minute <= self.minute
            elif kind == "run_at" and name in self.spent - removed:
                self.timers.pop(name, None)
            else:
                self.timers[name] = Expected(timing, minutes + self.minute * (kind != "run_at"))

    def set_clock(self, seconds=0):
        """To the start of its minute, so that the time which the test takes does not add up."""
        with self.hand.pool.transaction() as conn:
            when = EPOCH + timedelta(minutes=self.minute, seconds=seconds)
            clock.advance(conn, when - clock.now(conn))

    def call(self, plan=None):
        self.plans[self.app.invoke(self.change, entity_id=1).id] = plan or self._plan()

    def wait(self):
        self.minute += self.random.choice([21, 61, 141])  # so that it never stops just at a tick
        self.set_clock()

    def contend(self):
        """A call joins the line just ahead of whatever has fallen due."""
        self.call(), self.wait(), self.fire()

    def fire(self):
        is_killed = self.random.random() < 0.2
        with suppress(InterruptedError), self.hand.pool.transaction() as conn:
            if fire_schedules(conn, due_schedules(conn)) and is_killed:
                self.reached["killed while firing"] += 1
                raise InterruptedError

    def run(self):
        with self.hand.pool.transaction() as conn:
            TIMERS.apply(conn, TIMERS.find(conn))
            advance(conn, lines_to_advance(conn))
            ready = conn.scalars(READY).all()
        assert len(ready) <= 1, "two have the turn"
        for id_ in ready:
            self.hand.run(id_)
            if self.app.get_execution(id_).status == "completed":
                self._completed(id_)
        assert self.wrong == []
        return bool(ready)

    def retry(self):
        if ended := self.app.list_executions(status=["failed", "cancelled"]):
            with suppress(NotRetryable):
                self.app.retry(self.random.choice(ended), force=True)
                self.reached["retried"] += 1

    def settle_and_check(self):
        self.is_calm, self.minute = True, self.minute + 12
        self.set_clock(30)
        while self.hand.do_chores() | self.run():
            pass
        rows = self.app.list_executions(limit=10_000)
        self.reached["dropped"] += sum("its timer" in (row.error or "") for row in rows)
        self.reached["ticks"] += len(self.begun)
        assert [row for row in rows if not row.ended_at] == []
        assert [it for it in self.timers.values() if it.next_minute < self.minute] == []
        assert (self.app.get_state("account", 1) or Account()).charges == self.charges
        keys = [key for its in self.keys.values() for key in its]
        assert len(keys) == len(set(keys)) == len(self.begun)
        with self.hand.pool.transaction() as conn:
            assert broken_invariants(conn) == {}


@pytest.mark.timeout(120 + RUNS)
@pytest.mark.slow
def test_each_tick_runs_once_and_none_after_its_timer_was_removed(app, caplog):
    caplog.set_level(logging.CRITICAL, "durable")
    with closing(HandWorker(app)) as hand:
        model = Model(app, hand)
        moves = {model.call: 1, model.wait: 2, model.contend: 1, model.fire: 3}
        moves |= {model.run: 12, model.retry: 1}
        for seed in range(SEED, SEED + max(RUNS // 10, 1)):
            print("LEDGER_SEED", seed)
            model.begin(seed)
            model.set_clock()
            model.call([("set", "a", TIMINGS[0])]), model.run()
            for move in model.random.choices(list(moves), moves.values(), k=50):
                move()
            model.settle_and_check()

    print(model.reached)
    paths = {*FAULTS, "dropped", "retried", "killed while firing", "kept a tick that was due"}
    assert RUNS < 40 or paths <= set(+model.reached)
