"""Threads for steps that run beside the handler's own: branches, and steps with a timeout."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from contextvars import copy_context
from typing import TypeVar

from durable.runtime.hooks import Hooks

T = TypeVar("T")


class StepThreads:
    """Make it on the thread whose context variables and host the others are to follow."""

    def __init__(self, hooks: Hooks) -> None:
        self._hooks = hooks
        self._hosts = [prepare() for prepare in hooks.around_thread]

    def start(self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        # As a daemon, since one that has timed out must not keep the process alive.
        args = (self._run, work, future)
        threading.Thread(
            target=copy_context().run, args=args, name="durable-step", daemon=True
        ).start()
        return future

    def _run(self, work: Callable[[], T], future: Future[T]) -> None:
        try:
            with ExitStack() as stack:
                for cleanup in self._hooks.thread_ended:
                    stack.callback(cleanup)
                for host in self._hosts:
                    stack.enter_context(host())
                result = work()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)
