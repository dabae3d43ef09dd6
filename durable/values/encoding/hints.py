"""Reading annotations, some of which may name what was imported only for a type checker."""

import functools
import inspect
import sys
import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, TypeVar

from pydantic import PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter
from pydantic_core import core_schema

T = TypeVar("T")

if sys.version_info >= (3, 14):
    from annotationlib import Format, get_annotations

    _annotations = functools.partial(get_annotations, format=Format.FORWARDREF)
    signature = functools.partial(inspect.signature, annotation_format=Format.FORWARDREF)
else:
    _annotations = inspect.get_annotations
    signature = inspect.signature


class _AnyName(type):
    def __getattr__(cls, name: str) -> type:
        if name.startswith("_"):
            raise AttributeError(name)
        return cls

    def __getitem__(cls, _: Any) -> type:
        return cls


class Unknown(metaclass=_AnyName):
    """Stands for a name that is not defined at run time. It means `Any`."""

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> core_schema.AnySchema:
        return core_schema.any_schema()


def cached_by_annotation(make: Callable[[Any], T]) -> Callable[[Any], T]:
    # Unions that differ only in order are equal, but do not decode alike.
    cached = functools.lru_cache(maxsize=2048)(lambda annotation, _: make(annotation))

    def get(annotation: Any) -> T:
        try:
            hash(annotation)
        except TypeError:
            return make(annotation)
        return cached(annotation, None if isinstance(annotation, type) else repr(annotation))

    return get


def _with_unknowns(attempt: Callable[[dict[str, Any]], T], names: dict[str, Any]) -> T:
    while True:
        try:
            return attempt(names)
        except NameError as error:
            if not error.name or error.name in names:
                raise
            names[error.name] = Unknown


def _resolved(annotation: Any, scope: dict[str, Any], local: Mapping[str, Any]) -> Any:
    if annotation is None or isinstance(annotation, type):
        return annotation
    # Each is resolved alone, so that one which is meant only for a type checker spoils no other.
    alone = SimpleNamespace(__annotations__={"it": annotation})
    try:
        return _with_unknowns(
            lambda names: typing.get_type_hints(alone, scope, names, include_extras=True)["it"],
            dict(local),
        )
    except (NameError, AttributeError, TypeError, SyntaxError):
        return Unknown


def of_function(fn: Callable[..., Any], parameter: str) -> Any:
    while isinstance(fn, functools.partial):
        fn = fn.func
    if isinstance(fn, type):
        return fn
    if not inspect.isroutine(fn) and not hasattr(fn, "__wrapped__"):
        fn = type(fn).__call__
    try:
        own = fn.__annotations__
    except Exception:  # from Python 3.14, that evaluates them all
        own = None
    # From 3.14 too, `wraps` leaves behind annotations that were assigned to the inner function.
    annotation = (own or _annotations(inspect.unwrap(fn))).get(parameter, Any)
    if annotation is None or isinstance(annotation, type):
        return annotation
    return _resolved(annotation, getattr(inspect.unwrap(fn), "__globals__", {}), {})


def of_class(cls: type, arguments: tuple[Any, ...] = ()) -> dict[str, Any]:
    """The annotations of its fields. `arguments` are those of a generic class."""
    bound = dict(zip(getattr(cls, "__parameters__", ()), arguments, strict=False))
    found: dict[str, Any] = {}
    for base in cls.__mro__:
        scope = getattr(sys.modules.get(base.__module__), "__dict__", {})
        local = {name: part for name, part in vars(base).items() if isinstance(part, type)}
        local |= {p.__name__: p for p in getattr(base, "__type_params__", ())}
        for name, annotation in _annotations(base).items():
            if name not in found:
                hint = _resolved(annotation, scope, {base.__name__: base, **local})
                found[name] = substituted(hint, bound)
        for parent in vars(base).get("__orig_bases__", ()):
            parameters = getattr(typing.get_origin(parent), "__parameters__", ())
            given = [substituted(argument, bound) for argument in typing.get_args(parent)]
            bound = dict(zip(parameters, given, strict=False)) | bound
    return found


def of_alias(alias: Any) -> Any:
    """What a `type` statement stands for."""
    scope = getattr(sys.modules.get(alias.__module__), "__dict__", {})
    try:
        return _resolved(alias.__value__, scope, {alias.__name__: alias})
    except NameError:
        return Unknown


def substituted(hint: Any, bound: Mapping[Any, Any]) -> Any:
    if isinstance(hint, TypeVar):
        return bound.get(hint, hint)
    if bound and typing.get_origin(hint) and (parameters := getattr(hint, "__parameters__", ())):
        return hint[tuple(bound.get(parameter, parameter) for parameter in parameters)]
    return hint


def _adapter(annotation: Any) -> TypeAdapter[Any] | None:
    """None if pydantic cannot describe the type."""

    def attempt(names: dict[str, Any]) -> TypeAdapter[Any]:
        # pydantic looks for missing names in its caller's frame, so it is given one that has them.
        scope = {"__name__": __name__, "_make": TypeAdapter, "_it": annotation}
        build = "(it := _make(_it), getattr(it, 'rebuild', dict)(raise_errors=True))[0]"
        adapter: TypeAdapter[Any] = eval(build, scope | names, dict(names))
        adapter.validator.title  # noqa: B018 (a deferred build happens, or fails, here)
        return adapter

    with suppress(PydanticUserError, PydanticUndefinedAnnotation, NameError):
        return _with_unknowns(attempt, {})
    return None


adapter_for = cached_by_annotation(_adapter)
