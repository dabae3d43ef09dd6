"""Who else holds some of what is erased. Those rows are their own, so they are only named."""

import json
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY, JSONB

from durable.models import Status, StepKind
from durable.services.erasure.remove import BATCH, REASON
from durable.services.erasure.survey import Survey, one_of
from durable.services.scans import Begin, in_batches, scan
from durable.sql.expressions import ONE, Column, Row, among, as_json, as_text, packed_ids
from durable.sql.tables import (
    entities,
    events,
    executions,
    map_items,
    schedules,
    steps,
    subscriptions,
)

# Read as text, since PostgreSQL's JSON functions refuse a result that holds a NUL.
_GATHERED_ID = r'"([0-9a-f-]{36})": ?\{"status"'
_TELLS_NOTHING = ["null", json.dumps(REASON)]
_s = steps.c
_WAITERS = sa.select(subscriptions.c.execution_id).where(
    among(subscriptions.c.source_id), as_text(subscriptions.c.outcome).not_in(_TELLS_NOTHING)
)


def executions_that_keep(begin: Begin, survey: Survey) -> list[UUID]:
    """Those that an erased execution started, or that hold its outcome or event, or the meta."""
    ids, found = survey.met(executions), set(survey.others)
    # Before the steps, as a wait that ends meanwhile moves its copy there.
    for batch in in_batches(ids):
        with begin() as conn:
            found.update(conn.scalars(_WAITERS, packed_ids(batch)))
    if survey.trail:
        text = as_text(_s.result)
        took_an_outcome = one_of(_s.detail["execution"].astext, ids) & text.not_in(_TELLS_NOTHING)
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


def entities_that_keep(begin: Begin, survey: Survey) -> set[tuple[str, str]]:
    """Those with a state that an erased call may have written."""
    c, members = entities.c, survey.members
    completed = (each for each in members.values() if each.status == Status.COMPLETED)
    called = {(each.entity, each.entity_id) for each in completed if each.entity}
    query = sa.select(c.name, c.id)
    found: list[Row] = []
    for batch in in_batches(called, BATCH):
        with begin() as conn:
            found += conn.execute(query.where(sa.tuple_(c.name, c.id).in_(batch)))
    # Retention may have removed the call that wrote one last.
    if removed := set(survey.met(executions)) - members.keys():
        found += scan(begin, entities, query.where(one_of(c.version, removed)))
    return {(name, id_) for name, id_ in found if (name, id_) != survey.subject.entity}


def schedules_that_keep(begin: Begin, survey: Survey) -> list[Row]:
    """Those with the meta, or with a payload that has its fields or started an erased execution.

    Each has a `name`, and if it is a timer, an `entity` and an `entity_id`.
    """
    c, meta = schedules.c, survey.subject.meta or {}
    ticks = {
        key.removeprefix("schedule:") for each in survey.members.values() if (key := each.tick_key)
    }
    if not (ticks or meta):
        return []
    is_marked = survey.subject.has_its_meta(c.meta)
    query = sa.select(c.name, c.entity, c.entity_id, c.payload, is_marked.label("is_marked"))
    query = query.where(~c.declared, c.payload.is_not(None) | is_marked)

    def has_the_fields(payload: Any) -> bool:
        return isinstance(payload, dict) and all(
            key in payload and (payload[key] in values or str(payload[key]) in values)
            for key, values in meta.items()
        )

    return [
        row
        for row in scan(begin, schedules, query)
        if row.is_marked or row.name in ticks or (meta and has_the_fields(row.payload))
        if (row.entity, row.entity_id) != survey.subject.entity
    ]
