"""The declarative base, and the column types that the models share."""

from datetime import UTC, datetime
from enum import StrEnum
from typing import Any, ClassVar

import sqlalchemy as sa
from sqlalchemy.orm import DeclarativeBase
from sqlalchemy.types import TypeDecorator, UserDefinedType

from durable.values.encoding import tagged

SCHEMA = "durable"


class JsonText(UserDefinedType[str]):
    """A `json` column, read and written as text. `jsonb` would reorder keys and refuse NUL."""

    cache_ok = True

    def get_col_spec(self, **_: Any) -> str:
        return "JSON"


class Value(TypeDecorator[Any]):
    """A user's value. Read through the ORM it is decoded, though without its annotation."""

    impl = JsonText
    cache_ok = True

    def bind_expression(self, bindparam: sa.BindParameter[Any]) -> sa.ColumnElement[Any]:
        return sa.cast(sa.cast(bindparam, sa.Text), JsonText)

    def column_expression(self, column: sa.ColumnElement[Any]) -> sa.ColumnElement[Any]:
        return sa.type_coerce(sa.cast(column, sa.Text), self)

    def process_bind_param(self, value: Any, dialect: sa.Dialect) -> str | None:
        return None if value is None else tagged.dumps(value)

    def process_result_value(self, value: str | None, dialect: sa.Dialect) -> Any:
        try:
            return None if value is None else tagged.loads(value)
        except (ValueError, RecursionError):  # SQL can store JSON that Python cannot read
            return value


class TextEnum(TypeDecorator[Any]):
    """A text column that reads as a StrEnum, and lets a newer release's values through."""

    impl = sa.Text
    cache_ok = True

    def __init__(self, enum: type[StrEnum]) -> None:
        super().__init__()
        self.enum, self._members = enum, {member.value: member for member in enum}

    def process_bind_param(self, value: Any, dialect: sa.Dialect) -> str | None:
        return None if value is None else str(value)

    def process_result_value(self, value: Any, dialect: sa.Dialect) -> Any:
        return self._members.get(value, value)


class UtcDateTime(TypeDecorator[datetime]):
    """Read in UTC. Python compares two times in the same zone by their wall clocks."""

    impl = sa.DateTime(timezone=True)
    cache_ok = True

    def coerce_compared_value(self, op: Any, value: Any) -> Any:
        return self.impl_instance.coerce_compared_value(op, value)  # a timedelta is an interval

    def process_result_value(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and value.astimezone(UTC)


# Byte order: cheaper to compare than a locale's, and it cannot change under an index.
Name = sa.Text(collation="C")
Timestamp = UtcDateTime()


class Base(DeclarativeBase):
    metadata = sa.MetaData(schema=SCHEMA)
    type_annotation_map: ClassVar = {str: sa.Text, datetime: Timestamp}
