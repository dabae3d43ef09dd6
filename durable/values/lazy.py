"""Attributes that are worked out on first use."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

T = TypeVar("T", covariant=True)


class cached_property(functools.cached_property[T]):  # noqa: TID251
    """With no lock, as from Python 3.12 on, so threads that race may each work it out.

    In 3.11 all instances share one lock. Two properties that use each other then deadlock.
    """

    def __init__(self, func: Callable[[Any], T]) -> None:
        super().__init__(func)
        self.lock = nullcontext()
