"""What differs on Citus, where a cell's tables may be on another server.

Citus moves a cell once its writers have finished. It does not wait for a transaction that has only
locked rows so far, which would go on at the new server without its locks. So ours say at once that
they may write. Nor does it pass settings on, so they are set again where the tables are.
"""

import re
from collections.abc import Mapping

import psycopg
import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import array

from durable.sql.contention import apply_table_settings
from durable.sql.expressions import BEGAN_SETTING, ONE, Query, as_text, inline, parameter

IS_INSTALLED = sa.func.to_regclass(inline("pg_catalog.pg_dist_schema")).is_not(None)
# Citus writes our values into the SQL that it sends on, and garbles them under other settings.
LITERALS = {
    "DateStyle": "ISO",
    "IntervalStyle": "postgres",
    "extra_float_digits": "1",
    "standard_conforming_strings": "on",
}
_SHARE_LOCK = inline(5)
# Where Citus reports on another node, and how that reads when the node is gone. Some of these
# reports have no SQLSTATE of their own.
_RELAYS = re.compile(
    r"(remote_commands|remote_transaction|placement_connection|connection_management"
    r"|adaptive_executor|multi_copy|worker_log_messages)\.c"
)
_LOST_STATES = ("08", "57P", "25P03", "58030")
_LOST_MESSAGE = re.compile(
    r"terminating connection|closed the connection|connection has been closed|SSL SYSCALL"
    r"|could not (receive|send) data|could not commit transaction|failed to prepare transaction"
    r"|failure on connection|multiple connection failures|postmaster was shut down"
)


def _catalogue(name: str, *columns: str) -> sa.TableClause:
    return sa.table(name, *map(sa.column, columns), schema="pg_catalog")


def _is_set(name: str, value: str) -> sa.ColumnElement[bool]:
    first_word = sa.func.split_part(sa.func.current_setting(inline(name)), inline(","), ONE)
    return first_word == inline(value)


def _hold() -> Query:
    schemas = _catalogue("pg_dist_schema", "schemaid", "colocationid")
    tables = _catalogue("pg_dist_partition", "logicalrelid", "colocationid")
    shards = _catalogue("pg_dist_shard", "logicalrelid", "shardid")
    classes = _catalogue("pg_class", "oid", "relname", "relowner")
    schema = sa.func.quote_ident(parameter("schema"), type_=sa.Text)
    is_owner = sa.func.pg_has_role(classes.c.relowner, inline("USAGE"), type_=sa.Boolean)
    may_delete = sa.func.has_table_privilege(classes.c.oid, inline("DELETE"), type_=sa.Boolean)
    # A move locks the shards in order, so holding the first cannot deadlock with it.
    first = (
        sa.select(shards.c.shardid, classes.c.relname)
        .add_columns(is_owner.label("is_owner"), may_delete.label("may_delete"))
        .join_from(schemas, tables, tables.c.colocationid == schemas.c.colocationid)
        .join(shards, shards.c.logicalrelid == tables.c.logicalrelid)
        .join(classes, classes.c.oid == tables.c.logicalrelid)
        .where(schemas.c.schemaid == sa.func.to_regnamespace(schema))
        .where(sa.func.to_regclass(schema + inline(".settings")).is_not(None))
        .order_by(may_delete.desc(), shards.c.shardid)
        .limit(ONE)
        .subquery("first")
    ).c
    held = sa.func.lock_shard_metadata(_SHARE_LOCK, array([first.shardid]))
    may_write = first.may_delete & _is_set("transaction_read_only", "off")
    return sa.select(
        sa.func.transaction_timestamp(type_=sa.DateTime(timezone=True)),
        sa.case((~first.is_owner & may_write, as_text(first.relname))),
        sa.and_(*(_is_set(name, value) for name, value in LITERALS.items())),
        sa.case((first.is_owner, as_text(held))),
    )


_HOLD = _hold()


def enter_cell(conn: sa.Connection, schema: str, settings: Mapping[str, str]) -> bool:
    """Keep a distributed schema on its server until the transaction ends, with these settings.

    Returns False if the connection has yet to be given `LITERALS`.
    """
    if not (distributed := conn.execute(_HOLD, {"p_schema": schema}).first()):
        return True
    began, still_to_hold, has_literals, _ = distributed
    if still_to_hold:  # only an owner may ask for the lock, but any write takes it
        never = sa.select(sa.false()).scalar_subquery()
        conn.execute(sa.delete(sa.table(still_to_hold, schema=schema)).where(never))
    apply_table_settings(conn, {**settings, BEGAN_SETTING: began.isoformat()})
    return bool(has_literals)


def has_lost_a_node(error: BaseException | None) -> bool:
    """Our own connection is sound, but the one that Citus had to another node is not."""
    if not isinstance(error, psycopg.Error) or not _RELAYS.fullmatch(error.diag.source_file or ""):
        return False
    if isinstance(error, psycopg.errors.InternalError_):
        return bool(_LOST_MESSAGE.search(error.diag.message_primary or ""))
    return (error.sqlstate or "").startswith(_LOST_STATES)
