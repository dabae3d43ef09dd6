"""The pieces that every statement is built from: the clock, batches, lookups and row locks."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, Protocol, TypeVar
from uuid import UUID

import sqlalchemy as sa
from pydantic_core import to_json
from sqlalchemy.dialects.postgresql import ARRAY, Insert, array, insert
from sqlalchemy.sql.expression import Grouping, UnaryExpression
from sqlalchemy.sql.operators import custom_op
from sqlalchemy.sql.selectable import LateralFromClause

from durable.models.base import JsonText
from durable.models.base import Timestamp as Timestamp
from durable.sql.tables import receipts, settings

Column = sa.ColumnElement[Any]
if TYPE_CHECKING:  # SQLAlchemy 2.0 cannot evaluate these
    Query = sa.Select[*tuple[Any, ...]]
    Row = sa.Row[*tuple[Any, ...]]
else:
    Query, Row = sa.Select, sa.Row


class Result(Protocol):
    def all(self) -> Sequence[Any]: ...


class Executor(Protocol):
    """A Connection, or a pool that commits each statement by itself and gives plain tuples."""

    def execute(self, statement: Any, parameters: Mapping[str, Any], /) -> Result: ...


T = TypeVar("T")
Members = Sequence[Mapping[str, Any]]
Write = Callable[[Executor, Members], T]


class Sharing(Executor, Protocol):
    """It commits each statement by itself, and may add other callers' members to a batch."""

    def together(self, write: Write[T], members: Members) -> T: ...


def inline(constant: str | int) -> Column:
    """One of our own constants, written into the SQL so that a plan can use a partial index."""
    if isinstance(constant, int):
        return sa.literal_column(str(constant), sa.Integer)
    return sa.literal_column(f"'{constant}'", sa.Text)


ZERO, ONE = inline(0), inline(1)
ADDRESS: Column = sa.column("ctid")  # of a row's version, in a query that reads one table
FIRST_ID = UUID(int=0)
BEFORE_ANY_ID = sa.cast(inline(str(FIRST_ID)), sa.Uuid)


def at_the_cell(value: Column) -> Column:
    """A subquery of `settings`. Citus runs a SELECT that holds one on the cell's own server."""
    return sa.select(value).where(settings.c.id == ONE).correlate(None).scalar_subquery()


LEASE_NOW = sa.func.statement_timestamp(type_=Timestamp)
NOW: sa.ColumnElement[datetime] = at_the_cell(LEASE_NOW + settings.c.clock_offset)
"""The one clock: the database's, plus an offset that only tests set."""

# On Citus, a cell's server joins a transaction late, and is told when it really began.
BEGAN_SETTING = "durable.transaction_began"
_told = sa.func.nullif(sa.func.current_setting(inline(BEGAN_SETTING), sa.true()), inline(""))
_began = sa.func.least(sa.func.transaction_timestamp(), sa.cast(_told, Timestamp), type_=Timestamp)
TRANSACTION_START = at_the_cell(_began + settings.c.clock_offset)

_READ_CLOCK = sa.select(NOW)
_VOLATILE = sa.func.clock_timestamp().is_not(None)


def now(conn: sa.Connection) -> datetime:
    return conn.execute(_READ_CLOCK).scalar_one()


def interval(seconds: Column) -> Column:
    """Lengths travel as seconds, since an interval's days stretch with daylight saving."""
    return sa.func.make_interval(*[ZERO] * 6, seconds, type_=sa.Interval)


def subselect(value: Column) -> Column:
    """`(SELECT value)`. Elsewhere in an UPDATE, Citus lets no CASE or COALESCE hold the clock,
    and lets no column be added to it."""
    selected = UnaryExpression(value, operator=custom_op("SELECT "), type_=value.type)
    return Grouping(selected)


def from_now(seconds: Column) -> Column:
    return subselect(NOW + interval(seconds))


def seconds(length: timedelta | None) -> float | None:
    return None if length is None else length.total_seconds()


def parameter(name: str, kind: Any = sa.Text) -> sa.BindParameter[Any]:
    """The prefix keeps it apart from the columns of an updated table."""
    return sa.bindparam(f"p_{name}", type_=kind)


def as_text(value: Column) -> Column:
    return sa.cast(value, sa.Text)


def as_json(text: Column) -> Column:
    return sa.cast(text, JsonText)


def batch(name: str = "batch", /, **columns: Any) -> sa.FromClause:
    """Rows that arrive as one parameter, made by `packed`. A key left out is NULL."""
    rows = sa.func.json_to_recordset(as_json(parameter(name)))
    typed = [sa.column(column, kind) for column, kind in columns.items()]
    return rows.table_valued(*typed).render_derived(name, with_types=True)


def packed(rows: Sequence[Mapping[str, Any]], name: str = "batch") -> dict[str, Any]:
    return {f"p_{name}": to_json(rows).decode()}


def given_ids(name: str) -> Column:
    """The array that `packed_ids` gives, parsed once."""
    return sa.select(sa.cast(parameter(name), ARRAY(sa.Uuid))).scalar_subquery()


def among(column: Column, name: str = "ids") -> sa.ColumnElement[bool]:
    """`column` is one of the ids given by `packed_ids`."""
    return column == sa.any_(sa.cast(given_ids(name), ARRAY(sa.Uuid)))


def packed_ids(ids: Iterable[UUID], name: str = "ids") -> dict[str, Any]:
    return {f"p_{name}": "{" + ",".join([each.hex for each in ids]) + "}"}


def given_names(name: str) -> sa.FromClause:
    """A row for each text in a list, with the one column `name`."""
    return sa.func.unnest(parameter(name, ARRAY(sa.Text))).table_valued("name").render_derived()


def among_names(column: Column, name: str) -> sa.ColumnElement[bool]:
    return column == sa.any_(parameter(name, ARRAY(sa.Text)))


def skip_locked(query: Query) -> Query:
    """FOR NO KEY UPDATE SKIP LOCKED: take the rows that are free, and never wait."""
    return query.with_for_update(key_share=True, skip_locked=True)


def lateral(query: Query, name: str | None = None) -> LateralFromClause:
    """A lookup run once for each outer row. The OFFSET stops it being replanned as a join."""
    return query.offset(ZERO).lateral(name)


def first_of(*searches: Query) -> LateralFromClause:
    """For each outer row, the first row of the first of these searches that finds one."""
    return sa.union_all(*(each.limit(ONE) for each in searches)).limit(ONE).lateral()


def looked_up(column: Column, key: Column) -> sa.ColumnElement[bool]:
    """`lateral` for the table that a statement changes. Joined by `=`, one that was small when the
    plan was made would be read whole, and each of its rows compared with the whole batch."""
    return column == sa.any_(array([key]))


def found(query: Query) -> sa.ColumnElement[bool]:
    """EXISTS, as a lookup for each outer row."""
    return query.offset(ZERO).exists()


def count_of(query: Query, most: int | None = None) -> Query:
    """It stops counting at `most`."""
    return sa.select(sa.func.count()).select_from(query.limit(most and inline(most)).subquery())


def size_before(size: Column, *order: Column) -> Column:
    """The sum of `size` over the earlier rows, for cutting a batch off at a number of bytes.
    Every row is measured, so if that unpacks a value, use `first_that_fit`."""
    return (sa.func.sum(size).over(order_by=order or None, rows=(None, 0)) - size).label("before")


def first_that_fit(query: Query, value: str, most_bytes: int) -> sa.Subquery:
    """An ordered and limited query's rows, up to the one whose `value` reaches `most_bytes`.

    Measuring JSON unpacks it, and a filter on a running sum would go on to measure every row.
    A LIMIT stops at the first that is over. Select `value` as it is stored, and cast it outside.
    """
    measured = query.subquery()
    size = sa.func.octet_length(as_text(measured.c[value]))
    so_far = sa.select(
        sa.func.count().over(rows=(None, 0)).label("n"),
        sa.func.sum(size).over(rows=(None, 0)).label("size"),
    ).subquery()
    full = sa.select(so_far.c.n).where(so_far.c.size >= inline(most_bytes)).limit(ONE)
    return sa.select(query.subquery()).limit(full.scalar_subquery()).subquery()  # NULL is no limit


def materialized(query: Query, name: str) -> sa.CTE:
    """A CTE that runs exactly once, as one that limits or locks must."""
    return query.cte(name).prefix_with("MATERIALIZED")


def insert_from(table: sa.Table, columns: Iterable[Any], rows: Query) -> Insert:
    """INSERT ... SELECT. Citus garbles one that it sends on whole, which a volatile call stops."""
    return insert(table).from_select(list(columns), rows.where(_VOLATILE))


def cell_key(key: Column) -> Column:
    """An advisory lock's key, apart from other schemas'. On Citus the lock is taken on the cell's
    own server, whichever node the connection leads to."""
    table = sa.cast(sa.literal_column("tableoid"), sa.BigInteger)
    return key.bitwise_xor(at_the_cell(table))


def unindexed(condition: Column) -> sa.ColumnElement[bool]:
    """Hides a partial index's predicate. Stale statistics make such an index look empty, and
    the planner would then scan all of it rather than look a row up by its key."""
    return sa.cast(condition, sa.Integer) == ONE


def is_taken(execution_id: Column, event_id: Column) -> sa.ColumnElement[bool]:
    """A wait of that execution has already been given that event."""
    r = receipts.c
    taken = (r.execution_id == execution_id) & (r.event_id == event_id) & r.key.is_not(None)
    return found(sa.select(ONE).where(taken).correlate_except(receipts))


def outcome_of(execution: sa.FromClause) -> Column:
    """What a waiter is given: the result, or else the error, as a string or beside its cause."""
    e = execution.c
    both = sa.func.json_build_object(inline("error"), e.error, inline("cause"), e.permanent_error)
    return sa.func.coalesce(
        e.result, sa.case((e.permanent_error.is_(None), sa.func.to_json(e.error)), else_=both)
    )
