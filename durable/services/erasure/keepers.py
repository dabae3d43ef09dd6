"""Who else holds some of what is erased. Those rows are their own, so they are only named."""

import json
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY, JSONB

from durable.models import StepKind
from durable.services.erasure.remove import REASON
from durable.services.erasure.survey import Survey, one_of
from durable.services.scans import Begin, scan
from durable.sql.expressions import ONE, Column, as_json, as_text
from durable.sql.tables import events, executions, map_items, schedules, steps

# Read as text, since PostgreSQL's JSON functions refuse a result that holds a NUL.
_GATHERED_ID = r'"([0-9a-f-]{36})": ?\{"status"'
_s = steps.c


def executions_that_keep(begin: Begin, survey: Survey) -> list[UUID]:
    """Those with a step that got an erased outcome or event, or a map item that has the meta."""
    ids, found = survey.met(executions), set()
    if survey.trail:
        text = as_text(_s.result)
        took_an_outcome = one_of(_s.detail["execution"].astext, ids) & text.not_in(
            ["null", json.dumps(REASON)]
        )
        took_an_event = one_of(_s.detail["event"].astext, survey.met(events))
        query = sa.select(_s.execution_id).where(
            took_an_outcome | took_an_event | _has_gathered(text, ids)
        )
        found |= {id_ for (id_,) in scan(begin, steps, query.distinct())}
    if survey.subject.meta:
        meta = sa.cast(as_json(map_items.c.invocation).op("->")("meta"), JSONB)
        query = sa.select(map_items.c.execution_id).where(survey.subject.has_its_meta(meta))
        found |= {id_ for (id_,) in scan(begin, map_items, query.distinct())}
    return sorted(found.difference(ids))


def _has_gathered(result: Column, ids: list[UUID]) -> Column:
    matches = sa.func.regexp_matches(result, _GATHERED_ID, "g")
    member = matches.table_valued(sa.column("groups", ARRAY(sa.Text))).render_derived()
    is_among = sa.select(ONE).select_from(member).where(one_of(member.c.groups[1], ids))
    gathers = _s.kind.in_([StepKind.WAIT_FOR_ALL, StepKind.AS_COMPLETED])
    return sa.case((gathers, is_among.correlate(steps).exists()), else_=sa.false())


def schedules_that_keep(begin: Begin, survey: Survey) -> list[str]:
    """Those with a payload that started an erased execution, or that has the meta's fields."""
    c, meta = schedules.c, survey.subject.meta or {}
    ticks = {
        key.removeprefix("schedule:") for each in survey.members.values() if (key := each.tick_key)
    }
    if not (ticks or meta):
        return []
    query = sa.select(c.name, c.payload).where(~c.declared, c.payload.is_not(None))

    def has_the_fields(payload: Any) -> bool:
        return isinstance(payload, dict) and all(
            key in payload and (payload[key] in values or str(payload[key]) in values)
            for key, values in meta.items()
        )

    return [
        name
        for name, payload in scan(begin, schedules, query)
        if name in ticks or (meta and has_the_fields(payload))
    ]
