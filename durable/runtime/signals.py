"""SIGTERM and SIGINT, which may reach a step's subprocesses together with its worker."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from subprocess import CalledProcessError

_STOPS = (signal.SIGTERM, signal.SIGINT)
_KILLED = {status for number in _STOPS for status in (-number, 128 + number)}
_LAG = 0.5  # seconds by which the worker may hear of a signal later than a subprocess dies of it

_received: list[int] = []


@contextmanager
def stopping_on_signals(stop: Callable[[], object]) -> Iterator[list[int]]:
    """The first signal calls `stop`, and the second exits. It yields those that have come."""
    if threading.current_thread() is not threading.main_thread():
        yield []
        return
    pid = os.getpid()

    def handle(number: int, frame: object) -> None:
        if _received or os.getpid() != pid:  # a step's forked child has no worker to stop
            os._exit(128 + number)
        _received.append(number)
        stop()

    before = {number: signal.signal(number, handle) for number in _STOPS}
    try:
        yield _received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        _received.clear()


def have_come() -> bool:
    """If so, an error need not be the work's own."""
    return bool(_received)


def lag_for(error: BaseException) -> float:
    """Seconds to wait before asking that, as this error may have been quicker than the signal."""
    cause = error.__cause__ or error.__context__
    return _LAG if not _received and (_died_of_a_signal(error) or _died_of_a_signal(cause)) else 0


def _died_of_a_signal(error: BaseException | None) -> bool:
    return isinstance(error, CalledProcessError) and error.returncode in _KILLED
