"""Finding branches that a loop has made, and that would all read its variable's last value."""

import dis
import inspect
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType
from typing import NamedTuple


class Captured(NamedTuple):
    """A variable that a function shares with the code that made it, and its value at the time."""

    name: str
    cell: CellType
    value: object
    fn: FunctionType


def captured_by(*values: object) -> list[Captured]:
    """Of the functions among these values, and of the local functions that those call."""
    found: list[Captured] = []
    pending, seen = list(values), set()
    while pending:
        if isinstance(fn := pending.pop(), partial):
            pending += [fn.func, *fn.args, *fn.keywords.values()]
        elif isinstance(fn, FunctionType) and fn not in seen:
            seen.add(fn)
            for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
                with suppress(ValueError):  # it has not been assigned yet
                    found.append(Captured(name, cell, cell.cell_contents, fn))
                    pending.append(cell.cell_contents)
    return found


def reassigned(captured: Iterable[Captured]) -> Iterator[str]:
    """The variables that no longer have the value that they had."""
    for each in captured:
        # A function that assigns it, such as one that counts its calls, means to share it.
        if each.cell.cell_contents is not each.value and not _assigns(each.fn.__code__, each.name):
            yield each.name


def left_by_a_loop(captured: Iterable[Captured]) -> Iterator[str]:
    """The same for functions that a loop had finished making before we first saw them."""
    first: dict[tuple[CodeType, int], FunctionType] = {}
    for name, cell, _, fn in captured:
        is_shared = first.setdefault((fn.__code__, id(cell)), fn) is not fn
        if is_shared and name in _loop_variables(fn.__code__):
            yield name


def are_all_alike(functions: Iterable[object]) -> bool:
    """Two are copies with nothing to tell them apart, wherever the loop that made them is."""
    first: dict[tuple[object, ...], FunctionType] = {}
    for fn in functions:
        if isinstance(fn, FunctionType) and not (fn.__defaults__ or fn.__kwdefaults__):
            cells = [id(cell) for cell in fn.__closure__ or ()]
            if cells and first.setdefault((fn.__code__, *cells), fn) is not fn:
                return True
    return False


@lru_cache
def _assigns(code: CodeType, name: str) -> bool:
    return any((op.opname, op.argval) == ("STORE_DEREF", name) for op in dis.get_instructions(code))


def _loop_variables(made: CodeType) -> frozenset[str]:
    frame = inspect.currentframe()
    while frame:
        if (names := _assigned_around(made, frame.f_code, frame.f_lasti)) is not None:
            return names
        frame = frame.f_back
    return frozenset()


@lru_cache(1024)
def _assigned_around(made: CodeType, code: CodeType, at: int) -> frozenset[str] | None:
    """What the loops that make a function assign, or None if `code` does not make it.

    A loop that is still running, around the offset `at`, has not gone on to another value yet.
    """
    ops = list(dis.get_instructions(code))
    for op in ops:
        if not isinstance(inner := op.argval, CodeType):
            continue
        deeper = frozenset[str]() if inner is made else _assigned_around(made, inner, -1)
        if deeper is not None:
            bodies = [range(it.offset, it.argval) for it in ops if it.opname == "FOR_ITER"]
            ended = [body for body in bodies if op.offset in body and at not in body]
            stores = [it for it in ops if it.opname == "STORE_DEREF"]
            names = {it.argval for it in stores if any(it.offset in body for body in ended)}
            return deeper | names.intersection(inner.co_freevars)
    return None
