"""Whenever `check` passes, a deploy or a rollback blocks, strands and loses nothing."""

import os
import random
from collections import Counter
from contextlib import ExitStack

import pytest

from durable import Worker
from durable.testing import reset
from tests.deploys import edits
from tests.deploys.shop import DECLINED, NAP, Books, Release

pytestmark = pytest.mark.both_drivers(slow=True)

FIRST = int(os.environ.get("DEPLOY_FIRST_SEED", 0))
SEEDS = range(FIRST, FIRST + int(os.environ.get("DEPLOY_SEEDS", 4)))
DEPLOYS = 3  # for each seed
VERDICTS = ("passed", "failed", "rollback passed", "rollback failed")


class Story:
    def __init__(self, engine, clock, seed, tally):
        self._engine, self._clock, self._seed, self._tally = engine, clock, seed, tally
        self._rng, self.books, self._handles = random.Random(seed), Books(), []
        self.apps = ExitStack()
        self.live = self._build(edits.first_source(self._rng))
        self._in_use = [part for part in self.live.tasks if self._rng.random() < 0.6]
        self.told = []

    def play(self):
        self._send(self.live)
        self._work()
        for number in range(DEPLOYS):
            self._deploy_an_edit(self._seed * DEPLOYS + number)
        self.live.app.unschedule("hourly")
        for _ in range(20):
            if not self.live.app.list_executions(status=["pending", "waiting"]):
                break
            self._work()
        for handle in self._handles:
            assert self.live.app.get_execution(handle.id).ended_at

    def _build(self, source):
        release = Release(self._engine, source, self.books)
        self.apps.callback(release.app.close)
        return release

    def _deploy_an_edit(self, first):
        """Each kind of edit comes first in its turn. If `check` fails, the next one is tried."""
        self._send(old := self.live)
        for offset in range(len(edits.EDITS)):
            edit = edits.EDITS[(first + offset) % len(edits.EDITS)]
            source = edit(old.source, self._rng)
            new = self._build(source)
            if source != old.source and self._deploy(new, edit, ""):
                if edit is edits.move_task:
                    self._send(old, may_name_queues=False)  # callers that are yet to be deployed
                self._send(new)
                self._deploy(old, edit, "rollback ")
                return

    def _deploy(self, release, edit, prefix):
        self.books.is_open = False
        problems = release.app.check()
        self.books.is_open = True
        self._tally[edit.__name__, prefix + ("failed" if problems else "passed")] += 1
        self._tally.update(("causes", each.cause) for each in problems)
        if not problems:
            self.told.append(f"{prefix}{edit.__name__}: {release.source}")
            self.live = release
            self._work()
        return not problems

    def _send(self, release, may_name_queues=True):
        rng = self._rng
        for part in self._in_use:
            if part not in release.tasks or part == "refund" or rng.random() < 0.4:
                continue
            if part == "report":
                task = release.tasks[part]
                release.app.schedule("hourly", task, *release.payload(part), cron="@hourly")
                continue
            options = {"delay": rng.choice([None, None, "90m"])}
            if may_name_queues and rng.random() < 0.4:
                options["queue"] = release.tasks[part].queue
            if part == "deposit":
                options["entity_id"] = rng.choice("ab")
            self._invoke(
                release, part, {DECLINED: rng.random() < 0.4, "slow": rng.random() < 0.5}, **options
            )

    def _invoke(self, release, part, meta=(), **options):
        payload = release.payload(part)
        meta = dict(meta) | {"payload for": part if payload else None}
        self._handles.append(
            release.app.invoke(release.tasks[part], *payload, meta=meta, **options)
        )

    def _work(self):
        """An hour passes, and a worker of the live release does all that is due."""
        self._clock.advance(NAP)
        before, app = self._clock.now(), self.live.app
        Worker(app).drain()
        for each in app.list_executions(limit=1000):
            assert not each.blocked_reason, each.blocked_reason
            is_stranded = each.ready and each.run_at <= before
            assert not is_stranded, app.explain(each)
            assert each.status != "failed" or each.error.endswith(DECLINED), each.error
        self.live.read_states()
        assert self.books.losses == []


@pytest.mark.slow
def test_what_check_passes_harms_nothing(app, engine, clock):
    tally, reads = Counter(), 0
    for seed in SEEDS:
        reset(app)
        clock.move_to(clock.now().replace(minute=30))  # so that no tick falls due during a drain
        story = Story(engine, clock, seed, tally)
        try:
            with story.apps:
                story.play()
        except Exception as error:
            error.add_note("\n".join([f"DEPLOY_FIRST_SEED={seed}", *story.told]))
            raise
        reads += story.books.reads

    for edit in edits.EDITS:
        print(edit.__name__, {verdict: tally[edit.__name__, verdict] for verdict in VERDICTS})
    print(
        {cause: n for (kind, cause), n in tally.items() if kind == "causes"}, reads, "fields read"
    )
    seen = {verdict: {name for name, its in +tally if its == verdict} for verdict in VERDICTS}
    assert reads > 10 * len(SEEDS)
    assert all(seen.values())
    if len(SEEDS) >= 100:
        names = {edit.__name__ for edit in edits.EDITS}
        assert seen["passed"] == seen["rollback passed"] == names
        assert seen["failed"] >= names - {"drop_field", "rename_field_with_was"}
