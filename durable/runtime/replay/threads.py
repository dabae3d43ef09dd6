"""Threads for steps that run beside the handler's own: branches, and steps with a timeout."""

import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from contextvars import Context, copy_context
from functools import wraps
from threading import Thread
from typing import TypeVar

from durable.runtime.hooks import Hooks
from durable.runtime.replay.run import CURRENT_RUN

T = TypeVar("T")


def without_inheritance(start: Callable[[Thread], None]) -> Callable[[Thread], None]:
    """Wraps `Thread.start`, so that a run's threads and ours begin with no context variables.

    Free-threaded Python gives a thread a copy of its starter's. One in a pool that runs share would
    then act for good for the run that had happened to start it, in that run's cell and transaction.
    """

    @wraps(start)
    def wrapper(thread: Thread) -> None:
        if CURRENT_RUN.get(None) or thread.name.startswith("durable-"):
            return Context().run(start, thread)
        start(thread)

    return wrapper


if getattr(sys.flags, "thread_inherit_context", False):
    Thread.start = without_inheritance(Thread.start)  # type: ignore[assignment]


class StepThreads:
    """Make it on the thread whose context variables and host the others are to follow."""

    def __init__(self, hooks: Hooks) -> None:
        self._hooks = hooks
        self._hosts = [prepare() for prepare in hooks.around_thread]

    def start(self, work: Callable[[], T]) -> Future[T]:
        return start_thread("step", self.hosted()(work), self._hooks.thread_ended)

    @contextmanager
    def hosted(self) -> Iterator[None]:
        with ExitStack() as stack:
            for host in self._hosts:
                stack.enter_context(host())
            yield


def start_thread(
    name: str, work: Callable[[], T], cleanups: Iterable[Callable[[], object]]
) -> Future[T]:
    """It has a copy of this context. The future is done once the cleanups have run."""

    def run() -> None:
        try:
            with ExitStack() as stack:
                for cleanup in cleanups:
                    stack.callback(cleanup)
                result = work()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)

    future: Future[T] = Future()
    future.set_running_or_notify_cancel()  # from here on it cannot be cancelled
    # As a daemon, since one that has timed out must not keep the process alive.
    Thread(target=copy_context().run, args=[run], name=f"durable-{name}", daemon=True).start()
    return future
