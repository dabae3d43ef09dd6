"""Generated workflows, changed at every point of their history, under mixed releases."""

import logging
from collections import defaultdict
from contextlib import closing
from typing import NamedTuple

import pytest
import sqlalchemy as sa
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from durable import Durable, Retry
from durable.runtime.replay.run import CURRENT_RUN
from durable.services.runs.outcomes import (
    Requeue,
)
from tests.support.by_hand import HandWorker

pytestmark = pytest.mark.both_drivers(slow=True)


class Move(NamedTuple):
    kind: str  # "step", "flaky" or "sleep"
    key: str
    place: float  # what it does for the business, and when. A renamed step keeps it.
    only_if: bool | None = None  # the answer of the guard that it stands behind


def mutated(moves, change, at):
    before, this, after = moves[:at], moves[at], moves[at + 1 :]
    added, renamed = Move("step", "added", at - 0.5), this._replace(key="renamed")
    return before + {
        "nothing": [this],
        "add": [added, this],
        "rename": [renamed],
        "drop": [],
        "guarded add": [added._replace(only_if=True), this],
        "guarded replace": [renamed._replace(only_if=True), this._replace(only_if=False)],
        "guarded drop": [this._replace(only_if=False)],
    }[change] + after  # fmt: skip


CHANGES = ["nothing", "add", "rename", "drop", "guarded add", "guarded replace", "guarded drop"]


class Release:
    """Its worker gives up an execution as soon as it has stored anything."""

    def __init__(self, url, world):
        self.app, self.moves, self._world = Durable(url), [], world
        self.app.task(self._handle, name="workflow", retry=Retry(delay=0))
        self.app.hooks.keyed_call_returned.append(self._end_turn)
        self.worker = HandWorker(self.app)

    def close(self):
        self.worker.close()
        self.app.close()

    def _end_turn(self):
        if len((run := CURRENT_RUN.get()).journal.steps) > self._stored_before:
            run.release(Requeue())

    def _handle(self, ctx):
        self._stored_before, answer = len(ctx._run.journal.steps), None
        for move in self.moves:
            if move.only_if is not None and answer is None:
                answer = ctx.patched("change")
            if move.only_if not in (None, answer):
                continue
            if move.kind == "sleep":
                ctx.sleep(move.key, 0)
            else:
                ctx.step(move.key, self._act, ctx, move)

    def _act(self, ctx, move):
        if move.kind == "flaky" and ctx.attempt == 1:
            raise ConnectionError
        self._world[ctx.execution_id].append(move.place)


@pytest.mark.slow
def test_no_effect_is_repeated_or_back_filled_and_check_knows_who_blocks(url, engine, caplog):
    caplog.set_level(logging.CRITICAL, "durable")
    world, seen = defaultdict(list), set()
    old, new = Release(url, world), Release(url, world)

    def ask(condition):
        with engine.begin() as conn:
            conn.execute(
                sa.text("UPDATE durable.executions SET ready = true WHERE status = 'pending'")
            )
            return conn.scalars(
                sa.text(f"SELECT id FROM durable.executions WHERE {condition}")
            ).all()

    def turn(release):
        """Each open execution runs once. Returns those that were blocked."""
        problems = release.app.check()
        for each in ask("ready"):
            release.worker.run(each)
        blocked = ask("blocked_reason IS NOT NULL")
        assert [(p.cause, p.count, p.example in blocked) for p in problems] == (
            [("divergence", len(blocked), True)] if blocked else []
        )
        return blocked

    @settings(max_examples=25, suppress_health_check=list(HealthCheck))
    @given(
        kinds=st.lists(st.sampled_from(["step", "step", "flaky", "sleep"]), min_size=2, max_size=4),
        change=st.sampled_from(CHANGES),
        at=st.integers(0, 3),
        turns=st.lists(st.booleans(), max_size=5),
    )
    def deploy(kinds, change, at, turns):
        with engine.begin() as conn:
            conn.execute(sa.text("DELETE FROM durable.executions"))
        world.clear()
        old.moves = [Move(kind, f"{kind} {n}", n) for n, kind in enumerate(kinds)]
        new.moves = mutated(old.moves, change, at % len(kinds))
        for _ in range(len(kinds) + kinds.count("flaky")):  # leaves one at every point
            old.app.invoke("workflow")
            for each in ask("ready"):
                old.worker.run(each)
        old.app.invoke("workflow")

        for is_new in [*turns, True, True]:
            if turn(new if is_new else old):
                seen.add((change.startswith("guarded"), is_new))
                assert change != "nothing"
                assert not (is_new and change.startswith("guarded"))
        for places in world.values():
            assert places == sorted(set(places))

    with closing(old), closing(new):
        deploy()
    assert (False, True) in seen
