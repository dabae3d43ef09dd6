"""Worker processes, and watching them from outside."""

import ctypes
import multiprocessing
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess

PATIENCE_SECONDS = 60.0

# A fork would inherit the driver's connections and every system that it has imported.
_spawn = multiprocessing.get_context("spawn")


class RunFailed(Exception):
    """A run has no figure to give."""


class StartTimes:
    """When handlers began, in shared memory so that recording costs a handler next to nothing."""

    def __init__(self, count: int) -> None:
        self._times = _spawn.RawArray(ctypes.c_double, count)
        self._any = _spawn.RawValue(ctypes.c_bool, False)

    def record(self, number: int) -> None:
        if not self._times[number]:  # A replay begins again, but is no start.
            self._times[number] = time.monotonic()  # One clock for every process on a machine.
        self._any.value = True

    def __getitem__(self, number: int) -> float:
        """0 until that handler has begun."""
        return float(self._times[number])

    def any(self) -> bool:
        return bool(self._any.value)

    def earliest(self) -> float:
        return float(min(filter(None, self._times[:])))


@contextmanager
def worker_process(target: Callable[..., object], *args: object) -> Iterator[BaseProcess]:
    """Run `target(*args)`, which must pickle, in a new interpreter until the block ends."""
    process = _spawn.Process(target=target, args=args)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def wait_until(worker: BaseProcess, condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        _check(worker, deadline, what)
        time.sleep(0.005)


def wait_for_count(worker: BaseProcess, count: Callable[[], int], total: int) -> float:
    """The monotonic time at which `count()` was seen to reach `total`."""
    began, at_first = time.monotonic(), count()
    done, deadline = at_first, began + PATIENCE_SECONDS
    while done < total:
        _check(worker, deadline, f"{total} to finish ({done} have)")
        # Counting takes CPU from what is measured, so count often only when the end is near.
        elapsed = time.monotonic() - began
        rate = (done - at_first) / elapsed
        pause = 0.6 * (total - done) / rate if rate else max(0.05, elapsed / 4)
        time.sleep(max(0.01, min(0.5, pause)))
        before, done = done, count()
        if done > before:
            deadline = time.monotonic() + PATIENCE_SECONDS
    if done > total:
        raise RunFailed(f"{done} finished, but only {total} were submitted")
    return time.monotonic()


def _check(worker: BaseProcess, deadline: float, what: str) -> None:
    if not worker.is_alive():
        raise RunFailed(f"the worker exited with {worker.exitcode} while waiting for {what}")
    if time.monotonic() > deadline:
        raise RunFailed(f"waited {PATIENCE_SECONDS:.0f} s for {what}")
