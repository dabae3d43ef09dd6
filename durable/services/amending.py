"""The few changes that a run makes to what is stored already. Each raises Busy."""

import sqlalchemy as sa

from durable.models import StepStatus
from durable.services.fencing import Verdict
from durable.services.recording import StepWrite, hold
from durable.services.sql import among_names, as_json, executions, inline, parameter, steps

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


def revise_payload(conn: sa.Connection, claim: StepWrite, text: str) -> Verdict:
    """Keep what validation made of the payload, so that every later run sees the same."""
    return _amend(conn, claim, _REVISE_PAYLOAD, p_value=text)


def revise_result(
    conn: sa.Connection, claim: StepWrite, key: str, text: str, detail: object
) -> Verdict:
    return _amend(conn, claim, _REVISE_RESULT, p_key=key, p_value=text, p_detail=detail)


def unmark(conn: sa.Connection, claim: StepWrite, key: str) -> Verdict:
    """Take back a start mark, as the step is known to have had no effect."""
    return _amend(conn, claim, _UNMARK, p_key=key)


def forget(conn: sa.Connection, claim: StepWrite, keys: list[str]) -> Verdict:
    return _amend(conn, claim, _FORGET, p_keys=keys)


def _amend(
    conn: sa.Connection, claim: StepWrite, change: sa.Executable, **given: object
) -> Verdict:
    if (verdict := hold(conn, claim)) != Verdict.GONE:
        conn.execute(change, {"p_id": claim.id, **given})
    return verdict
