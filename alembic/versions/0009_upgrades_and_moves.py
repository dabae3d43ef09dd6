"""Stop the last release's workers and not its callers. Let the SQL functions outlast a rename of
their schema, and a restore that loses their grants."""

from pathlib import Path
from types import ModuleType

import sqlalchemy as sa
from alembic.operations import Operations
from alembic.util import load_python_file

revision = "0009"
down_revision = "0008"
locks = ("workers", "leases", "durable_version")

IS_A_WORKERS = "starts_with(name, 'durable:worker:')"
CONSTRAINT = "workers_need_a_newer_release_of_durable"  # all that an old worker's log will say

# PostgreSQL keeps a body that is not in quotes by the ids of what it names, so it follows a rename.
ENTRY = """
    CREATE OR REPLACE FUNCTION {schema}.{function}(
        {first} text, payload text DEFAULT NULL, {options}
    ) RETURNS uuid LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
    BEGIN ATOMIC
        SELECT {schema}.enter(CAST('{schema}' AS regnamespace), '{function}(text, text, {kinds})');
        SELECT {schema}.{inner}({first}, payload, {passed});
    END
"""
OVERLOAD = """
    CREATE OR REPLACE FUNCTION {schema}.{function}({first} text, payload {payload}, {options})
    RETURNS uuid LANGUAGE sql RETURN {schema}.{function}({first}, CAST(payload AS text), {passed})
"""
# The search_path that it sets lasts until the entry returns. A restore without privileges lets
# PUBLIC execute every function, so being able to call the entry does not prove a grant.
ENTER = """
    CREATE FUNCTION {schema}.enter(home regnamespace, signature text) RETURNS void
    LANGUAGE plpgsql AS $$
    DECLARE
        entry oid := CAST(format('%s.%s', home, signature) AS regprocedure);
        caller name := coalesce(nullif(current_setting('role'), 'none'), session_user);
    BEGIN
        IF has_function_privilege('public', entry, 'EXECUTE') THEN
            IF NOT has_table_privilege(caller, format('%s.executions', home), 'INSERT')
                AND NOT EXISTS (
                    SELECT FROM pg_proc p, aclexplode(p.proacl) a WHERE p.oid = entry
                        AND a.grantee <> 0 AND pg_has_role(caller, a.grantee, 'USAGE'))
            THEN
                RAISE insufficient_privilege USING MESSAGE = format(
                    'role %1$I may not call durable''s functions, for which a grant to PUBLIC is '
                    'not enough: GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA %2$s TO %1$I',
                    caller, home);
            END IF;
        END IF;
        PERFORM set_config('search_path', format('pg_catalog, %s, pg_temp', home), true);
    END $$
"""
CHECK_MESSAGE = """
    CREATE OR REPLACE FUNCTION {schema}.check_message(payload text, dedupe_key text, meta jsonb)
    RETURNS void LANGUAGE plpgsql AS $$
    DECLARE
        problem text := CASE
            WHEN octet_length(payload) > 16777216 THEN
                'the payload is over the limit of 16 MiB: keep it elsewhere and pass a reference'
            WHEN length(dedupe_key) NOT BETWEEN 1 AND 255 THEN
                'dedupe_key must have 1 to 255 characters'
            WHEN jsonb_typeof(meta) <> 'object' OR octet_length(CAST(meta AS text)) > 65536
                OR meta @? 'strict $.**{{100}}' THEN
                'meta must be a JSON object of up to 64 KiB, and under 100 levels deep'
        END;
    BEGIN
        IF problem IS NOT NULL THEN
            RAISE invalid_parameter_value USING MESSAGE = problem;
        END IF;
    END $$
"""
# These take over the bodies of revision 0005, and have only their caller's rights.
INNER = {"invoke": "insert_execution", "emit": "insert_event"}


def upgrade(op: Operations, schema: str) -> None:
    # Not in `settings`: every statement reads that, so a busy database never lets it be altered.
    oldest = sa.Column("oldest_caller", sa.Text, nullable=False, server_default="0007")
    op.add_column("durable_version", oldest, schema=schema)
    # How far the fills of the revision in `version_num` have come, until they are done.
    op.add_column("durable_version", sa.Column("filling", sa.Text), schema=schema)
    _stop_older_workers(op, schema)
    earlier = _revision_0005()
    with earlier._within_what_citus_can_copy(op, schema):
        for helper in (ENTER, CHECK_MESSAGE):
            op.execute(helper.format(schema=f'"{schema}"'))
        op.execute(f'ALTER FUNCTION "{schema}".new_id SET search_path = pg_catalog, pg_temp')
        for function, (body, *_) in earlier.FUNCTIONS.items():
            parts = _parts(earlier, function, schema)
            inner = body.replace("{schema}.", "").replace(function + "(", "{schema}.{inner}(", 1)
            op.execute(inner.format(payload="text", owned="LANGUAGE plpgsql", **parts))
            op.execute(ENTRY.format(**parts))
            for payload in ("json", "jsonb"):
                op.execute(OVERLOAD.format(payload=payload, **parts))


def _stop_older_workers(op: Operations, schema: str) -> None:
    """They never look at `oldest_supported` again once they run, and raising it would refuse the
    callers of their release too. So they lose their leases, and can take no other."""
    # By a default, which also reaches the stale copies of rows that Citus's coordinator checks.
    op.add_column("leases", sa.Column("revision", sa.Text, server_default="0007"), schema=schema)
    op.alter_column("leases", "revision", server_default=None, schema=schema)
    op.add_column("leases", sa.Column("honoured_until", sa.DateTime(timezone=True)), schema=schema)
    # An expired lease claims nothing, even in a statement that began before this one. Its `ttl`
    # keeps older workers from taking over each other's steps, which are still under way: they
    # give a peer that long from the server's start. Newer ones go by `honoured_until`.
    op.execute(f"""
        UPDATE "{schema}".leases SET honoured_until = expires_at,
            expires_at = '2000-01-01', ttl = '36500 days'
        WHERE {IS_A_WORKERS}
    """)
    op.execute(f'DELETE FROM "{schema}".workers')  # or they would be reported as lost
    op.create_check_constraint(
        CONSTRAINT, "leases", f"revision IS NOT NULL OR NOT {IS_A_WORKERS}", schema=schema
    )


def downgrade(op: Operations, schema: str) -> None:
    earlier = _revision_0005()

    def restore(template: str, **parts: str) -> None:
        op.execute(template.replace("CREATE", "CREATE OR REPLACE", 1).format(**parts))

    with earlier._within_what_citus_can_copy(op, schema):
        for helper in (earlier.NEW_ID, earlier.CHECK_MESSAGE):
            restore(helper, schema=f'"{schema}"')
        for function, (body, *_) in earlier.FUNCTIONS.items():
            parts = _parts(earlier, function, schema)
            restore(body, payload="text DEFAULT NULL", owned=earlier.OWNED, **parts)
            for payload in ("json", "jsonb"):
                restore(earlier.OVERLOAD, payload=payload, **parts)
        for function in (*INNER.values(), "enter"):
            op.execute(f'DROP FUNCTION "{schema}".{function}')
    op.execute(f'DELETE FROM "{schema}".leases WHERE honoured_until IS NOT NULL')
    op.drop_constraint(CONSTRAINT, "leases", schema=schema)
    for column in ("honoured_until", "revision"):
        op.drop_column("leases", column, schema=schema)
    for column in ("filling", "oldest_caller"):
        op.drop_column("durable_version", column, schema=schema)


def _revision_0005() -> ModuleType:
    return load_python_file(Path(__file__).parent, "0005_sql_functions.py")


def _parts(earlier: ModuleType, function: str, schema: str) -> dict[str, str]:
    _, first, parameters = earlier.FUNCTIONS[function]
    return {
        "schema": f'"{schema}"',
        "function": function,
        "inner": INNER[function],
        "first": first,
        "options": ", ".join(f"{name} {kind} DEFAULT NULL" for name, kind in parameters.items()),
        "passed": ", ".join(parameters),
        "kinds": ", ".join(parameters.values()),
    }
