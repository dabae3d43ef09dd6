"""Storing what a run shows as it goes: stream items and progress. Sending twice does no harm."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY

from durable.services.executions.fence import Fence, Verdict
from durable.services.steps.save import LockClaim, save_steps
from durable.sql.expressions import (
    Executor,
    as_json,
    as_text,
    batch,
    insert_from,
    looked_up,
    materialized,
    packed,
    parameter,
)
from durable.sql.tables import executions, step_progress, stream_items
from durable.values.encoding.secrets import without_secrets

_e, _i, _p = executions.c, stream_items.c, step_progress.c


class Entry(NamedTuple):
    number: int
    step_key: str | None
    value: str | None  # None begins a new try of the step, which removes the earlier ones


class Progress(NamedTuple):
    value: str
    step_key: str | None
    mark: list[int] | None = None
    published: int | None = None  # by its step's try so far

    def row(self, execution_id: UUID) -> dict[str, Any]:
        return {"id": execution_id, **self._asdict()}


class Output(NamedTuple):
    fence: Fence
    generation: int
    entries: Sequence[Entry]
    stream_mark: list[int] | None
    progress: Sequence[Progress]


def _store_entries() -> sa.Update:
    columns = {"id": sa.Uuid, "number": sa.BigInteger, "generation": sa.Integer}
    new = batch(**columns, step_key=sa.Text, value=sa.Text).c
    values = sa.select(new.id, new.number, new.generation, new.step_key, as_json(new.value))
    added = insert_from(
        stream_items,
        ["execution_id", "number", "generation", "step_key", "value"],
        values.where(new.value.is_not(None)),
    )
    ends = batch("ends", id=sa.Uuid, length=sa.BigInteger, mark=ARRAY(sa.Integer)).c
    return (
        sa.update(executions)
        .where(looked_up(_e.id, ends.id))
        .values(stream_length=sa.func.greatest(_e.stream_length, ends.length))
        .values(stream_mark=sa.func.greatest(_e.stream_mark, ends.mark))
        .add_cte(added.on_conflict_do_nothing().cte("added"))
    )


def _restart() -> sa.Insert:
    tries = batch(id=sa.Uuid, number=sa.BigInteger, generation=sa.Integer, step_key=sa.Text)
    t = materialized(sa.select(tries), "tries").c
    r = (
        sa.delete(stream_items)
        .where(looked_up(_i.execution_id, t.id), looked_up(_i.generation, t.generation))
        .where(looked_up(_i.step_key, t.step_key), _i.value.is_not(None))
        .where(_i.number - t.number < sa.literal_column("0"))  # not by the index on numbers
        .returning(t.id, t.number, t.generation, t.step_key, _i.number.label("removed"))
        .cte("abandoned")
    ).c
    each_try = (r.id, r.number, r.generation, r.step_key)
    marks = sa.select(*each_try, sa.func.min(r.removed)).group_by(*each_try)
    names = ["execution_id", "number", "generation", "step_key", "replaces"]
    return insert_from(stream_items, names, marks).on_conflict_do_nothing()


def _store_progress() -> sa.Update:
    columns = batch(
        id=sa.Uuid,
        value=sa.Text,
        step_key=sa.Text,
        mark=ARRAY(sa.Integer),
        published=sa.Integer,
        is_latest=sa.Boolean,
    )
    new = materialized(sa.select(columns), "new").c
    of_steps = insert_from(
        step_progress,
        ["execution_id", "step_key", "value", "published"],
        sa.select(new.id, new.step_key, as_json(new.value), new.published).where(
            new.step_key.is_not(None)
        ),
    )
    kept = of_steps.on_conflict_do_update(
        step_progress.primary_key,
        set_={name: of_steps.excluded[name] for name in ("value", "published")},
    )
    return (
        sa.update(executions)
        .where(looked_up(_e.id, new.id), new.is_latest)
        .values(
            progress=as_json(new.value), progress_mark=sa.func.greatest(_e.progress_mark, new.mark)
        )
        .add_cte(kept.cte("kept"))
    )


_STORE_ENTRIES, _RESTART, _STORE_PROGRESS = _store_entries(), _restart(), _store_progress()
_its_progress = (_p.execution_id == parameter("id", sa.Uuid)) & (_p.step_key == parameter("key"))
_PROGRESS_OF_STEP = sa.select(as_text(_p.value)).where(_its_progress)
_published = sa.select(_p.published).where(_its_progress).scalar_subquery()
_ITEMS_BEHIND_PROGRESS = (
    sa.select(as_text(_i.value))
    .where(_i.execution_id == parameter("id", sa.Uuid), _i.step_key == parameter("key"))
    .where(_i.generation == parameter("generation", sa.Integer), _i.value.is_not(None))
    .order_by(_i.number)
    .limit(sa.func.coalesce(_published, 0))
)
_HANDLERS_ITEMS = (
    sa.select(_i.number, _i.generation, as_text(_i.value))
    .where(_i.execution_id == parameter("id", sa.Uuid))
    .where(_i.step_key.is_(None) | (_i.generation != parameter("generation", sa.Integer)))
    .where(_i.number < parameter("before", sa.BigInteger))
    .order_by(_i.number.desc())
    .limit(200)
)


def store_output(conn: sa.Connection, outputs: Sequence[Output]) -> list[Verdict]:
    """One output for each execution. That of a run which is to stop is still stored."""
    verdicts = [saved.verdict for saved in save_steps(conn, [LockClaim(o.fence) for o in outputs])]
    held = [
        o for o, it in zip(outputs, verdicts, strict=True) if it in (Verdict.OK, Verdict.STOPPED)
    ]
    entries = [
        {"id": o.fence.id, "generation": o.generation, **entry._asdict()}
        for o in held
        for entry in o.entries
    ]
    if entries:
        ends = [
            {"id": o.fence.id, "length": o.entries[-1].number, "mark": o.stream_mark}
            for o in held
            if o.entries
        ]
        conn.execute(_STORE_ENTRIES, packed(entries) | packed(ends, "ends"))
    if tries := [entry for entry in entries if entry["value"] is None]:
        conn.execute(_RESTART, packed(tries))
    store_progress(conn, [each.row(o.fence.id) for o in held for each in o.progress])
    return verdicts


def store_progress(conn: Executor, rows: Sequence[Mapping[str, Any]]) -> None:
    """The caller holds the executions' locks. Each step has one row at most, oldest first."""
    if rows:
        latest = {row["id"]: row for row in rows}
        conn.execute(
            _STORE_PROGRESS,
            packed([{**row, "is_latest": latest[row["id"]] is row} for row in rows]),
        )


def progress_of_step(conn: sa.Connection, execution_id: UUID, key: str) -> str | None:
    return conn.execute(_PROGRESS_OF_STEP, {"p_id": execution_id, "p_key": key}).scalar()


def items_behind_progress(
    conn: sa.Connection, execution_id: UUID, generation: int, key: str
) -> Sequence[str]:
    """What a step had published when it last stored its progress."""
    asked = {"p_id": execution_id, "p_generation": generation, "p_key": key}
    return conn.scalars(_ITEMS_BEHIND_PROGRESS, asked).all()


class ShownItems:
    """Keeps their hashes, as a stream may be too large to hold."""

    def __init__(self) -> None:
        self._hashes: set[int] = set()

    def add(self, text: str) -> None:
        self._hashes.add(hash(without_secrets(text)))

    def has(self, text: str) -> bool:
        return hash(without_secrets(text)) in self._hashes


def handlers_items(conn: sa.Connection, execution_id: UUID, generation: int) -> ShownItems:
    """What it has published outside its steps. Backwards, so as to stop at earlier generations."""
    asked, shown = {"p_id": execution_id, "p_generation": generation}, ShownItems()
    before = 2**63 - 1
    while page := conn.execute(_HANDLERS_ITEMS, asked | {"p_before": before}).all():
        for _, its_generation, text in page:
            if its_generation != generation:
                return shown
            shown.add(text)
        before = page[-1].number
    return shown
