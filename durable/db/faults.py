"""Telling the server's trouble from a function's own, in an error that the function let out."""

import re
import sys
import time
from collections.abc import Iterator
from enum import Enum, auto

import sqlalchemy as sa

from durable.errors import DatabaseUnavailable, PermanentError

# An error while connecting carries no SQLSTATE, only its message.
_NO_ROOM = re.compile(
    "too many clients already|remaining connection slots are reserved"
    "|too many connections for (role|database)|no more connections allowed"
)
_OUT_OF_SERVICE = ("53000", "53100", "53200", "57P01", "57P02", "57P03", "58030")


class ServerFault(Enum):
    NO_CONNECTION = auto()  # the server is full, which is hardly one function's doing
    OUT_OF_SERVICE = auto()  # a full disk or pool, or a lost server, which a function may cause


class Shortage:
    """Whether this process has lately been refused a connection, and so should keep none idle."""

    _LASTS = 120.0  # seconds, which is longer than any pause before a rerun
    _until = 0.0

    def note(self, error: BaseException) -> None:
        if server_fault(error) is ServerFault.NO_CONNECTION:
            self._until = time.monotonic() + self._LASTS

    def __bool__(self) -> bool:
        return time.monotonic() < self._until


SHORTAGE = Shortage()


def server_fault(error: BaseException) -> ServerFault | None:
    drivers = filter(None, map(sys.modules.get, ("psycopg", "psycopg2")))  # a host may use either
    operational = tuple(driver.OperationalError for driver in drivers)
    for cause in causes(error):
        if issubclass(type(cause), (*operational, DatabaseUnavailable)):
            state = getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None)
            if state is None and _NO_ROOM.search(str(cause)):
                return ServerFault.NO_CONNECTION
            if state is None or state in _OUT_OF_SERVICE:
                return ServerFault.OUT_OF_SERVICE
        elif issubclass(type(cause), sa.exc.TimeoutError):  # of an Engine's pool
            return ServerFault.OUT_OF_SERVICE
    return None


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """It, and what it wraps. A PermanentError is the function's own verdict, whatever caused it."""
    seen = set()
    while error is not None and id(error) not in seen and not isinstance(error, PermanentError):
        seen.add(id(error))
        yield error
        error = error.__cause__
