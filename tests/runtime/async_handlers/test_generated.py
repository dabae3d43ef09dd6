"""Generated async handlers, run whole, killed at every commit, and killed at random.

ASYNC_SEEDS says how many programs to run, and ASYNC_SEED which comes first. A seed fixes the
program and its kills, though not how its steps interleave.
"""

import os
from collections import Counter, defaultdict
from contextlib import closing
from itertools import repeat
from random import Random

import pytest
import sqlalchemy as sa

from durable.models import Event, Execution, Step
from durable.runtime.replay import sequencer
from durable.runtime.replay.journal import Journal
from durable.runtime.replay.order import Order
from durable.runtime.replay.run import Run
from tests.runtime.async_handlers.programs import ENTRIES, Leaf, Performance, make_program
from tests.support.by_hand import HandWorker

_FIRST = int(os.environ.get("ASYNC_SEED", 0))
_SEEDS = range(_FIRST, _FIRST + int(os.environ.get("ASYNC_SEEDS", 4)))
_MOST_ROUNDS = 1000
_NEVER = float("inf")


class Stage:
    """Runs one execution at a time, and kills each run after the next of its `lives`.

    A life is a number of moments. There is one just after each commit, before the run has heard of
    it, and one just before each later commit, when the handler may have acted on the last.
    """

    def __init__(self, app, engine, clock, monkeypatch):
        self.counts = Counter()
        self._app, self._engine, self._clock = app, engine, clock
        self._run, self._undone = None, []
        ENTRIES.create(engine)
        limit = app.limit("scarce", concurrency=1)
        app.task(lambda key: key, name="child")
        app.task(lambda key: self._undone.append(key), name="undo")

        @app.task
        async def generated(ctx):
            self._run = Performance(ctx, self._program, limit)
            self._runs.append(self._run)
            return await self._run.perform()

        note, stamp = Journal.note, Run.stamp

        def after_a_commit(journal, key, step):
            self._has_committed = True
            self._pass_a_moment()
            note(journal, key, step)

        def before_a_commit(run, writes):
            if self._has_committed:
                self._pass_a_moment()
            return stamp(run, writes)

        monkeypatch.setattr(Journal, "note", after_a_commit)
        monkeypatch.setattr(Run, "stamp", before_a_commit)
        self.worker = HandWorker(app)

    def _pass_a_moment(self):
        self._life -= 1
        if self._life == 0:
            self._run.is_killed = True
            self.worker.lose(self._run.ctx)
            self._run.ctx._run.abort()
            self.counts["kills"] += 1

    def try_seed(self, seed):
        random = Random(seed)
        program = make_program(random)
        for name, lives in {
            "never": repeat(_NEVER),
            "at every commit": repeat(1),
            "at random": iter(lambda: random.randint(1, 12), None),
        }.items():
            try:
                self.try_program(program, lives)
            except AssertionError as error:
                error.add_note(f"ASYNC_SEED={seed}, killed {name}")
                raise

    def try_program(self, program, lives):
        self._play(program, lives, cancel_after=_NEVER)
        self._check_ending()
        self._check_tries()
        self._check_effects()

    def try_cancelling(self, seed):
        random = Random(seed)
        program = make_program(random, compensated=0.8)
        lives = iter(lambda: random.randint(1, 12), None)
        try:
            self._play(program, lives, cancel_after=random.randint(1, 4))
            self._check_effects()
        except AssertionError as error:
            error.add_note(f"ASYNC_SEED={seed // 3}, cancelled")
            raise

    def _play(self, program, lives, cancel_after):
        self._program, self._runs, self._cancel_after = program, [], cancel_after
        self._undone.clear()
        self._id = self._app.invoke("generated").id
        for _ in range(_MOST_ROUNDS):
            if len(self._runs) == cancel_after:
                self._app.cancel(self._id)
            if not (open_ones := self._rows(Execution, Execution.ended_at.is_(None))):
                break
            assert [row.blocked_reason for row in open_ones if row.blocked_reason] == []
            if ready := [row.id for row in open_ones if row.ready]:
                self._run_once(ready[0], next(lives) if ready[0] == self._id else _NEVER)
            elif not self.worker.do_chores():
                self._clock.advance("1h")
        assert not open_ones, "it never ended"
        self.counts.update(executions=1, runs=len(self._runs), steps=len(self._steps()))

    def _run_once(self, execution_id, life):
        stored = {step.key for step in self._steps() if step.status != "started"}
        self._life, self._has_committed = life, False
        self.worker.run(execution_id)
        if execution_id == self._id:
            assert not stored & {key for key, *_ in self._run.tries}, "a stored step ran again"
            if self._run.ctx._run.claim.last_try:
                self.counts["last tries"] += len(self._run.tries)
            is_cancelled = len(self._runs) > self._cancel_after
            for earlier in () if is_cancelled else self._runs[-2:-1]:
                assert self._run.seen[: len(earlier.seen)] == earlier.seen, "another order"
            with self._engine.begin() as conn:  # or so many kills would fail it as the culprit
                conn.execute(sa.update(Execution).filter_by(id=self._id).values(losses=0))

    def _rows(self, table, *where):
        with self._engine.connect() as conn:
            return conn.execute(sa.select(table).where(*where)).all()

    def _steps(self):
        return self._rows(Step, Step.execution_id == self._id)

    def _check_ending(self):
        [row], program = self._rows(Execution, Execution.id == self._id), self._program
        if program.fails:
            assert (row.status, "as the program says" in row.error) == ("failed", True), row.error
        else:
            assert row.status == "completed", row.error
        seen = dict(self._run.seen)
        assert seen.keys() >= set().union(*(each.sure_to_end for each in program.episodes))
        for node in program.nodes():
            if node.name in seen:
                assert (seen[node.name] == "failed") == node.fails, node
        # No step was stored under two keys, as it would be after a replay in another order.
        names = Counter(step.key.split()[0] for step in self._steps() if "/" not in step.key)
        assert all(names[node.name] <= 1 for node in program.nodes())

    def _check_tries(self):
        tries, statuses = defaultdict(list), {step.key: step.status for step in self._steps()}
        for run in self._runs:
            for key, work, attempt, idempotency_key in run.tries:
                tries[key, work].append((attempt, idempotency_key))
        for (key, work), its in tries.items():
            attempts = [attempt for attempt, _ in its]
            assert len({idempotency_key for _, idempotency_key in its}) == 1, key
            assert attempts == sorted(attempts), (key, attempts)
            assert set(attempts) == set(range(1, min(attempts[-1], work.tries) + 1)), key
            if statuses.get(key, "started") != "started":
                due = "failed" if work.fails else "completed"
                assert (statuses[key], attempts[-1]) == (due, work.tries), (key, attempts)
            if not any(run.is_killed for run in self._runs):
                assert attempts == sorted(set(attempts)), (key, attempts)

    def _check_effects(self):
        done = {step.key: step for step in self._steps() if step.status == "completed"}
        kinds = {node.name: node.kind for node in self._program.nodes() if isinstance(node, Leaf)}
        children = self._rows(Execution, Execution.parent_id == self._id)
        effects = {
            "transaction": [
                row.key for row in self._rows(ENTRIES, ENTRIES.c.execution_id == self._id)
            ],
            "invoke": [row.payload for row in children if row.task == "child"],
            "emit": [row.payload for row in self._rows(Event, Event.name == str(self._id))],
        }
        for kind, keys in effects.items():
            assert sorted(keys) == sorted(k for k in done if kinds.get(k.split()[0]) == kind), kind

        # Whatever may have had an effect stands, or is undone once, or is shown to an operator.
        works = {key: work for run in self._runs for key, work, *_ in run.tries}
        owed = {key for key, work in works.items() if work.is_compensated}
        [row] = self._rows(Execution, Execution.id == self._id)
        if row.status == "completed":
            assert self._undone == []
        else:
            assert sorted(self._undone) == sorted(owed & done.keys())
            untried = [it.key for it in self._steps() if it.compensate and it.status == "started"]
            assert untried == [], "a step in doubt had no last try"
        shown = {row.origin["compensates"] for row in children if row.status == "failed"}
        for key in owed - done.keys():
            if kinds[key.split()[0]] != "transaction" and not works[key].declines:
                assert key in shown


@pytest.fixture
def stage(app, engine, clock, monkeypatch):
    stage = Stage(app, engine, clock, monkeypatch)
    with closing(stage.worker):
        yield stage


@pytest.mark.slow
def test_every_replay_sees_what_earlier_runs_saw_and_repeats_nothing(stage):
    for seed in _SEEDS:
        stage.try_seed(seed)

    print(f"{len(_SEEDS)} seeds:", ", ".join(f"{n} {what}" for what, n in stage.counts.items()))
    assert stage.counts["kills"] > stage.counts["executions"]


@pytest.mark.slow
def test_a_cancel_gives_every_step_in_doubt_its_last_try(stage):
    for seed in range(3 * _SEEDS.start, 3 * _SEEDS.stop):
        stage.try_cancelling(seed)

    assert stage.counts["last tries"]


def test_it_fails_if_the_order_of_outcomes_is_not_stored(stage, monkeypatch):
    monkeypatch.setattr(Order, "stamp", lambda order, writes, position: list(writes))
    monkeypatch.setattr(sequencer, "PATIENCE", 0.05)

    def try_some():
        for seed in range(20):
            stage.try_program(make_program(Random(seed)), repeat(_NEVER))

    with pytest.raises(AssertionError, match="another order"):
        try_some()
