"""The few changes that a run makes to what is stored already. Each raises Busy."""

import sqlalchemy as sa

from durable.models import StepStatus
from durable.services.executions.fence import Fence, Verdict
from durable.services.steps.save import lock_claim
from durable.sql.expressions import among_names, as_json, inline, parameter
from durable.sql.tables import executions, steps

_id, _value = parameter("id", sa.Uuid), as_json(parameter("value"))
_this_step = (steps.c.execution_id == _id) & (steps.c.key == parameter("key"))
_REVISE_PAYLOAD = (
    sa.update(executions)
    .where(executions.c.id == _id)
    .values(payload=_value, payload_checked=sa.true())
)
_REVISE_RESULT = (
    sa.update(steps)
    .where(_this_step)
    .values(result=_value, detail=parameter("detail", steps.c.detail.type))
)
_FORGET = sa.delete(steps).where(steps.c.execution_id == _id, among_names(steps.c.key, "keys"))
_UNMARK = sa.delete(steps).where(_this_step, steps.c.status == inline(StepStatus.STARTED))


def revise_payload(conn: sa.Connection, fence: Fence, text: str) -> Verdict:
    """Keep what validation made of the payload, so that every later run sees the same."""
    return _amend(conn, fence, _REVISE_PAYLOAD, p_value=text)


def revise_result(
    conn: sa.Connection, fence: Fence, key: str, text: str, detail: object
) -> Verdict:
    return _amend(conn, fence, _REVISE_RESULT, p_key=key, p_value=text, p_detail=detail)


def remove_start_mark(conn: sa.Connection, fence: Fence, key: str) -> Verdict:
    """Take back a start mark, as the step is known to have had no effect."""
    return _amend(conn, fence, _UNMARK, p_key=key)


def forget_steps(conn: sa.Connection, fence: Fence, keys: list[str]) -> Verdict:
    return _amend(conn, fence, _FORGET, p_keys=keys)


def _amend(conn: sa.Connection, fence: Fence, change: sa.Executable, **given: object) -> Verdict:
    if (verdict := lock_claim(conn, fence)) != Verdict.GONE:
        conn.execute(change, {"p_id": fence.id, **given})
    return verdict
