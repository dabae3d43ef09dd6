"""Bringing a change of figures, by a setting or by a deploy, to the steps that already wait.

A line's row in `limits` holds the figures that it was last judged by. Workers look for lines whose
figures have changed since, so whoever changes a figure need not lock any line.
"""

from collections.abc import Collection

import sqlalchemy as sa

from durable.limits import Limit
from durable.services.leases import is_live
from durable.services.limits.figures import FIGURES, with_figures
from durable.services.locks import remove_unlocked
from durable.services.permits.grant import LINES_AT_ONCE, check_lines
from durable.services.permits.room import its_execution
from durable.sql.expressions import ONE, Query, among_names, found, inline, lateral
from durable.sql.tables import executions, limits, permits, shared_limits

_d, _l, _p = shared_limits.c, limits.c, permits.c


def _changed() -> Query:
    # A limit that no code declares any longer has no figures, so all of its line is woken.
    none = (sa.cast(sa.null(), _l[name].type).label(name) for name in FIGURES)
    line = sa.select(_l.id, sa.false().label("of_task"), _l.name, _l.key, *none).correlate(limits)
    current = lateral(with_figures(line.lateral("line")).correlate(limits))
    differs = sa.or_(*(current.c[name].is_distinct_from(_l[name]) for name in FIGURES))
    changed = sa.select(_l.name, _l.key).join_from(limits, current, sa.true()).where(differs)
    return changed.limit(inline(LINES_AT_ONCE))


def _forget() -> sa.Delete:
    tickets = sa.select(_p.execution_id).where(_p.limit_id == _l.id, _p.offered_at.is_(None))
    first = tickets.order_by(_p.id).limit(ONE).lateral("first")
    is_ours = its_execution(first, among_names(executions.c.task, "tasks"))
    holds_our_work = sa.select(ONE).join_from(limits, first, sa.true())
    holds_our_work = holds_our_work.where(_l.name == _d.name, is_ours).correlate(shared_limits)
    # In a CASE, so that the lines are searched only for a limit that may have been removed.
    is_outdated = sa.case(
        (is_live(_d.lease_name), sa.false()),
        (among_names(_d.name, "declared"), sa.true()),
        else_=found(holds_our_work),
    )
    return remove_unlocked(shared_limits, is_outdated)


CHANGED, _FORGET = _changed(), _forget()


def forget_outdated(conn: sa.Connection, declared: Collection[str], tasks: Collection[str]) -> None:
    """Drop what stopped workers have declared, where this worker's code takes its place.

    So it does if it has the limit, or if it lacks one that holds its tasks back. A step that does
    still name such a limit brings its own figures.
    """
    conn.execute(_FORGET, {"p_declared": list(declared), "p_tasks": list(tasks)})


def check_changed(conn: sa.Connection) -> int:
    """Judge afresh some lines whose figures have changed. Returns how many."""
    changed = [Limit(name, None, None, key) for name, key in conn.execute(CHANGED)]
    return check_lines(conn, changed).lines if changed else 0
