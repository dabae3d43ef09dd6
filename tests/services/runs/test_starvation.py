"""No steady pattern of other work keeps a group's one job behind another group's backlog."""

import itertools
import random

import pytest

from durable.services.runs.admission import Limiter
from durable.services.runs.claim import claim
from durable.services.runs.fairness import Cursors
from durable.services.workers.register import register_tasks

TASKS = {"rated": {"rate_limit": (1, "1h")}, "roomy": {"concurrency": 1000}, "free": {}}


@pytest.mark.parametrize("seed", range(50, 60))
def test_a_lone_job_starts_within_a_few_rotations(app, engine, puppeteer, clock, seed):
    rng = random.Random(seed)
    for name, limits in TASKS.items():
        app.task(lambda ctx, _: None, name=name, queue="q", **limits)
    with engine.begin() as conn:
        register_tasks(conn, [], app.tasks)
    limiter = Limiter(["q"], {name: task.limits for name, task in app.tasks.items()})
    cursors, tokens = Cursors(), itertools.count()

    def take(size):
        with engine.begin() as conn:
            admission = limiter.admit(conn, size)
            asked = (limiter.unlimited, size, list(admission.singles))
            claims = claim(conn, puppeteer.claimant, next(tokens), *asked, cursors=cursors)
            limiter.record_starts(conn, admission, claims)
        return [each.payload.strip('"') for each in claims]

    groups = small, big, _ = [f"tenant {n}" for n in rng.sample(range(1000), 3)]
    task = rng.choice(["rated", *TASKS])
    app.invoke_many(task, ["backlog"] * 30, group=big)
    take(1)
    app.invoke(task, "lone", group=small)

    def some_round(priorities):
        arrivals = [
            (rng.choice(list(TASKS)), rng.choice([small, *groups, None]), rng.choice(priorities))
            for _ in range(rng.randint(0, 2))
        ]
        return arrivals, rng.random() < 0.5, rng.choice([1, 1, 2, 4])

    # Starving takes a pattern that repeats. Only a lane's highest priority rotates, so one round
    # brings nothing urgent.
    rounds = [some_round([0]), *(some_round([0, 0, 1]) for _ in range(rng.randint(0, 2)))]
    rng.shuffle(rounds)

    started = []
    for arrivals, is_rate_renewed, size in itertools.islice(itertools.cycle(rounds), 60):
        for name, group, priority in arrivals:
            app.invoke(name, "other", group=group, priority=priority)
        if is_rate_renewed:
            clock.advance("2h")
        started += take(size)
        if "lone" in started:
            break
        assert started.count("backlog") < 15, (task, rounds)
