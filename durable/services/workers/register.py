"""Publishing what a worker serves: itself, its queues, its tasks and their triggers."""

import os
import socket
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from durable.services import retention
from durable.services.locks import remove_unlocked
from durable.services.retention import is_abandoned
from durable.services.runs.claim import Claimant
from durable.services.workers import routing
from durable.services.workers.losses import take_back_loss
from durable.sql.expressions import LEASE_NOW, ONE, found, now
from durable.sql.tables import firings, queues, tasks, triggers, workers
from durable.tasks import Declared, Task


def register_worker(
    conn: sa.Connection,
    claimant: Claimant,
    declared: Declared,
    concurrency: int,
    queues_given: bool = False,
    async_concurrency: int | None = None,
) -> None:
    row = insert(workers).values(
        id=claimant.worker_id,
        lease_name=claimant.lease_name,
        host=socket.gethostname(),
        pid=os.getpid(),
        queues=claimant.queues,
        queues_given=queues_given,
        tasks=sorted(declared),
        task_queues={name: task.queue for name, task in declared.items()},
        concurrency=concurrency,
        async_tasks=sorted(name for name, task in declared.items() if task.is_async),
        async_concurrency=async_concurrency,
        started_at=LEASE_NOW,
    )
    conn.execute(row.on_conflict_do_nothing())
    take_back_loss(conn, claimant.worker_id)
    policy = {name: task.end_policy for name, task in declared.items()}
    retention.declare_for_worker(conn, claimant.worker_id, policy)
    routing.choose_again(conn)


def register_tasks(conn: sa.Connection, served_queues: list[str], declared: Declared) -> None:
    """Queues before tasks, each in name order. What is unchanged is not written, or locked."""
    wanted = {*served_queues, *(task.queue for task in declared.values())}
    if new := sorted(wanted - set(conn.scalars(sa.select(queues.c.name)))):
        conn.execute(insert(queues).on_conflict_do_nothing(), [{"name": name} for name in new])

    stored = {row.name: row._asdict() for row in conn.execute(sa.select(tasks))}
    of_callers = routing.callers_queues(conn)
    for name in sorted(declared):
        _register_task(conn, declared[name], stored.get(name, {}))
        for queue in of_callers.get(name, ()):
            routing.note_other(conn, name, queue)
    _register_triggers(conn, declared)


def undeclared_dead_letters(conn: sa.Connection, declared: Declared) -> list[str]:
    wanted = {name for task in declared.values() if (name := task.end_policy.dead_letter)}
    if unknown := wanted - declared.keys():
        unknown -= set(conn.scalars(sa.select(tasks.c.name).where(tasks.c.name.in_(unknown))))
    return sorted(unknown)


def _register_task(conn: sa.Connection, task: Task[Any, Any], before: dict[str, Any]) -> None:
    row = _task_row(task)
    if before and not row.items() <= before.items():
        row |= retention.prevailing(conn, task.name, task.end_policy)
    if not row.items() <= before.items():
        new = insert(tasks).values(queue=task.queue, **row)
        conn.execute(new.on_conflict_do_update(tasks.primary_key, set_=row))
        retention.note_change(conn, task.name, before, row)
    if before.get("queue") != task.queue:
        routing.propose(conn, task.name, task.queue)


def _task_row(task: Task[Any, Any]) -> dict[str, Any]:
    concurrency, group_concurrency, rate, window, batching = task.limits
    return {
        "name": task.name,
        "dropped_at": None,
        **task.end_policy._asdict(),
        "concurrency": concurrency,
        "group_concurrency": group_concurrency,
        "rate_count": rate and rate[0],
        "rate_period": rate and rate[1],
        "window_opens": window and window.opens,
        "window_closes": window and window.closes,
        "window_timezone": window and window.timezone,
        "batch_size": batching and batching.size,
        "batch_wait": batching and batching.wait,
    }


def _register_triggers(conn: sa.Connection, declared: Declared) -> None:
    t = triggers.c
    for name in sorted(declared):
        if pattern := declared[name].trigger:
            row = {"task": name, "event": pattern.event, "tags": pattern.tags, "seen_at": now(conn)}
            upsert = insert(triggers).values(fingerprint=pattern.fingerprint, **row)
            seen = {"seen_at": upsert.excluded.seen_at}
            conn.execute(upsert.on_conflict_do_update(triggers.primary_key, set_=seen))
    if conn.execute(remove_unlocked(triggers, is_abandoned(triggers, declared))).rowcount:
        f = firings.c
        its_trigger = (t.task == f.task) & (t.fingerprint == sa.any_(f.fingerprints))
        conn.execute(sa.delete(firings).where(~found(sa.select(ONE).where(its_trigger))))
