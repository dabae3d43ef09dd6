"""Whether a handler takes a context, and which of its other parameters are ours to fill."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from inspect import Parameter
from types import FunctionType
from typing import Any, NamedTuple, get_origin

from durable.values.encoding import hints
from durable.values.encoding.shapes import shape_of

Handler = Callable[..., Any]

VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_NAMES_A_CONTEXT = re.compile(r"\b(Async)?(Batch|Entity)?Context\b")


class AnyContext:
    """The base of every context, which this layer cannot import."""

    __slots__ = ()

    @property
    def _entity(self) -> object:
        """The kind of entity whose state it holds, if any."""
        return None

    @property
    def _is_async(self) -> bool:
        return False


class Signature(NamedTuple):
    takes_context: bool
    parameters: dict[str, Parameter]  # those that arguments may name, in order
    required: Sequence[str]
    payload: Parameter | None  # the one that a payload goes to
    beside_payload: Sequence[str]  # required, so that a payload alone is not enough
    by_position: Sequence[Parameter]  # the handler takes these in no other way

    def spread(self, arguments: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The `args` and `kwargs` to call the handler with."""
        kwargs = {name: value for name, value in arguments.items() if name in self.parameters}
        # Only as far as the last that is given, or a default would take a missing one's place.
        count = max((n + 1 for n, p in enumerate(self.by_position) if p.name in kwargs), default=0)
        args = [kwargs.pop(each.name, each.default) for each in self.by_position[:count]]
        return [each for each in args if each is not Parameter.empty], kwargs


def is_async(fn: Any) -> bool:
    """Calling it only makes a coroutine. A plain decorator may do more, such as running that."""
    if type(fn) is FunctionType and not fn.__dict__:  # the usual case, quickly
        return bool(fn.__code__.co_flags & inspect.CO_COROUTINE)
    if isinstance(fn, partial):
        return is_async(fn.func)
    is_called = inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)
    return is_called or getattr(fn, "is_async", False) is True  # as a task says of its handler


def signature_of(handler: Handler) -> Signature:
    inner = list(hints.signature(handler).parameters.values())
    if not inspect.isroutine(handler) or not hasattr(handler, "__wrapped__"):
        takes_context = _starts_with_context(handler, inner)
        return _plain(takes_context, inner[takes_context:])
    return _decorated(handler, inner)


def _plain(takes_context: bool, ours: list[Parameter]) -> Signature:
    required = [p.name for p in ours if p.default is p.empty]
    return Signature(
        takes_context,
        {p.name: p for p in ours},
        required,
        ours[0] if ours else None,
        [name for name in required if name != ours[0].name],
        [p for p in ours if p.kind == p.POSITIONAL_ONLY],
    )


def _decorated(handler: Handler, inner: list[Parameter]) -> Signature:
    """`functools.wraps` shows the inner function's parameters, and the decorator may supply some.

    A payload is given the name that it has in the inner function, where its annotation is.
    """
    named = [p for p in inner if p.kind not in VARIADIC]
    marked = (n + 1 for n, p in enumerate(named) if p.name == "ctx" or says_context(handler, p))
    start = next(marked, 0) or int(_starts_with_context(handler, named))
    hint = {p.name: hints.of_function(handler, p.name) for p in named[start:]}
    others = [p for p in named[start:] if p.kind != p.KEYWORD_ONLY]
    storable = [p for p in others if _could_be_stored(hint[p.name])]

    def likeliest(*names: str) -> list[Parameter]:
        return [p for name in names for p in others if p.name == name] + storable + others

    wrappers = list(_wrappers(handler))
    if (own := next(filter(_is_explicit, wrappers), None)) is not None:
        takes_context = bool(own and start) or _starts_with_context(handler, own)
        ours = [p for p in own[takes_context:] if p.kind != p.KEYWORD_ONLY]
        by_name = [
            p for p in own if p.kind == p.KEYWORD_ONLY and (p.name in hint or p.default is p.empty)
        ]
        if len(ours) != 1 or not others:
            return _plain(takes_context, ours + by_name)
        only = ours[0].replace(name=likeliest(ours[0].name, "payload")[0].name)
        return _plain(takes_context, [only, *by_name])._replace(by_position=[only])
    if not start and len(named) < len(inner):
        return _plain(False, inner)  # for its `*args` or `**kwargs` to be refused

    is_ours = {name: it is hints.Unknown or _could_be_stored(it) for name, it in hint.items()}
    found = _plain(bool(start), [p for p in named[start:] if is_ours[p.name]])
    if start:  # it is called with a payload as it always was, whatever else it seems to need
        payload = likeliest("payload")[0] if others else None
        if payload and not storable:  # the decorator may well supply them all
            payload = payload.replace(default=None)
        found = found._replace(payload=payload, beside_payload=())
    if not all(any(p.kind == p.VAR_KEYWORD for p in each) for each in wrappers):
        found = found._replace(by_position=[p for p in others if is_ours[p.name]])
    # One that has no annotation may be the decorator's to supply.
    unsure = {p.name for p in named if p is not found.payload and hint.get(p.name) in _UNSAID}
    return found._replace(
        required=[name for name in found.required if name not in unsure],
        beside_payload=[name for name in found.beside_payload if name not in unsure],
    )


_UNSAID = (Any, hints.Unknown)


def says_context(handler: Handler, parameter: Parameter) -> bool:
    """Whether it is annotated as one, if only by a name that was imported for a type checker."""
    hint = hints.of_function(handler, parameter.name)
    if hint is hints.Unknown:
        return bool(_NAMES_A_CONTEXT.search(str(parameter.annotation)))
    return any(it.cls and AnyContext in it.cls.__mro__ for it in shape_of(hint).options)


def is_unsaid(handler: Handler, parameter: Parameter) -> bool:
    """Its annotation, if it has one, would suit a context as well as a value."""
    options = shape_of(hints.of_function(handler, parameter.name)).options
    return any(it.cls is None or getattr(it.cls, "_is_protocol", False) for it in options)


def _starts_with_context(handler: Handler, parameters: list[Parameter]) -> bool:
    if not parameters or (first := parameters[0]).kind > first.POSITIONAL_OR_KEYWORD:
        return False
    is_named_so = first.name in ("ctx", "context") or first.name.startswith("_")
    return (is_named_so and is_unsaid(handler, first)) or says_context(handler, first)


def _wrappers(handler: Any) -> Iterator[list[Parameter]]:
    """The parameters of each, from the outermost in."""
    is_bound = inspect.ismethod(handler)
    layer = handler.__func__ if is_bound else handler
    while hasattr(layer, "__wrapped__"):
        if inspect.isfunction(layer):
            own = list(hints.signature(layer, follow_wrapped=False).parameters.values())
            yield own[is_bound and own[0].kind not in VARIADIC :]
        layer = layer.__wrapped__


def _is_explicit(parameters: list[Parameter]) -> bool:
    """The wrapper does not just pass its arguments on."""
    return all(p.kind not in VARIADIC for p in parameters)


def _could_be_stored(hint: Any) -> bool:
    """A session, say, could not. It is too early to ask pydantic about a class that has fields."""
    if hint is hints.Unknown:
        return False
    if not isinstance(hint, type) or get_origin(hint) or hasattr(hint, "__dataclass_fields__"):
        return True
    return hasattr(hint, "model_fields") or hints.adapter_for(hint) is not None
