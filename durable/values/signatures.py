"""Which parameters of a decorated handler are ours to fill."""

import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any, get_origin

from durable.values.encoding import hints

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def parameters_of(handler: Callable[..., Any]) -> list[Parameter]:
    """`functools.wraps` shows the inner function's, though the decorator may supply some of them.

    A payload is given the name that it has in the inner function, where its annotation is.
    """
    inner = list(hints.signature(handler).parameters.values())
    if not inspect.isroutine(handler) or not hasattr(handler, "__wrapped__"):
        return inner
    own = _own_parameters(handler)
    positional = [p for p in inner if p.kind <= p.POSITIONAL_OR_KEYWORD]
    start = next((n for n, p in enumerate(positional) if p.name == "ctx"), 0)
    context, others = positional[start : start + 1], positional[start + 1 :]
    storable = [p for p in others if _could_be_stored(hints.of_function(handler, p.name))]
    names = [*(p.name for p in (own or [])[1:]), "payload"]
    likeliest = [p for name in names for p in others if p.name == name] + storable + others
    if own is not None:
        if len(own) == 2 and likeliest:
            own[1] = own[1].replace(name=likeliest[0].name, kind=Parameter.POSITIONAL_OR_KEYWORD)
        return own
    if others and not storable:  # the decorator may well supply them all
        return [*context, likeliest[0].replace(default=None)]
    return context + likeliest[:1]


def _own_parameters(handler: Any) -> list[Parameter] | None:
    """Those of the outermost wrapper that does not just pass its arguments on."""
    is_bound = inspect.ismethod(handler)
    layer = handler.__func__ if is_bound else handler
    while hasattr(layer, "__wrapped__"):
        if inspect.isfunction(layer):
            own = list(hints.signature(layer, follow_wrapped=False).parameters.values())
            if all(p.kind not in _VARIADIC for p in own):
                return [
                    p for p in own[is_bound:] if p.kind != p.KEYWORD_ONLY or p.default is p.empty
                ]
        layer = layer.__wrapped__
    return None


def _could_be_stored(hint: Any) -> bool:
    """A session, say, could not. It is too early to ask pydantic about a class that has fields."""
    if hint is hints.Unknown:
        return False
    if not isinstance(hint, type) or get_origin(hint) or hasattr(hint, "__dataclass_fields__"):
        return True
    return hasattr(hint, "model_fields") or hints.adapter_for(hint) is not None
