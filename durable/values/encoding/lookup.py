"""Finding a class by the name under which a worker recorded it."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from time import monotonic, sleep
from typing import Any

Test = Callable[[type], bool]

_SCRIPTS = ("__main__", "__mp_main__")
_MOST_REMEMBERED = 1024
_LONGEST_IMPORT = 5.0  # seconds
_remembered: dict[str, type] = {}


def name_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def remember(cls: type) -> str:
    """Its name. This keeps a local class alive for a replay, and spares a search of all classes."""
    if len(_remembered) > _MOST_REMEMBERED:
        _remembered.clear()
    _remembered[name := name_of(cls)] = cls
    return name


def is_listed(cls: type) -> bool:
    return _within(sys.modules.get(cls.__module__), cls.__qualname__) is cls


def short_name(name: str) -> str:
    """Without its module, what encloses it, or the arguments of a generic model."""
    return name.partition(":")[2].partition("[")[0].rpartition(".")[2]


def find(name: str, is_wanted: Test, bases: Iterable[type]) -> type | None:
    """The class of this name. One that no module lists is looked for among the heirs of `bases`."""
    module, _, path = name.partition(":")
    found = _in_running_function(module, path) if "<locals>" in path else listed(module, path)
    if isinstance(found, type) and is_wanted(found):
        return found
    # Each call of a function defines its classes anew, and the newest is the likeliest.
    known = _remembered.get(name)
    siblings: list[type] = type.__subclasses__(known.__mro__[1]) if known else []
    if newest := _newest(name, is_wanted, siblings) or _newest(name, is_wanted, [*_heirs(bases)]):
        remember(newest)
        return newest
    return find(name.partition("[")[0], is_wanted, bases) if "[" in path else None


def namesake(name: str, is_wanted: Test, base: type = object) -> type | None:
    """The only class with this short name, for one that has moved."""
    short = short_name(name)
    found = {
        name_of(cls): cls for cls in _heirs([base]) if cls.__name__ == short and is_wanted(cls)
    }
    return found.popitem()[1] if len(found) == 1 else None


def is_same_project(name: str, cls: type) -> bool:
    packages = {module.partition(".")[0] for module in (name.partition(":")[0], cls.__module__)}
    return len(packages) == 1 or not packages.isdisjoint(_SCRIPTS)


def listed(module: str, path: str) -> Any:
    with suppress(Exception, SystemExit):  # importing may do anything
        home = _module(module)
        if (found := _within(home, path)) is None and path.replace(".", "").isidentifier():
            _await_import(home)
            return _within(home, path)
        return found
    return None


@cache
def _await_import(module: Any) -> None:
    """Another thread may be half-way through it. But that one may be waiting for us, in a drain."""
    give_up = monotonic() + _LONGEST_IMPORT
    while getattr(module.__spec__, "_initializing", False) and monotonic() < give_up:
        sleep(0.005)


def _within(found: Any, path: str) -> Any:
    for part in path.split("."):
        found = inspect.getattr_static(found, part, None)
    return found


def _module(name: str) -> Any:
    if name in sys.modules:
        return sys.modules[name]
    script = sys.modules["__main__"]
    spec, file = getattr(script, "__spec__", None), getattr(script, "__file__", "")
    if name in (*_SCRIPTS, spec.name if spec else Path(file).stem):
        return script  # importing it would run it again
    # A step's function may import its library itself, and a replay does not call it.
    return None if name.endswith(".__main__") else import_module(name)


def _in_running_function(module: str, path: str) -> Any:
    """A class that the handler defines is this run's own, whatever other threads are running."""
    function, _, inner = path.rpartition(".<locals>.")
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_qualname == function and frame.f_globals.get("__name__") == module:
            first, *rest = inner.split(".")
            found = frame.f_locals.get(first)
            for part in rest:
                found = getattr(found, part, None)
            return found
    return None


def _newest(name: str, is_wanted: Test, classes: list[type]) -> type | None:
    path = name.partition(":")[2]
    named = (cls for cls in reversed(classes) if cls.__qualname__ == path and name_of(cls) == name)
    return next(filter(is_wanted, named), None)


def _heirs(bases: Iterable[type]) -> Iterator[type]:
    """Classes that share a base come in the order of their definition."""
    pending, seen = list(bases), set()
    for cls in pending:
        if id(cls) not in seen:
            seen.add(id(cls))
            pending += type.__subclasses__(cls)
            yield cls
