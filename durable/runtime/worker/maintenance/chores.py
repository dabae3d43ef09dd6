"""The chores that need no state of their own, other than the culprits that they pass over."""

from collections.abc import Sequence
from functools import partial
from typing import NoReturn

import sqlalchemy as sa

from durable.db.pool import Pool
from durable.runtime.worker.containment import Culprits
from durable.runtime.worker.maintenance.chore import Chore, Due, Sweep
from durable.runtime.worker.turns import Turns
from durable.services.events.deliver import deliver_events
from durable.services.events.index import index_events
from durable.services.events.triggers import start_triggered
from durable.services.executions.deadlines import fail_overdue, overdue
from durable.services.executions.wake import ROUTING, TIMERS, Change
from durable.services.permits.grant import check_due
from durable.tasks import Declared


def waking(pool: Pool, turns: Turns) -> list[Chore]:
    """Those that make an execution claimable, or end it. A deadline goes before a timer."""
    late = Culprits(pool, "failing it at its deadline")

    def changing(doing: str, to_one: str, due: Due, change: Change) -> Chore:
        culprits = Culprits(pool, to_one)
        find = partial(change.find, skipped=culprits)
        return Sweep(pool, doing, due, find, change.apply, culprits.set_aside)

    find_late = partial(overdue, skipped=late)
    return [
        Sweep(
            pool,
            "enforcing deadlines",
            lambda s: s.next_deadline,
            find_late,
            fail_overdue,
            late.skip,
        ),
        changing("firing timers", "waking it", lambda s: s.next_timer, TIMERS),
        changing("routing", "giving it a queue", lambda s: s.has_unrouted, ROUTING),
        Chore("offering permits", lambda s: s.next_limit_check, partial(pool.run, check_due)),
        # For calls that fall due, and for entities whose own workers are busy or away.
        Chore("giving entities' turns", lambda s: s.has_lines, lambda: turns.give().progress),
    ]


def of_events(pool: Pool, tasks: Declared) -> list[Chore]:
    triggered = [name for name, task in tasks.items() if task.trigger]

    def start(conn: sa.Connection, names: Sequence[str]) -> int:
        return start_triggered(conn, {name: tasks[name] for name in names})

    def keep_its_events(name: str, error: Exception) -> NoReturn:
        error.add_note(f"while starting task {name!r}")
        raise error  # so that the chore rests, and then goes task by task again

    starting = "starting on_event= tasks"
    return [
        Chore("indexing events", lambda s: s.has_unindexed_events, partial(pool.run, index_events)),
        Chore("delivering events", lambda s: s.has_events, partial(pool.run, deliver_events)),
        Sweep(pool, starting, lambda s: s.has_firings, lambda _: triggered, start, keep_its_events),
    ]
