"""Keeping Python's cycle collector away from what a worker is known to be using."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_OBJECTS_OF_A_RUN = 30


@contextmanager
def tuned_collector() -> Iterator[Callable[[int], None]]:
    """Yields a function that is to be told, now and then, how many runs the worker holds.

    Thousands of quick runs would otherwise be searched again and again. A higher threshold for
    good would let the cycles of a few slow runs pile up, however large they are.
    """
    first, *older = gc.get_threshold()
    gc.freeze()  # what has been imported would take a third of a busy worker's time
    try:
        yield lambda runs: gc.set_threshold(first and first + _OBJECTS_OF_A_RUN * runs, *older)
    finally:
        gc.set_threshold(first, *older)
        gc.unfreeze()
