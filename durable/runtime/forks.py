"""A process that users' code forks has a copy of the worker's stack, and must not return to it."""

import os
import sys
import traceback
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")

_depth = 0  # how many forks lie behind this process. Reading it is cheaper than asking for the pid


def _count_fork() -> None:
    global _depth
    _depth += 1


os.register_at_fork(after_in_child=_count_fork)


def call_unforked(fn: Callable[..., T], /, *args: Any) -> T:
    """Call `fn`. A child that it forks exits where it would have returned or raised."""
    depth = _depth
    try:
        result = fn(*args)
    except BaseException as error:
        if depth != _depth:
            _exit(error)
        raise
    if depth != _depth:
        _exit(SystemExit())
    return result


async def await_unforked(awaitable: Awaitable[T]) -> T:
    """The same, where the child would go on to run every other task of the loop."""
    depth = _depth
    try:
        result = await awaitable
    except BaseException as error:
        if depth != _depth:
            _exit(error)
        raise
    if depth != _depth:
        _exit(SystemExit())
    return result


def _exit(error: BaseException) -> NoReturn:
    """As Python would, but with no clean-up, which would act on the parent's connections."""
    status = 1
    try:
        if not isinstance(error, SystemExit):
            traceback.print_exception(error)
        elif isinstance(error.code, int | None):
            status = (error.code or 0) % 256
        else:
            print(error.code, file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)
