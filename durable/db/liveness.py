"""Noticing that a connection is dead, when nothing tells us."""

import os
import select
import socket
import time
from collections.abc import Generator
from contextlib import suppress
from typing import Any

import psycopg

Raw = psycopg.Connection[Any]

# Added only where the user's own settings are silent. A unix socket ignores them.
NETWORK_BOUNDS = {
    "connect_timeout": 5,
    "keepalives": 1,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 25_000,
}


def network_timeouts() -> dict[str, int]:
    """Those that the environment leaves open. libpq has a variable for only one of them."""
    given = {"connect_timeout"} if os.environ.get("PGCONNECT_TIMEOUT") else set()
    return {name: value for name, value in NETWORK_BOUNDS.items() if name not in given}


class NoReply(psycopg.OperationalError):
    """We hung up on a silent server."""


def is_readable(raw: Raw, timeout: float = 0) -> bool:
    """For an idle connection that is not listening, this means that the server has closed it."""
    poller = select.poll()
    poller.register(raw.fileno(), select.POLLIN)
    return bool(poller.poll(timeout * 1000))


def hang_up(raw: Raw) -> None:
    """Safe from any thread: whoever is using the connection finds it lost."""
    with suppress(OSError, psycopg.Error), socket.socket(fileno=os.dup(raw.fileno())) as twin:
        twin.shutdown(socket.SHUT_RDWR)


class ReplyTimeout:
    """Hangs up on a server that stays silent for longer than its own timeout allows.

    Keepalives cannot do this when a proxy on the way still acknowledges our packets.
    """

    def __init__(self, raw: Raw, seconds: float) -> None:
        self.seconds = seconds
        self._raw, self._wait = raw, raw.wait
        raw.wait = self  # type: ignore[assignment, method-assign]

    def __call__(self, exchange: Generator[Any, Any, Any], *args: Any, **kwargs: Any) -> Any:
        return self._wait(self._watched(exchange), *args, **kwargs)

    def _watched(self, exchange: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        # psycopg resumes the exchange several times a second, even when nothing has arrived.
        heard_at, hung_up = time.monotonic(), False
        try:
            wanted = next(exchange)
            while True:
                if ready := (yield wanted):
                    heard_at = time.monotonic()
                elif time.monotonic() - heard_at > self.seconds:
                    hang_up(self._raw)
                    hung_up = True
                wanted = exchange.send(ready)
        except StopIteration as done:
            return done.value
        except psycopg.OperationalError as error:
            if hung_up:
                raise NoReply(f"the server did not reply within {self.seconds:.3g} s") from error
            raise

    @staticmethod
    def set(raw: Raw, seconds: float) -> None:
        if isinstance(raw.wait, ReplyTimeout):
            raw.wait.seconds = seconds
        else:
            ReplyTimeout(raw, seconds)
