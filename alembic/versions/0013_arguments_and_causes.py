"""Let SQL give a task arguments by name, and keep the error that an execution failed with for its
waiters. The new column is empty, so no row is read or written."""

from pathlib import Path
from types import ModuleType

import sqlalchemy as sa
from alembic.operations import Operations
from alembic.util import CommandError, load_python_file

revision = "0013"
down_revision = "0012"
locks = ("executions",)

KINDS = ("text", "json", "jsonb")
# It edits the text, so that the keys keep their order, and the numbers their digits.
MARK = r"""
    CREATE FUNCTION {schema}.mark_arguments(arguments text) RETURNS text
    LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
    DECLARE
        fields text := btrim(arguments, E' \t\r\n');
    BEGIN
        IF json_typeof(CAST(arguments AS json)) <> 'object' THEN
            RAISE invalid_parameter_value USING MESSAGE =
                'arguments must be a JSON object that has each value under its name';
        END IF;
        IF strpos(fields, '"$durable"') > 0 AND CAST(fields AS json) -> '$durable' IS NOT NULL THEN
            RAISE invalid_parameter_value USING MESSAGE =
                'no argument is named $durable: to repeat a stored call, give it as the payload';
        END IF;
        fields := rtrim(left(fields, -1), E' \t\r\n');
        RETURN fields || CASE WHEN fields = '{{' THEN '' ELSE ',' END
            || '"$durable"\:{{"stored_as"\:null,"arguments"\:true}}}}';
    END $$
"""
# These stand beside the functions that take a payload, which keep their grants and dependents.
# PostgreSQL tells overloads apart by their types alone, and prefers text to a domain over it. So
# a call comes here only if it names `arguments`.
INVOKE = """
    CREATE FUNCTION {schema}.invoke(task {schema}.task_name, arguments {kind}, {options})
    RETURNS uuid LANGUAGE sql RETURN {schema}.invoke(
        CAST(task AS text), {schema}.mark_arguments(CAST(arguments AS text)), {passed})
"""
# In a map's item, the payload is a string within the JSON.
STILL_NEEDED = r"""
    SELECT count(*) FROM (
        SELECT CAST(payload AS text) AS stored FROM {schema}.executions WHERE ended_at IS NULL
        UNION ALL SELECT CAST(payload AS text) FROM {schema}.schedules
        UNION ALL SELECT CAST(invocation AS text) FROM {schema}.map_items
            JOIN {schema}.executions e ON e.id = execution_id AND e.ended_at IS NULL
    ) AS given WHERE stored ~ 'stored_as.*"arguments\\?"\:true[}}][}}]'
"""


def upgrade(op: Operations, schema: str) -> None:
    op.add_column("executions", sa.Column("permanent_error", sa.JSON), schema=schema)
    first = _revision_0005()
    parameters = first.FUNCTIONS["invoke"][2]
    parts = {
        "schema": f'"{schema}"',
        "options": ", ".join(f"{name} {kind} DEFAULT NULL" for name, kind in parameters.items()),
        "passed": ", ".join(parameters),
    }
    with first._within_what_citus_can_copy(op, schema):
        op.execute(f'CREATE DOMAIN "{schema}".task_name AS text')
        op.execute(MARK.format(**parts))
        for kind in KINDS:
            op.execute(INVOKE.format(kind=kind, **parts))


def downgrade(op: Operations, schema: str) -> None:
    if count := op.get_bind().scalar(sa.text(STILL_NEEDED.format(schema=f'"{schema}"'))):
        raise CommandError(
            f"{count} open executions or schedules have arguments, which an older release would "
            "take for a payload. Let them end, or cancel and unschedule them."
        )
    first = _revision_0005()
    others = ", ".join(first.FUNCTIONS["invoke"][2].values())
    with first._within_what_citus_can_copy(op, schema):
        for kind in KINDS:
            op.execute(f'DROP FUNCTION "{schema}".invoke("{schema}".task_name, {kind}, {others})')
        op.execute(f'DROP FUNCTION "{schema}".mark_arguments')
        op.execute(f'DROP DOMAIN "{schema}".task_name')
    op.drop_column("executions", "permanent_error", schema=schema)


def _revision_0005() -> ModuleType:
    return load_python_file(Path(__file__).parent, "0005_sql_functions.py")
