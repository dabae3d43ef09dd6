"""The chores that need no state of their own, other than the culprits that they pass over."""

from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import NoReturn
from uuid import UUID

import sqlalchemy as sa

from durable.db.pool import Pool
from durable.runtime.worker.containment import Culprits
from durable.runtime.worker.floors import FloorKeeper
from durable.runtime.worker.maintenance.chore import Chore, Due, Period, Sweep
from durable.runtime.worker.turns import Turns
from durable.services.entities.undeclared import fail_calls, overdue_calls
from durable.services.events.deliver import deliver_events
from durable.services.events.index import index_events
from durable.services.events.triggers import start_triggered
from durable.services.executions.deadlines import fail_overdue, overdue
from durable.services.executions.wake import ROUTING, TIMERS, Change
from durable.services.permits.grant import check_due
from durable.sql.expressions import now
from durable.tasks import Declared


def waking(pool: Pool, turns: Turns, keeper: FloorKeeper) -> list[Chore]:
    """Those that make an execution claimable, or end it. A deadline goes before a timer."""
    late = Culprits(pool, "failing it at its deadline")

    def changing(doing: str, to_one: str, due: Due, change: Change) -> Chore:
        culprits = Culprits(pool, to_one)

        def find(conn: sa.Connection) -> list[UUID]:
            return change.find(conn, culprits, keeper.floors)

        return Sweep(pool, doing, due, find, change.apply, culprits.set_aside)

    return [
        Sweep(
            pool,
            "enforcing deadlines",
            lambda s: s.next_deadline,
            lambda conn: overdue(conn, late, keeper.floors),
            fail_overdue,
            late.skip,
        ),
        changing("firing timers", "waking it", lambda s: s.next_timer, TIMERS),
        changing("routing", "giving it a queue", lambda s: s.has_strays, ROUTING),
        Chore("offering permits", lambda s: s.next_limit_check, partial(pool.run, check_due)),
        # For calls that fall due, and for entities whose own workers are busy or away.
        Chore("giving entities' turns", lambda s: s.has_lines, lambda: turns.give().progress),
    ]


def of_entities(pool: Pool, tasks: Declared) -> list[Chore]:
    if not any(task.entity for task in tasks.values()):
        return []
    period, culprits = Period(timedelta(minutes=1)), Culprits(pool, "taking it out of its line")

    def find(conn: sa.Connection) -> list[UUID]:
        if not (ids := overdue_calls(conn, tasks, culprits)):
            period.began_at = now(conn)
        return ids

    doing = "failing calls to undeclared tasks"
    return [Sweep(pool, doing, period.is_over, find, fail_calls, culprits.skip)]


def of_events(pool: Pool, tasks: Declared, keeper: FloorKeeper) -> list[Chore]:
    triggered = [name for name, task in tasks.items() if task.trigger]

    def start(conn: sa.Connection, names: Sequence[str]) -> int:
        return start_triggered(conn, {name: tasks[name] for name in names})

    def keep_its_events(name: str, error: Exception) -> NoReturn:
        error.add_note(f"while starting task {name!r}")
        raise error  # so that the chore rests, and then goes task by task again

    def deliver() -> int:
        return pool.run(lambda conn: deliver_events(conn, keeper.floors))

    starting = "starting on_event= tasks"
    return [
        Chore("indexing events", lambda s: s.has_unindexed_events, partial(pool.run, index_events)),
        Chore("delivering events", lambda s: s.has_events, deliver),
        Sweep(pool, starting, lambda s: s.has_firings, lambda _: triggered, start, keep_its_events),
    ]
