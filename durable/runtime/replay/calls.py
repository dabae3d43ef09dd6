"""What a step is to call, and how."""

from collections.abc import Callable, Coroutine
from types import FunctionType
from typing import Any, Generic, TypedDict, TypeVar, TypeVarTuple, Unpack, overload
from weakref import WeakKeyDictionary

from durable.errors import UsageError
from durable.limits import Limit
from durable.runtime.replay.closures import captured_by
from durable.tasks import Retry, Task, TaskRef
from durable.values.codec import Codec, codec_for, codec_of
from durable.values.durations import Duration

R = TypeVar("R", covariant=True)
T = TypeVar("T")
Args = TypeVarTuple("Args")

_result_codecs: WeakKeyDictionary[FunctionType, Codec] = WeakKeyDictionary()


class StepOptions(TypedDict, total=False):
    returns: Any
    retry: Retry | None
    compensate: TaskRef | None
    timeout: Duration | None
    limit: Limit | None


class StepCall:
    """A function, its arguments, and the `StepOptions` of its step."""

    __slots__ = ("args", "fn", "options")

    def __init__(self, fn: Any, args: tuple[Any, ...], options: Any) -> None:
        self.fn, self.args, self.options = fn, args, options


class Call(StepCall, Generic[R]):
    """A branch of `ctx.parallel`. It takes what `ctx.step` takes after its key."""

    __slots__ = ("captured",)

    @overload
    def __init__(
        self: "Call[T]",
        fn: Callable[[*Args], Coroutine[Any, Any, T]],
        *args: *Args,
        **options: Unpack[StepOptions],
    ) -> None: ...
    @overload
    def __init__(
        self: "Call[T]", fn: Callable[[*Args], T], *args: *Args, **options: Unpack[StepOptions]
    ) -> None: ...
    def __init__(self, fn: Any, *args: Any, **options: Any) -> None:  # type: ignore[misc]
        super().__init__(fn, args, options)
        self.captured = captured_by(fn, *args)


def codec_of_call(key: str, call: StepCall) -> Codec:
    """It also refuses a call that cannot be made."""
    if not callable(call.fn):
        raise UsageError(f'step "{key}" needs a function: write ctx.step("{key}", fn, *args)')
    if call.options and (unknown := call.options.keys() - StepOptions.__annotations__.keys()):
        raise UsageError(
            f'step "{key}" has no option {min(unknown)}=: pass the function its arguments by '
            "position, or wrap it in a lambda"
        )
    returns = call.options.get("returns")
    return _result_codec(call.fn) if returns is None else codec_for(returns)


def _result_codec(fn: Callable[..., Any]) -> Codec:
    """Resolving an annotation can cost more than all the rest of a step."""
    if type(fn) is not FunctionType:
        return fn.result_codec if isinstance(fn, Task) else codec_of(fn)
    if (codec := _result_codecs.get(fn)) is None:
        codec = _result_codecs[fn] = codec_of(fn)
    return codec
