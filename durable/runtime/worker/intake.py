"""Turning claims into jobs, while what waits for a place stays within a budget of bytes."""

import sys
import time
from collections import defaultdict
from typing import Any
from uuid import UUID

from durable.db.pool import Pool
from durable.runtime.replay.run import Run
from durable.runtime.worker.containment import is_refusal
from durable.runtime.worker.job import Job
from durable.runtime.worker.quarantine import is_suspect
from durable.runtime.worker.workload import Workload
from durable.runtime.worker.writer import Writer
from durable.services.runs import load
from durable.services.runs.claim import DEFERRED, Claim
from durable.services.runs.load import Loaded
from durable.services.steps.parking import LoadedEvent, load_events
from durable.tasks import Declared

Group = list[Claim]  # a lone execution, or the members of a batch


class Intake:
    def __init__(self, pool: Pool, writer: Writer, workload: Workload, tasks: Declared) -> None:
        self.most_ahead = sys.maxsize  # claiming further ahead would only hand more back
        self.has_loaded = False  # anything, for the latest jobs
        self._pool, self._writer, self._workload, self._tasks = pool, writer, workload, tasks
        self._sizes: dict[Job, int] = {}  # of loaded jobs that no thread had started

    def jobs(
        self, groups: list[Group], free_places: int, lease_token: int
    ) -> tuple[list[Job], list[Run]]:
        """The jobs to run, in order, and the runs that did not fit and must be handed back."""
        claimed_at, loaded = time.monotonic(), self._load(groups, free_places)
        events = self._first_events(loaded)
        self.has_loaded = bool(loaded)
        jobs: list[Job] = []
        surplus: list[Run] = []
        writer, tasks = self._writer, self._tasks
        for group in groups:
            first = group[0]
            if len(group) == 1 == first.runs and first.payload != DEFERRED:  # the usual case
                jobs.append(Job((Run(writer, tasks[first.task], first, {}),), lease_token))
                continue
            runs = []
            for claim in group:
                if claim.runs == 1 and claim.payload != DEFERRED:
                    runs.append(Run(writer, tasks[claim.task], claim, {}))
                elif whole := loaded.get(claim.id):
                    runs.append(self._run_of(whole, events.get(claim.id)))
                else:
                    surplus.append(Run(writer, tasks[claim.task], claim, {}))
            jobs += [Job((runs[0],), lease_token)] if len(runs) == 1 else _alike(runs, lease_token)
        for job in jobs[:free_places]:  # to a step that starts at once, the claim is its check
            guard = job.runs[0].guard
            guard.verified_at, guard.verified_under = claimed_at, lease_token
        if loaded:
            for job in jobs:
                self._sizes[job] = sum(it.size for r in job.runs if (it := loaded.get(r.claim.id)))
        if surplus:
            self.most_ahead = max(len(jobs) - free_places, 0)
        elif jobs:
            self.most_ahead = min(2 * self.most_ahead + 1, sys.maxsize)
        return jobs, surplus

    def forget_started(self) -> None:
        """Or their values would stay in memory."""
        if self._sizes:
            held = self._workload.jobs
            self._sizes = {j: n for j, n in self._sizes.items() if not j.started_at and j in held}

    def _load(self, groups: list[Group], free_places: int) -> dict[UUID, Loaded]:
        """A free place always gets its job, though of a batch only the members that fit."""
        wanted = [
            (place, claim)
            for place, group in enumerate(groups)
            for claim in group
            if claim.runs > 1 or claim.payload == DEFERRED
        ]
        loaded: dict[UUID, Loaded] = {}
        spare = load.BUDGET - sum(self._sizes.values())
        while wanted and (budget := load.BUDGET if wanted[0][0] < free_places else spare) > 0:
            some = load.load_claims(self._pool, [claim for _, claim in wanted], budget)
            for (place, claim), whole in zip(wanted, some, strict=False):
                if whole:
                    loaded[claim.id] = whole
                    spare -= whole.size if place >= free_places else 0
            reached = wanted[len(some) - 1][0]
            wanted = [(place, claim) for place, claim in wanted if place > reached]
        return loaded

    def _first_events(self, loaded: dict[UUID, Loaded]) -> dict[UUID, LoadedEvent]:
        try:
            return load_events(self._pool, {id_: it.steps for id_, it in loaded.items()})
        except Exception as error:
            if not is_refusal(error):
                raise
        return {}  # each wait then looks for itself, which shows whose fault it is

    def _run_of(self, loaded: Loaded, event: LoadedEvent | None) -> Run:
        run = Run(self._writer, self._tasks[loaded.claim.task], loaded.claim, loaded.steps)
        run.loaded_event = event
        return run


def _alike(members: list[Run], lease_token: int) -> list[Job]:
    """Only members that have slept the same sleeps can replay together."""
    alike: dict[Any, list[Run]] = defaultdict(list)
    for run in members:
        alike[is_suspect(run) and run, frozenset(run.journal.steps)].append(run)
    return [Job(tuple(runs), lease_token) for runs in alike.values()]
