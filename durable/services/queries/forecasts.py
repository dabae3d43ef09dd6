"""What an operator's action will do, in words for before it and for after. Nothing is changed."""

from collections.abc import Callable, Sequence
from typing import NamedTuple
from uuid import UUID

import sqlalchemy as sa

from durable.errors import ExecutionNotFound, NotRetryable
from durable.models import NOTES, STARTS_CHILDREN, UNSUCCESSFUL, Role, StepKind, StepStatus
from durable.models.execution import is_paused
from durable.services.executions.fork import steps_to_redo
from durable.services.executions.lock import lock_one
from durable.services.executions.pause import held_together
from durable.services.executions.retry import BACKS_OFF, try_retry
from durable.services.executions.rewind import steps_to_forget
from durable.services.queries.executions import IS_BLOCKED, IS_REPLACED
from durable.services.queries.explain.wording import quoted
from durable.sql.contention import INDEX_PLANS, Busy, table_settings
from durable.sql.expressions import (
    ONE,
    Column,
    Query,
    Row,
    among,
    found,
    inline,
    lateral,
    packed_ids,
    unindexed,
)
from durable.sql.tables import executions, steps
from durable.values.display import counted

_MOST_NAMED = 10
_MOST_CHILDREN = 10  # with more, a rehearsal would take too long for a page
_MOST_REREAD = 2_000  # more come from a search, and to read them again would take as long as it did
_UNBLOCKED = (
    "A blocked execution is tried now. If it has diverged, its new steps run, even where it had "
    "already passed. That may repeat an effect. A field that may have been renamed takes its "
    "default."
)
_STARTED_ANEW = (
    "The children of those steps are started anew, even those that completed, unless a dedupe key "
    "finds them again."
)
_STARTERS = (*STARTS_CHILDREN, StepKind.INVOKE_AND_WAIT)
_e, _s = executions.c, steps.c


class Forecast(NamedTuple):
    will: str  # what runs again and what is undone, or else why it would be refused
    did: str = ""  # what to add to the count afterwards, if anything
    is_refused: bool = False


_goes_on = unindexed(_e.ended_at.is_(None) & _e.stop_status.is_(None))
_open = sa.select(_e.id, _e.entity, _e.deadline, is_paused(_e).label("is_paused")).where(_goes_on)


def _open_descendants() -> Query:
    linked = _open.where(_e.role == inline(Role.LINKED))
    tree = linked.where(among(_e.parent_id)).cte("tree", recursive=True)
    child = lateral(linked.where(_e.parent_id == tree.c.id))
    return sa.select(tree.union(sa.select(child).join_from(tree, child, sa.true())))


def _named(key: Column) -> tuple[Column, ...]:
    """For the steps that one task compensates, as `_undoers` reads them."""
    return (
        sa.func.count().label("steps"),
        sa.func.array_agg(key.distinct())[1:_MOST_NAMED].label("some_keys"),
        sa.func.count(key.distinct()).label("all_keys"),
    )


_OPEN, _OPEN_DESCENDANTS = _open.where(among(_e.id)), _open_descendants()
_EFFECTS = (
    sa.select(_s.compensate, _s.status, *_named(_s.key))
    .where(among(_s.execution_id), _s.compensate.is_not(None))
    .group_by(_s.compensate, _s.status)
)
_UNSTARTED = (
    sa.select(_e.task.label("compensate"), *_named(_e.origin["compensates"].astext))
    .where(among(_e.parent_id), _e.role == inline(Role.COMPENSATION))
    .where(unindexed((_e.runs == 0) & _e.ended_at.is_(None)))
    .group_by(_e.task)
)
_UNSUCCESSFUL_CHILDREN = sa.select(sa.func.count()).where(
    among(_e.parent_id), _e.role == inline(Role.LINKED), _e.status.in_(UNSUCCESSFUL), ~IS_REPLACED
)
_RETRYABLE = sa.select(_e.id, _e.status, _e.step_key).where(
    among(_e.id), _e.status.in_(UNSUCCESSFUL)
)
_parent = executions.alias("parent").c
_is_orphan = (_e.role == inline(Role.LINKED)) & found(
    sa.select(ONE).where(_parent.id == _e.parent_id, unindexed(_parent.ended_at.is_not(None)))
)
_STANDINGS = sa.select(
    sa.func.bool_or(_e.ended_at.is_not(None)).label("has_ended"),
    sa.func.bool_or(IS_BLOCKED).label("is_blocked"),
    sa.func.bool_or(BACKS_OFF).label("backs_off"),
    sa.func.count().filter(_is_orphan).label("orphans"),
).where(among(_e.id))


def _read(conn: sa.Connection, query: sa.Executable, ids: Sequence[UUID]) -> Sequence[Row]:
    with table_settings(conn, INDEX_PLANS):
        return conn.execute(query, packed_ids(ids)).all()


def _followers(conn: sa.Connection, ids: Sequence[UUID]) -> list[Row]:
    """Their open linked descendants, but for those that are among them."""
    rows = _read(conn, _OPEN_DESCENDANTS, ids)
    given = set(ids if rows else ())
    return [row for row in rows if row.id not in given]


def of_cancel(conn: sa.Connection, ids: Sequence[UUID]) -> Forecast:
    if len(ids) <= _MOST_REREAD:
        ids = [row.id for row in _read(conn, _OPEN, ids)]
    children = len(followers := _followers(conn, ids))
    effects = _read(conn, _EFFECTS, [*ids, *(row.id for row in followers)])
    done = [row for row in effects if row.status == StepStatus.COMPLETED]
    will, did = ["No step that has finished so far has a compensation, so none is undone."], []
    if done:
        count = sum(row.steps for row in done)
        will = [
            f"{counted(count, 'step')} will be undone, by {_undoers(done)}.",
            "Once a compensation has started, its execution cannot be retried.",
        ]
        did = [f"{counted(count, 'step')} will now be undone."]
    if doubts := [row for row in effects if row.status != StepStatus.COMPLETED]:
        will.append(
            f"{counted(sum(row.steps for row in doubts), 'step')} may have taken effect, and will "
            f"be undone after a last try, by {_undoers(doubts)}, or else left as a failed "
            "compensation to check by hand."
        )
    if children:
        will.append(f"{_children(children)} will be cancelled too.")
    return Forecast(" ".join(will), " ".join([*_included(children), *did]))


def of_pause(conn: sa.Connection, ids: Sequence[UUID]) -> Forecast:
    rows = [row for row in _followers(conn, ids) if not row.is_paused]
    will = ["A step that is running will finish, and no other will start. Nothing is undone."]
    if children := len(rows):
        will.append(f"{_children(children)} will be paused too.")
    if len(ids) > _MOST_REREAD:
        will.append(
            "Any that has a deadline will still fail, and be undone, at it. "
            "Any call to an entity holds up the calls behind it."
        )
        return Forecast(" ".join(will), " ".join(_included(children)))
    rows += [row for row in _read(conn, _OPEN, ids) if not row.is_paused]
    if deadlines := sum(bool(row.deadline) for row in rows):
        will.append(
            f"{counted(deadlines, 'execution')} will still fail, and be undone, at a deadline."
        )
    if entities := sorted({row.entity for row in rows if row.entity}):
        will.append(f"A paused call to {_listed(entities)} holds up the calls behind it.")
    return Forecast(" ".join(will), " ".join(_included(children)))


def of_resume(conn: sa.Connection, ids: Sequence[UUID]) -> Forecast:
    will = ["No finished step runs again, and nothing is undone."]
    if len(ids) != 1:
        return Forecast(f"{will[0]} Linked children that were paused with these go on too.")
    held = held_together(conn, ids[0])
    if children := len(held - set(ids)):
        will.append(f"{_children(children)} will go on too.")
    did = _included(children)
    if left := len({row.id for row in _followers(conn, ids) if row.is_paused} - held):
        did.append(f"{_children(left)} had been paused apart, and will stay so.")
        will.append(did[-1])
    return Forecast(" ".join(will), " ".join(did))


def of_retry(
    conn: sa.Connection,
    ids: Sequence[UUID],
    from_step: str | None = None,
    force: bool = False,
    *,
    may_write: bool = True,
) -> Forecast:
    """If the connection `may_write`, it rehearses the retry of one, to count its children."""
    many = sa.select(_e.id).where(among(_e.parent_id)).offset(_MOST_CHILDREN).limit(1)
    [standings], told = _read(conn, _STANDINGS, ids), None
    if len(ids) == 1:
        if may_write and not _read(conn, many, ids):
            told = _rehearsed(conn, lambda: _retry(conn, ids[0], from_step, force))
        told = told or _unrehearsed(conn, ids[0], from_step)
    told = told or _in_general(standings, from_step)
    if told.is_refused or not standings.orphans:
        return told
    alone = (
        f"{_children(standings.orphans)} will run for a parent that has ended. The parent is "
        "not retried, and its steps may have been undone."
    )
    return told._replace(will=f"{told.will} {alone}")


def _in_general(standings: Row, from_step: str | None) -> Forecast:
    again = "The step that failed runs again, and finished steps are kept"
    if from_step:
        again = f"Step {quoted(from_step)} and all later ones run again, with new idempotency keys"
    will = (
        standings.has_ended
        and f"{again}. Linked children that did not complete run again if they are needed, "
        "whatever their error. Compensations that have yet to start are called off. A retry that "
        "would repeat or lose an effect is refused.",
        standings.is_blocked and _UNBLOCKED,
        of_try_now().will if standings.backs_off else "Nothing is undone.",
    )
    return Forecast(" ".join(filter(None, will)))


def of_try_now() -> Forecast:
    return Forecast(
        "The next try starts now, with the same idempotency key. It counts as an attempt, and if "
        "the last one fails, compensations may start."
    )


def _what_runs_again(conn: sa.Connection, id_: UUID, from_step: str | None) -> list[str]:
    """Empty unless it has failed or been cancelled. Raises NotRetryable."""
    if not (rows := _read(conn, _RETRYABLE, [id_])):
        return []
    again = [it for it in steps_to_forget(conn, rows[0], from_step) if it[0].kind not in NOTES]
    if not again:
        return ["It goes on from where it stopped, and no finished step runs again."]
    keys = ", with new idempotency keys" if from_step else ""
    will = [f"{_steps([step.key for step, _ in again])} will run again{keys}."]
    starts_children = any(is_asked and step.kind in _STARTERS for step, is_asked in again)
    return will + [_STARTED_ANEW] * starts_children


def _called_off(count: int, its_own: Sequence[Row]) -> str:
    is_all = count == sum(row.steps for row in its_own)
    named = f"{':' if is_all else ', among them'} {_undoers(its_own)}" if its_own else ""
    return f"{counted(count, 'compensation')} will be called off{named}."


def _unrehearsed(conn: sa.Connection, id_: UUID, from_step: str | None) -> Forecast | None:
    """What can be read of one that has ended, without following its children."""
    try:
        will = _what_runs_again(conn, id_, from_step)
    except NotRetryable as refusal:
        return Forecast(str(refusal), is_refused=True)
    if not will:
        return None
    [(children,)] = _read(conn, _UNSUCCESSFUL_CHILDREN, [id_])
    if children and _STARTED_ANEW not in will:
        will.append(
            f"{_children(children)} did not complete. Those that it needs run again, whatever "
            "their error."
        )
    if unstarted := _read(conn, _UNSTARTED, [id_]):
        will.append(_called_off(sum(row.steps for row in unstarted), unstarted))
    return Forecast(" ".join([*will, "Nothing is undone."]))


def _retry(conn: sa.Connection, id_: UUID, from_step: str | None, force: bool) -> Forecast:
    will, unstarted = _what_runs_again(conn, id_, from_step), _read(conn, _UNSTARTED, [id_])
    retried = try_retry(conn, id_, from_step, force)
    if retried.was == "backing off":
        return of_try_now()._replace(did="Its backoff was cut short.")
    if retried.was == "blocked":
        return Forecast(f"{_UNBLOCKED} Nothing is undone.")
    did = _included(retried.children)
    if retried.children:
        will.append(f"{_children(retried.children)} will be retried too.")
    if retried.called_off:
        will.append(_called_off(retried.called_off, unstarted))
        did.append(f"That called off {counted(retried.called_off, 'compensation')}.")
    if retried.is_paused:
        did.append("Its parent is paused, so it waits until that is resumed.")
        will.append(did[-1])
    return Forecast(" ".join([*will, "Nothing is undone."]), " ".join(did))


def of_fork(conn: sa.Connection, execution_id: UUID, from_step: str) -> Forecast:
    """It locks rows for a moment, so the connection must be able to write."""

    def tell(again: str) -> Forecast:
        return Forecast(
            f"{again} will run again in a new execution, with new idempotency keys, so what they "
            "did happens a second time. Nothing is undone, and the original is left alone. An "
            "event that was sent to the original must be sent again, if the fork is to read it.",
            f"It runs again from step {quoted(from_step)}.",
        )

    def rehearse() -> Forecast:
        if (original := lock_one(conn, execution_id)) is None:
            raise ExecutionNotFound(execution_id)
        redone = steps_to_redo(conn, original, from_step)
        return tell(_steps([step.key for step in redone if step.kind not in NOTES] or [from_step]))

    return _rehearsed(conn, rehearse) or tell(f"Step {quoted(from_step)} and all later ones")


def _rehearsed(conn: sa.Connection, action: Callable[[], Forecast]) -> Forecast | None:
    """None if a row is busy."""
    savepoint = conn.begin_nested()
    try:
        with table_settings(conn, INDEX_PLANS):
            return action()
    except NotRetryable as refusal:
        return Forecast(str(refusal), is_refused=True)
    except Busy:
        return None
    finally:
        savepoint.rollback()


def _listed(names: Sequence[str], total: int | None = None) -> str:
    rest = (total or len(names)) - _MOST_NAMED
    return ", ".join(map(quoted, names[:_MOST_NAMED])) + f" and {rest:,} more" * (rest > 0)


def _undoers(rows: Sequence[Row]) -> str:
    named = (f"{quoted(it.compensate)} for {_listed(it.some_keys, it.all_keys)}" for it in rows)
    return " and ".join(sorted(named))


def _steps(keys: Sequence[str]) -> str:
    return f"{'Steps' if keys[1:] else 'Step'} {_listed(keys)}"


def _children(count: int) -> str:
    return f"{count:,} linked {'child' if count == 1 else 'children'}"


def _included(children: int) -> list[str]:
    return [f"That included {_children(children)}."] if children else []
