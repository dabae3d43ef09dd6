"""Row-level security, and the ways in which a host tells PostgreSQL who its tenant is."""

ENTRANCES = [
    "SET app.tenant = 'acme'",
    """/* traced */ set session "app"."tenant" to 'acme'""",
    "SELECT pg_catalog.set_config('app.tenant', 'acme', false)",
    "DO $$ BEGIN SET app.tenant = 'acme'; END $$",
    "SELECT enter_tenant('acme')",
    """CALL "logIn"('acme')""",
]
COMPUTED = [
    "SELECT set_config('app.' || 'tenant', 'acme', false)",
    "SELECT set_any('tenant', 'acme')",
]
SESSION = """
    SELECT concat_ws(';', current_user, coalesce(current_setting('app.tenant', true), ''),
        current_setting('search_path'), count(to_regclass('cart')))
"""


def row_security(table, column, schema):
    """Statements that make it and undo it. The role pg_monitor may use durable's `schema`."""
    create = f"""
        GRANT SELECT ON {table} TO pg_monitor;
        GRANT USAGE ON SCHEMA {schema} TO pg_monitor;
        GRANT ALL ON ALL TABLES IN SCHEMA {schema} TO pg_monitor;
        ALTER TABLE {table} ENABLE ROW LEVEL SECURITY;
        CREATE POLICY own ON {table} USING ({column} = current_setting('app.tenant', true));
        CREATE FUNCTION enter_tenant(who text) RETURNS text
            RETURN set_config('app.tenant', who, false);
        CREATE PROCEDURE "logIn"(who text) LANGUAGE plpgsql
            AS $$ BEGIN PERFORM enter_tenant(who); END $$;
        CREATE FUNCTION set_any(name text, value text) RETURNS int LANGUAGE plpgsql
            AS $$ BEGIN EXECUTE 'SET app.' || name || ' = ' || value; RETURN 1; END $$
    """
    drop = f'DROP POLICY own ON {table}; DROP ROUTINE enter_tenant, "logIn", set_any'
    return create, drop
