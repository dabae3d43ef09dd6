"""Blocking calls that async code has one thread make for it, in order."""

import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from durable.errors import UsageError

T = TypeVar("T")


class Errands(Executor):
    """It has no thread of its own. One that has nothing else to do calls `do_next`."""

    is_shut = False

    def __init__(self) -> None:
        self._queue: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._lock = threading.RLock()

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        with self._lock:
            if self.is_shut:
                raise UsageError(
                    "a task used the ORM or sync_to_async after the step or the run that started "
                    "it had ended: await every task that you start"
                )
            self._queue.put((future := Future[T](), partial(fn, *args, **kwargs)))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Those that are in line are still done. It does not wait for them."""
        with self._lock:
            if not self.is_shut:
                self.is_shut = True
                self._queue.put(None)

    def do_next(self, call: Callable[[Callable[[], Any]], Any] = lambda fn: fn()) -> bool:
        """Wait for an errand, and do it through `call`. False once there can be no more."""
        if (errand := self._queue.get()) is None:
            return False
        if (future := errand[0]).set_running_or_notify_cancel():
            try:
                result = call(errand[1])
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(result)
        return True
