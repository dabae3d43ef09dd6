"""Lets Alembic's own commands work in a clone. `durable migrate` does not come through here."""

import sqlalchemy as sa
from alembic import context
from alembic.operations import Operations
from alembic.runtime.migration import MigrationInfo
from alembic.util import CommandError

from durable.db.database import Database
from durable.db.migrations import LOCK_TIMEOUT, complete, prepare
from durable.db.pool import Timeouts
from durable.errors import DurableError
from durable.models import SCHEMA, Base
from durable.models.settings import VERSION_TABLE
from durable.sql.contention import apply_settings
from durable.sql.fitness import require_utf8

schema = context.get_x_argument(as_dictionary=True).get("schema", SCHEMA)


def run(conn: sa.Connection) -> None:
    def fill_and_index(step: MigrationInfo, **_: object) -> None:
        if step.is_upgrade and step.is_migration:
            complete(conn, schema, is_just_applied=True)

    context.configure(
        connection=conn,
        target_metadata=Base.metadata,
        version_table=VERSION_TABLE,
        version_table_schema=schema,
        include_schemas=True,
        include_name=lambda name, kind, _: kind != "schema" or name == schema,
        on_version_apply=fill_and_index,
    )
    if "destination_rev" in context.get_context().opts:  # not a command that only looks
        complete(conn, schema, is_just_applied=False)  # `durable migrate` may have been interrupted
    context.run_migrations(op=Operations(context.get_context()), schema=schema)


if context.is_offline_mode():
    raise CommandError("the revisions look at stored rows, so --sql cannot run them: leave it out")
try:
    pool = Database(schema=schema).new_pool(size=1, timeouts=Timeouts.for_migrations())
    with pool.transaction() as conn:
        require_utf8(conn)
        prepare(conn, schema)
        apply_settings(conn, {"lock_timeout": LOCK_TIMEOUT})
        run(conn)
    pool.close()
except DurableError as error:
    raise CommandError(str(error)) from None
