"""Random moves against real workers: no limit is exceeded, and none is unused while work waits.

Every limited handler stays inside until a move lets it go. So after each move the workers come to
rest, and what they have let in can be compared with a plain model of the limits.
"""

import os
import random
import threading
from collections import Counter, defaultdict
from contextlib import closing
from datetime import timedelta
from math import inf
from typing import NamedTuple

import pytest

from tests.support.barriers import eventually
from tests.support.by_hand import HandWorker
from tests.support.invariants import broken_invariants

SEEDS = int(os.environ.get("LIMIT_SEEDS", "2"))
MOVES = 45
PERIOD, STRIDE = 60, 25  # minutes: of every rate, and by which the clock is moved
GROUPS = ("a", "b")
# The concurrency and the rate of each allowance, by its name and its group or key.
IN_CODE = {
    ("capped", None): (3, 6),
    **{("capped", group): (2, inf) for group in GROUPS},
    ("plain", None): (inf, inf),
    **{("plain", group): (inf, inf) for group in GROUPS},
    **{("crm", key): (2, 4) for key in GROUPS},
}


class Job(NamedTuple):
    name: str  # of the task, or of the shared limit that its step uses
    group: str
    is_resuming: bool = False

    @property
    def allowances(self):
        return [it for it in ((self.name, None), (self.name, self.group)) if it in IN_CODE]


class World:
    def __init__(self, app, clock, rng):
        self.app, self.clock, self.rng = app, clock, rng
        self.figures, self.minute, self.starts = dict(IN_CODE), 0, defaultdict(list)
        self.waiting, self.inside, self.handles, self.spared = {}, {}, {}, set()
        self.exceeded, self.lock, self.is_over = [], threading.RLock(), False
        self.lost = []  # their threads go on unaware, until the end
        self.long_ago = clock.now() - timedelta(days=1)
        self.crm = crm = app.limit("crm", concurrency=2, rate=(4, "1h"))
        app.task(self.stay, name="capped", concurrency=3, group_concurrency=2, rate_limit=(6, "1h"))
        app.task(self.stay, name="plain")

        @app.task(name="crm job")
        def crm_job(ctx, number):
            key = self.waiting[number].group
            ctx.step("call", self.stay, ctx, number, limit=crm.per(key))

    def has_room(self, job):
        running = Counter(it for each, _, _ in self.inside.values() for it in each.allowances)
        for allowance in job.allowances:
            concurrency, rate = self.figures[allowance]
            started = sum(at > self.minute - PERIOD for at in self.starts[allowance])
            if running[allowance] >= concurrency or (started >= rate and not job.is_resuming):
                return False
        return True

    def stay(self, ctx, number):
        with self.lock:
            if self.is_over:
                return
            if not self.has_room(job := self.waiting.pop(number)):
                self.exceeded.append((job, dict(self.figures)))
            for allowance in () if job.is_resuming else job.allowances:
                self.starts[allowance].append(self.minute)
            self.inside[number] = (job, ctx, may_leave := threading.Event())
        may_leave.wait()

    def is_at_rest(self):
        with self.lock:
            return not any(map(self.has_room, self.waiting.values()))

    def invoke(self):
        name = self.rng.choice(["capped", "capped", "crm", "crm", "plain"])
        for _ in range(1 if name == "plain" else 3):
            job, number = Job(name, self.rng.choice(GROUPS)), len(self.handles)
            if name == "plain" and sum(it.name == name for it in self.open_jobs()) >= 3:
                return  # or they would take every thread
            with self.lock:
                self.waiting[number] = job
            # The steps have no group, or fairness alone would let them past the backlog.
            task, group = ("crm job", None) if name == "crm" else (name, job.group)
            options = {"group": group, "run_at": self.long_ago}  # so ahead of the backlog
            self.handles[number] = self.app.invoke(task, number, **options)

    def open_jobs(self):
        with self.lock:
            return [*self.waiting.values(), *(job for job, _, _ in self.inside.values())]

    def finish(self):
        if self.inside:
            with self.lock:
                self.inside.pop(self.rng.choice(sorted(self.inside)))[2].set()

    def cancel(self):
        if numbers := sorted({*self.waiting, *self.inside}):
            self.app.cancel(self.handles[number := self.rng.choice(numbers)])
            self.spared.add(number)  # one that is inside keeps its room until it leaves
            with self.lock:
                self.waiting.pop(number, None)

    def lose_a_worker(self):
        if numbers := sorted(self.inside.keys() - self.spared):
            self.spared.add(number := self.rng.choice(numbers))
            with self.lock:
                job, ctx, may_leave = self.inside.pop(number)
                # A run that resumes is no new start, but each try of a step is.
                self.waiting[number] = job._replace(is_resuming=job.name != "crm")
            with closing(HandWorker(self.app)) as other:
                other.lose(ctx)
            self.clock.advance("1s")  # a line looks for lost permits that often
            self.lost.append(may_leave)

    def change(self):
        name, key = allowance = self.rng.choice(list(IN_CODE))
        limit, where = (self.crm.per(key), {}) if name == "crm" else (name, {"group": key})
        if self.rng.random() < 0.3:
            self.figures[allowance] = IN_CODE[allowance]
            self.app.reset_limit(limit, **where)
            return
        concurrency, rate = self.rng.randint(0, 4), IN_CODE[allowance][1]
        if rate != inf:
            where["rate"] = (rate := self.rng.randint(1, 8), "1h")
        self.figures[allowance] = (concurrency, rate)
        self.app.set_limit(limit, concurrency=concurrency, **where)

    def let_time_pass(self):
        self.minute += STRIDE
        self.clock.advance(timedelta(minutes=STRIDE))

    def close(self):
        with self.lock:
            self.is_over = True
            for may_leave in (*self.lost, *(it for _, _, it in self.inside.values())):
                may_leave.set()


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.slow
def test_no_limit_is_exceeded_or_left_unused(app, engine, clock, start_worker, seed):
    rng, pause = random.Random(seed), threading.Event()
    other = app.task(lambda ctx: pause.wait(0.1), name="other")
    *_, last_of_backlog = app.invoke_many(other, [None] * 15_000)
    with closing(world := World(app, clock, rng)):
        workers = [start_worker(concurrency=14) for _ in range(2)]
        moves = {
            world.invoke: 5,
            world.finish: 6,
            world.change: 4,
            world.cancel: 1,
            world.lose_a_worker: 1,
            world.let_time_pass: 2,
        }
        for move in [world.invoke] * 4 + rng.choices(list(moves), list(moves.values()), k=MOVES):
            move()
            eventually(world.is_at_rest)
            assert world.exceeded == []
        assert app.get_execution(last_of_backlog).status == "pending"
        assert sum(map(len, world.starts.values())) > 5
    for worker in workers:
        worker.stop()
    with engine.connect() as conn:
        assert broken_invariants(conn) == {}
