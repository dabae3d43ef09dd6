"""Add `invoke` and `emit` for triggers and for other languages."""

from collections.abc import Iterator
from contextlib import contextmanager

import sqlalchemy as sa
from alembic.operations import Operations
from alembic.util import CommandError

revision = "0005"
down_revision = "0004"

OWNED = "LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp"

# A UUIDv7 with microseconds, so that the calls of one statement keep their order.
NEW_ID = """
    CREATE FUNCTION {schema}.new_id() RETURNS uuid LANGUAGE sql VOLATILE AS $$
        SELECT CAST(
            lpad(to_hex(micros / 1000), 12, '0') || '7'
            || lpad(to_hex(mod(micros, 1000) * 4), 3, '0')
            || right(replace(CAST(gen_random_uuid() AS text), '-', ''), 16) AS uuid)
        FROM CAST(extract(epoch FROM clock_timestamp()) * 1000000 AS bigint) AS micros
    $$
"""
REQUIRE = """
    CREATE FUNCTION {schema}.require(holds boolean, problem text) RETURNS void
    LANGUAGE plpgsql AS $$
    BEGIN
        IF holds IS NOT TRUE THEN
            RAISE invalid_parameter_value USING MESSAGE = problem;
        END IF;
    END $$
"""
CHECK_MESSAGE = """
    CREATE FUNCTION {schema}.check_message(payload text, dedupe_key text, meta jsonb) RETURNS void
    LANGUAGE plpgsql AS $$
    BEGIN
        PERFORM {schema}.require(coalesce(octet_length(payload), 0) <= 16777216,
            'the payload is over the limit of 16 MiB: keep it elsewhere and pass a reference');
        PERFORM {schema}.require(coalesce(length(dedupe_key), 1) BETWEEN 1 AND 255,
            'dedupe_key must have 1 to 255 characters');
        PERFORM {schema}.require(meta IS NULL OR jsonb_typeof(meta) = 'object'
            AND octet_length(CAST(meta AS text)) <= 65536 AND NOT meta @? 'strict $.**{{100}}',
            'meta must be a JSON object of up to 64 KiB, and under 100 levels deep');
    END $$
"""
INVOKE = """
    CREATE FUNCTION {schema}.invoke(task text, payload {payload}, {options}) RETURNS uuid
    {owned} AS $$
    #variable_conflict use_variable
    DECLARE
        now timestamptz := statement_timestamp() + (SELECT clock_offset FROM {schema}.settings);
        found_id uuid;
    BEGIN
        task := btrim(task);
        queue := btrim(queue);
        PERFORM {schema}.require(length(task) BETWEEN 1 AND 255,
            'task must have 1 to 255 characters');
        PERFORM {schema}.require(coalesce(length(queue), 1) BETWEEN 1 AND 255,
            'queue must have 1 to 255 characters');
        PERFORM {schema}.require(coalesce(run_at, now) BETWEEN '0002-01-01' AND '9998-01-01',
            'run_at must be a real time');
        PERFORM {schema}.require(entity_id IS NULL OR btrim(entity_id) <> ''
            AND octet_length(entity_id) <= 255, 'entity_id must have 1 to 255 bytes');
        PERFORM {schema}.require(entity_id IS NULL OR strpos(task, '.') > 1,
            'entity_id is only for the tasks of an entity, which are named <entity>.<task>');
        PERFORM {schema}.check_message(payload, dedupe_key, meta);
        LOOP
            -- Read first: ON CONFLICT would wait for whoever has updated the holder.
            SELECT e.id INTO found_id FROM {schema}.executions e
            WHERE e.dedupe_key = dedupe_key AND e.task = task AND e.holds_key
                AND coalesce(e.entity_id, '') = coalesce(entity_id, '');
            EXIT WHEN FOUND;
            IF queue IS NULL THEN
                SELECT t.queue INTO queue FROM {schema}.tasks t WHERE t.name = task;
            END IF;
            -- As a timer, which a worker makes ready or puts in its entity's line.
            INSERT INTO {schema}.executions AS e (
                id, task, queue, payload, meta, dedupe_key, holds_key, entity, entity_id, line_at,
                run_at, created_at, events_since)
            VALUES (
                {schema}.new_id(), task, queue,
                CAST(payload AS json), meta, dedupe_key, nullif(dedupe_key IS NOT NULL, false),
                CASE WHEN entity_id IS NOT NULL THEN split_part(task, '.', 1) END, entity_id,
                CASE WHEN entity_id IS NOT NULL THEN greatest(run_at, now) END,
                coalesce(run_at, now), now,
                now - (statement_timestamp() - transaction_timestamp()))
            ON CONFLICT DO NOTHING RETURNING e.id INTO found_id;
            EXIT WHEN FOUND;
        END LOOP;
        RETURN found_id;
    END $$
"""
EMIT = """
    CREATE FUNCTION {schema}.emit(name text, payload {payload}, {options}) RETURNS uuid
    {owned} AS $$
    #variable_conflict use_variable
    DECLARE
        now timestamptz := statement_timestamp() + (SELECT clock_offset FROM {schema}.settings);
        found_id uuid;
        may_read boolean;
    BEGIN
        PERFORM {schema}.require(length(name) BETWEEN 1 AND 255,
            'name must have 1 to 255 characters');
        PERFORM {schema}.check_message(payload, dedupe_key, meta);
        LOOP
            SELECT v.id INTO found_id FROM {schema}.events v
            WHERE v.name = name AND v.dedupe_key = dedupe_key
                AND (v.recipient_id = recipient OR v.recipient_id IS NULL AND recipient IS NULL);
            EXIT WHEN FOUND;
            SELECT e.status <> 'completed' INTO may_read FROM {schema}.executions e
            WHERE e.id = recipient;
            PERFORM {schema}.require(recipient IS NULL OR may_read,
                'the recipient is no execution, or has completed, and would never read it');
            -- With no tags, and out of delivery's sight, until a worker has indexed it.
            INSERT INTO {schema}.events AS v (
                id, name, payload, size, recipient_id, dedupe_key, meta, delivered, emitted_at)
            VALUES (
                {schema}.new_id(), name, CAST(coalesce(payload, 'null') AS json),
                coalesce(length(payload), 4), recipient, dedupe_key, meta, true, now)
            ON CONFLICT DO NOTHING RETURNING v.id INTO found_id;
            EXIT WHEN FOUND;
        END LOOP;
        RETURN found_id;
    END $$
"""
# A literal is taken as text, and `to_jsonb(NEW)` or `json_build_object()` finds one of these.
OVERLOAD = """
    CREATE FUNCTION {schema}.{function}({first} text, payload {payload}, {options}) RETURNS uuid
    LANGUAGE sql AS $$ SELECT {schema}.{function}({first}, CAST(payload AS text), {passed}) $$
"""
# Each function with its body, its first parameter, and those after the payload.
FUNCTIONS = {
    "invoke": (
        INVOKE,
        "task",
        {
            "queue": "text",
            "run_at": "timestamptz",
            "dedupe_key": "text",
            "entity_id": "text",
            "meta": "jsonb",
        },
    ),
    "emit": (EMIT, "name", {"recipient": "uuid", "dedupe_key": "text", "meta": "jsonb"}),
}


def upgrade(op: Operations, schema: str) -> None:
    op.alter_column("events", "tags", nullable=True, schema=schema)
    op.create_index(
        "events_unindexed",
        "events",
        ["name", "emitted_at"],
        schema=schema,
        postgresql_where=sa.text("tags IS NULL"),
    )

    def create(template: str, **parts: str) -> None:
        op.execute(template.format(schema=f'"{schema}"', owned=OWNED, **parts))

    with _within_what_citus_can_copy(op, schema):
        for helper in (NEW_ID, REQUIRE, CHECK_MESSAGE):
            create(helper)
        for function, (body, first, parameters) in FUNCTIONS.items():
            options = ", ".join(f"{name} {kind} DEFAULT NULL" for name, kind in parameters.items())
            create(body, payload="text DEFAULT NULL", options=options)
            op.execute(f'REVOKE ALL ON FUNCTION "{schema}".{function} FROM PUBLIC')
            for payload in ("json", "jsonb"):
                names = {"function": function, "first": first, "passed": ", ".join(parameters)}
                create(OVERLOAD, payload=payload, options=options, **names)
    _support_from(op, schema, revision)


@contextmanager
def _within_what_citus_can_copy(op: Operations, schema: str) -> Iterator[None]:
    """Citus leaves the quotes off a function's schema when it sends a grant to the other nodes.
    So if the name needs them, the functions stay on the coordinator."""
    copies = sa.func.current_setting("citus.enable_ddl_propagation", True) == "on"
    would_fail = op.get_bind().scalar(sa.select(copies & (sa.func.quote_ident(schema) != schema)))
    if would_fail:
        op.execute("SET LOCAL citus.enable_ddl_propagation = off")
    yield
    if would_fail:
        op.execute("SET LOCAL citus.enable_ddl_propagation = on")


def downgrade(op: Operations, schema: str) -> None:
    for function, (_, _, parameters) in FUNCTIONS.items():
        for payload in ("json", "jsonb", "text"):
            kinds = ", ".join(parameters.values())
            op.execute(f'DROP FUNCTION "{schema}".{function}(text, {payload}, {kinds})')
    for helper in ("new_id", "require", "check_message"):
        op.execute(f'DROP FUNCTION "{schema}".{helper}')
    op.drop_index("events_unindexed", schema=schema)
    unindexed = sa.text(f'SELECT count(*) FROM "{schema}".events WHERE tags IS NULL')
    if count := op.get_bind().scalar(unindexed):
        raise CommandError(
            f"{count} events from SQL have not been seen by a worker. Run one first."
        )
    op.alter_column("events", "tags", nullable=False, schema=schema)
    _support_from(op, schema, down_revision)


def _support_from(op: Operations, schema: str, oldest: str) -> None:
    settings = sa.table("settings", sa.column("oldest_supported"), schema=schema)
    op.execute(sa.update(settings).values(oldest_supported=oldest))
