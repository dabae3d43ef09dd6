"""Task declarations: a handler, and the options that it was declared with."""

import inspect
import random
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import time, timedelta
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    NamedTuple,
    ParamSpec,
    Protocol,
    TypeAlias,
    TypedDict,
    TypeGuard,
    TypeVar,
    cast,
    get_args,
    overload,
)

from durable.errors import ConfigurationError, DurableError, InvalidValue, UsageError
from durable.limits import parse_rate
from durable.values import arguments, matching, names, signatures
from durable.values.arguments import Arguments
from durable.values.calendar import Timetable, Window
from durable.values.codec import PLAIN, Codec, codec_for, codec_of
from durable.values.durations import Duration, duration, optional_duration, positive_duration, spell
from durable.values.encoding import hints
from durable.values.failures import is_permanent, is_wholly
from durable.values.lazy import cached_property
from durable.values.states import StateCodec
from durable.values.timetables import TimetableOptions, timetable

if TYPE_CHECKING:
    from durable.runtime.replay.context import AsyncEntityContext, EntityContext
    from durable.runtime.replay.handle import Handle

    class EveryContext(EntityContext[Any], AsyncEntityContext[Any]):  # type: ignore[misc]
        """It will do for any context, so it stands for whichever a handler takes."""


A = ParamSpec("A")
B = ParamSpec("B")
F = TypeVar("F", covariant=True)
P = TypeVar("P")
R = TypeVar("R", covariant=True)
T = TypeVar("T")

DEFAULT_QUEUE = "default"


class _Omitted:
    def __repr__(self) -> str:
        return "<no payload>"


OMITTED: Any = _Omitted()
"""No payload was given, so the parameter's default applies. It is stored as SQL's NULL."""


class RetryAfter(DurableError):
    """Raise `RetryAfter("30s")` to say when the next try is. It spends an attempt."""

    def __init__(self, delay: Duration) -> None:
        self.delay = duration(delay, type(self).__name__)
        super().__init__(self.delay)

    def __str__(self) -> str:
        return f"try again after {spell(self.delay)}"


class Snooze(RetryAfter):
    """Raise `Snooze("30s")` to be tried again then, as when not ready yet. It spends no attempt."""


class _Default(int):
    """Tells `attempts` left out from `attempts=3`."""


@dataclass(frozen=True)
class Retry:
    """A retry policy, for `@app.task(retry=)` or `ctx.step(retry=)`.

    `attempts` counts every try, the first included. The pause starts at `delay` and is multiplied
    by `factor` after each failure, up to `max_delay`. Jitter takes off up to a quarter.

    `delays` lists the exact pauses instead, and so gives one attempt more than it has pauses.
    Errors of the classes in `unless` are permanent: they get no retry, and keep their class.
    With `on`, only errors of those classes are retried, and any other spends all the attempts.
    """

    attempts: int = _Default(3)
    delay: Duration = "5s"
    factor: float = 2
    max_delay: Duration = "1h"
    delays: Sequence[Duration] | None = None
    unless: tuple[type[Exception], ...] = ()
    on: tuple[type[Exception], ...] | None = None

    def __post_init__(self) -> None:
        names.whole_number(self.attempts, "attempts")
        duration(self.delay, "delay")
        duration(self.max_delay, "max_delay")
        if not isinstance(self.factor, int | float) or not 1 <= self.factor < float("inf"):
            raise ConfigurationError(f"factor={self.factor!r} must be a number from 1 up")
        object.__setattr__(self, "unless", _classes(self.unless, "unless"))
        if self.on is not None:
            object.__setattr__(self, "on", _classes(self.on, "on"))
        if self.on == ():
            raise ConfigurationError("on=() would retry nothing: for that, write Retry(attempts=1)")
        if self.delays is not None:
            self._take_delays(self.delays)

    def _take_delays(self, given: Sequence[Duration]) -> None:
        if isinstance(given, str) or not isinstance(given, Iterable):
            raise ConfigurationError(f'delays={given!r} must be a list, like ["1d", "2d"]')
        delays = tuple(duration(each, "delays") for each in given)
        if not isinstance(self.attempts, _Default) and self.attempts != len(delays) + 1:
            raise ConfigurationError(
                f"delays= gives {len(delays) + 1} attempts: leave out attempts="
            )
        object.__setattr__(self, "delays", delays)
        object.__setattr__(self, "attempts", len(delays) + 1)

    def delay_after(self, error: BaseException, attempt: int) -> timedelta | None:
        """The pause before the next try, or None if this failure is final."""
        if issubclass(type(error), Snooze):
            return cast(Snooze, error).delay
        if attempt >= self.attempts or is_permanent(error, self.unless):
            return None
        if self.on and not is_wholly(error, (RetryAfter, *self.on)):
            return None
        if issubclass(type(error), RetryAfter):
            return cast(RetryAfter, error).delay
        return (
            duration(self.delays[attempt - 1], "delays") if self.delays else self.backoff(attempt)
        )

    def had_no_effect(self, error: BaseException) -> bool:
        """Whether this error says that its try did nothing. A timeout may come after a charge."""
        return is_wholly(error, (RetryAfter, *self.unless))

    def backoff(self, failures: int) -> timedelta:
        """The pause after this many failures in a row. Jitter takes off up to a quarter."""
        seconds = duration(self.delay, "delay").total_seconds()
        longest = duration(self.max_delay, "max_delay").total_seconds()
        try:
            seconds *= float(self.factor) ** (failures - 1)
        except OverflowError:
            seconds = seconds and longest
        return timedelta(seconds=min(seconds, longest) * random.uniform(0.75, 1))


def _classes(given: Any, option: str) -> tuple[type[Exception], ...]:
    kinds = tuple(given) if isinstance(given, tuple | list | set) else (given,)
    if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
        raise ConfigurationError(f"{option}={given!r} must hold classes, like (ConnectionError,)")
    return kinds


def retry_policy(retry: Retry) -> Retry:
    if not isinstance(retry, Retry):
        raise ConfigurationError(f"retry={retry!r} must be a Retry, like Retry(attempts=5)")
    return retry


class CommonOptions(TypedDict, total=False):
    name: str
    queue: str
    retry: Retry
    timeout: Duration | None
    dead_letter: "TaskRef | None"
    remove_on_complete: Duration | None
    remove_on_fail: Duration | None
    timezone: str
    window: tuple[str | time, str | time] | None


class EntityTaskOptions(CommonOptions, total=False):
    concurrency: int | None
    group_concurrency: int | None
    rate_limit: tuple[int, Duration] | None
    strict_replay: bool


class TaskOptions(EntityTaskOptions, TimetableOptions, total=False):
    on_event: str | None
    match: Mapping[str, Any] | None


class EndPolicy(NamedTuple):
    """What becomes of a task's executions when they end."""

    remove_on_complete: timedelta | None = None
    remove_on_fail: timedelta | None = None
    dead_letter: str | None = None


class Batching(NamedTuple):
    size: int
    wait: timedelta


class Limits(NamedTuple):
    """What can hold a due execution back."""

    concurrency: int | None = None
    group_concurrency: int | None = None
    rate: tuple[int, timedelta] | None = None
    window: Window | None = None
    batching: Batching | None = None


NO_LIMITS = Limits()


@dataclass(frozen=True, eq=False)
class EntitySpec:
    """A kind of entity. Its tasks are named "<name>.<task>", as the database relies on."""

    name: str
    state_type: Callable[[], Any]

    def __post_init__(self) -> None:
        if "." in names.name(self.name, "an entity's name"):
            raise ConfigurationError(f'the entity name "{self.name}" holds a dot: use "_" instead')
        try:
            self.state_type()
        except Exception as error:
            raise ConfigurationError(
                f'a new "{self.name}" starts from its state\'s class, called with no arguments, '
                f"which raised {error!r}: pass the class itself, and give each field a default"
            ) from None

    @cached_property
    def codec(self) -> StateCodec:
        return StateCodec(self.state_type)


class TaskOf(Protocol[F]):
    """For type checkers: a task whose handler is an `F`, if what it returns has been awaited."""

    def _awaited(self) -> F: ...


@dataclass(frozen=True, eq=False)
class Task(Generic[A, R]):
    """What `@app.task` returns: a handler that has the parameters `A` and returns an `R`.

    Calling it just calls your function, which is `handler`. One that takes a context must be given
    the caller's, and then runs as part of that handler. `name` and `queue` are as declared.
    """

    name: str
    handler: Callable[A, R] = field(repr=False)
    queue: str
    retry: Retry = field(repr=False)
    timeout: timedelta | None = field(repr=False)
    end_policy: EndPolicy = field(repr=False)
    limits: Limits = field(repr=False)
    timetable: Timetable | None = field(repr=False)
    trigger: matching.Pattern | None = field(repr=False)
    strict_replay: bool = field(repr=False)
    entity: EntitySpec | None = field(repr=False)
    app: Any = field(repr=False, default=None)  # the one that declared it

    def __post_init__(self) -> None:
        doc, name = self.handler.__doc__, getattr(self.handler, "__name__", self.name)
        vars(self).update(__doc__=doc, __name__=name)

    def __call__(self, /, *args: A.args, **kwargs: A.kwargs) -> R:
        if self.signature.takes_context:
            ctx = args[0] if args else next(filter(_is_context, kwargs.values()), None)
            if not _is_context(ctx) or (self.entity and ctx._entity is not self.entity):
                whose = f'a call to "{self.entity.name}"' if self.entity else "a handler"
                raise UsageError(
                    f'task "{self.name}" takes a context: start it with invoke, or to run it as '
                    f"part of {whose}, pass that one's ctx first"
                )
            if ctx._is_async != self.is_async:
                raise UsageError(
                    f'task "{self.name}" is {"async" if self.is_async else "a plain function"}, '
                    "and this handler is not: start it with ctx.invoke_and_wait, or make them alike"
                )
        return self.handler(*args, **kwargs)

    if TYPE_CHECKING:

        @overload
        def _awaited(self: "Task[B, Coroutine[Any, Any, T]]") -> Callable[B, T]: ...
        @overload
        def _awaited(self) -> Callable[A, R]: ...
        def _awaited(self) -> Any: ...

    @overload
    def bind(
        self: "TaskOf[Callable[Concatenate[EveryContext, B], T]]",
        /,
        *args: B.args,
        **kwargs: B.kwargs,
    ) -> "BoundTask[T]": ...
    @overload
    def bind(
        self: "TaskOf[Callable[B, T]]", /, *args: B.args, **kwargs: B.kwargs
    ) -> "BoundTask[T]": ...
    def bind(self, /, *args: Any, **kwargs: Any) -> "BoundTask[Any]":
        """The task with these arguments, for any call that takes a task and its payload.

        Leave out the context. An unknown or missing argument raises InvalidValue. A batch task
        takes one member's payload.
        """
        if self.limits.batching:
            if len(args) != 1 or kwargs:
                raise self._wrong("is a batch task: give it one payload, by position")
            return BoundTask(self, args[0])
        given = dict(zip(self._positional, args, strict=False))
        if len(given) < len(args):
            if _is_context(args[0]):
                raise self._wrong("is given its own context when it runs: leave out ctx")
            count = f"takes {len(given)} arguments by position, not {len(args)}"
            if self.signature.takes_context:
                count += ". Its first parameter gets the context: if it should not, annotate it"
            raise self._wrong(count)
        if "self" in given and signatures.is_unsaid(
            self.handler, self.signature.parameters["self"]
        ):
            raise self._wrong(
                "would get an argument as 'self'. For a context, as with Celery's bind=True, "
                "name it ctx. If it is an argument, annotate it"
            )
        if twice := given.keys() & kwargs.keys():
            raise self._wrong(f"was given {min(twice)!r} twice, by position and by name")
        if why := arguments.objection(self.signature, given := given | kwargs):
            raise self._wrong(why)
        return BoundTask(self, Arguments(given))

    @overload
    def invoke(
        self: "TaskOf[Callable[Concatenate[EveryContext, B], T]]",
        /,
        *args: B.args,
        **kwargs: B.kwargs,
    ) -> "Handle[T]": ...
    @overload
    def invoke(
        self: "TaskOf[Callable[B, T]]", /, *args: B.args, **kwargs: B.kwargs
    ) -> "Handle[T]": ...
    def invoke(self, /, *args: Any, **kwargs: Any) -> Any:
        """Start an execution with these arguments, and return its handle.

        It is `app.invoke(task.bind(...))`, which is also the way to give options.
        """
        return self.app.invoke(self.bind(*args, **kwargs))

    @overload
    async def ainvoke(
        self: "TaskOf[Callable[Concatenate[EveryContext, B], T]]",
        /,
        *args: B.args,
        **kwargs: B.kwargs,
    ) -> "Handle[T]": ...
    @overload
    async def ainvoke(
        self: "TaskOf[Callable[B, T]]", /, *args: B.args, **kwargs: B.kwargs
    ) -> "Handle[T]": ...
    async def ainvoke(self, /, *args: Any, **kwargs: Any) -> Any:
        """As `invoke`, for async code."""
        return await self.app.ainvoke(self.bind(*args, **kwargs))

    # These are worked out on first use, when forward references can be resolved.
    @cached_property
    def signature(self) -> signatures.Signature:
        return signatures.signature_of(self.handler)

    @cached_property
    def is_async(self) -> bool:
        return signatures.is_async(self.handler)

    @cached_property
    def argument_names(self) -> set[str]:
        """Those that stored arguments may have."""
        return {*self.signature.parameters, *arguments.old_names(self.handler, self.signature)}

    @cached_property
    def _positional(self) -> list[str]:
        return [p.name for p in self.signature.parameters.values() if p.kind != p.KEYWORD_ONLY]

    @cached_property
    def arguments_codec(self) -> Codec:
        return arguments.codec_of_arguments(self.handler, self.signature)

    @cached_property
    def payload_codec(self) -> Codec:
        return self._codec(self.signature.payload.name) if self.signature.payload else PLAIN

    @cached_property
    def result_codec(self) -> Codec:
        return self._codec("return")

    @cached_property
    def payload_is_optional(self) -> bool:
        parameter = self.signature.payload
        return parameter is None or parameter.default is not parameter.empty

    def missing(self, *, has_payload: bool) -> Sequence[str]:
        """The parameters that it would lack. After a context, a payload left out is None."""
        signature = self.signature
        return (
            signature.beside_payload
            if has_payload or signature.takes_context
            else signature.required
        )

    def store_payload(self, payload: Any) -> str | None:
        """A payload or `Arguments` as validated JSON, or None for nothing. Raises InvalidValue."""
        if type(payload) is Arguments:
            return self._store_arguments(payload)
        if missing := self.missing(has_payload=payload is not OMITTED):
            raise self._wrong(f"{arguments.lacking(missing)}: use its bind(...), or arguments=")
        if payload is OMITTED:
            if self.payload_is_optional:
                return None
            payload = None
        if self.signature.payload is None:
            if payload is None:
                return None
            raise self._wrong("takes no payload: give its handler a parameter for one")
        return _validated(self.payload_codec, payload, f'the payload of "{self.name}"')

    def _store_arguments(self, given: Arguments) -> str:
        if self.limits.batching:
            raise self._wrong("is a batch task: give it a payload, and no arguments=")
        if why := arguments.objection(self.signature, given.names):
            raise self._wrong(why)
        what = f'the call of "{self.name}"'
        return arguments.marked(_validated(self.arguments_codec, given.values, what))

    def _wrong(self, why: str) -> InvalidValue:
        return InvalidValue(f'task "{self.name}" {why}')

    def _codec(self, parameter: str) -> Codec:
        if not self.limits.batching:
            return codec_of(self.handler, parameter)
        try:
            [member] = get_args(hints.of_function(self.handler, parameter))
        except ValueError:
            return codec_for(Any)
        # In `list[int | Exception]`, only the int is ever stored.
        kinds = get_args(member)
        kept = [k for k in kinds if not (isinstance(k, type) and issubclass(k, BaseException))]
        if len(kept) < len(kinds):
            member = kept[0] if kept else Any
            for kind in kept[1:]:
                member |= kind
        return codec_for(member)


def _is_context(value: object) -> TypeGuard[signatures.AnyContext]:
    return isinstance(value, signatures.AnyContext)


def _validated(codec: Codec, value: Any, what: str) -> str:
    text, valid = codec.store(value, what)
    if refusal := codec.unknown_key(value, valid, what):
        raise refusal
    return text


class BoundTask(Generic[R]):
    """What `task.bind(...)` returns. It stands wherever a task and its payload do."""

    __slots__ = ("payload", "task")

    def __init__(self, task: Task[..., Any], payload: Any) -> None:
        self.task, self.payload = task, payload

    def __repr__(self) -> str:
        return f"<BoundTask {self.task.name!r}>"


Declared = Mapping[str, Task[Any, Any]]
"""A worker's tasks, by name."""

TaskRef = Task[Any, Any] | str
"""A task, or its name."""


# For type checkers. As a `Task` is generic in all of its parameters, these pick out the payload.
TakesNothing: TypeAlias = (
    BoundTask[T] | TaskOf[Callable[[], T]] | TaskOf[Callable[["EveryContext"], T]]
)
TakesPayload: TypeAlias = TaskOf[Callable[[P], T]] | TaskOf[Callable[["EveryContext", P], T]]
TakesAnything: TypeAlias = TaskOf[Callable[..., T]]


def unbound(
    task: TaskRef | BoundTask[Any], payload: Any, named: Mapping[str, Any] | None
) -> tuple[TaskRef, Any]:
    """A call's task, and the payload or `Arguments` to store, whichever way they were given."""
    if isinstance(task, BoundTask):
        if payload is not OMITTED or named is not None:
            raise InvalidValue(f"{task!r} has its arguments already: give them all to bind")
        return task.task, task.payload
    return task, payload if named is None else payload_or_arguments(payload, named)


def payload_or_arguments(payload: Any, named: Mapping[str, Any] | None) -> Any:
    if named is not None and payload is not OMITTED:
        raise InvalidValue("a payload and arguments= contradict each other: give one")
    return payload if named is None else Arguments(named)


def standalone_name(task: TaskRef, use: str) -> str:
    """For a task that is started with no entity id."""
    if isinstance(task, Task) and task.entity:
        raise ConfigurationError(
            f'"{task.name}" is a task of an entity, and {use} has no entity_id to give it: '
            "use a plain task that invokes it"
        )
    return task_name(task)


def task_name(task: TaskRef) -> str:
    if isinstance(task, Task):
        return task.name
    if isinstance(task, BoundTask):
        raise InvalidValue(
            f"{task!r} has arguments, which would be lost here: give the task itself"
        )
    if callable(task):
        raise InvalidValue(f"{task!r} is not a task: decorate it with @app.task")
    return names.name(task, "a task's name")


def declare(
    handler: Callable[..., Any],
    options: TaskOptions,
    batching: Batching | None = None,
    entity: EntitySpec | None = None,
) -> Task[Any, Any]:
    """Check a declaration, so that a mistake shows at import and not in a worker."""
    if not callable(handler):
        raise ConfigurationError(f"{handler!r} is not a function: write @app.task(name=...)")
    allowed = (
        CommonOptions if batching else EntityTaskOptions if entity else TaskOptions
    ).__annotations__
    if unknown := options.keys() - allowed.keys():
        raise ConfigurationError(f"{min(unknown)}= is not an option here: use {', '.join(allowed)}")
    name = names.name(options.get("name", getattr(handler, "__name__", "")), "a task's name")
    if entity:
        name = names.name(f"{entity.name}.{name}", "a task's name")
    for dependent, needs in (
        *((option, ["cron", "every"]) for option in ("catch_up", "start", "jitter")),
        ("match", ["on_event"]),
        ("timezone", ["cron", "window", "every"]),
    ):
        if options.get(dependent) is not None and all(options.get(n) is None for n in needs):
            raise ConfigurationError(f"{dependent}= does nothing without {'= or '.join(needs)}=")

    signature = _checked_signature(name, handler)
    timezone = options.get("timezone", "UTC")
    event, timeout = options.get("on_event"), options.get("timeout")
    is_scheduled = options.get("cron") is not None or options.get("every") is not None
    task: Task[Any, Any] = Task(
        name=name,
        handler=handler,
        queue=names.name(options.get("queue", DEFAULT_QUEUE), "a queue's name"),
        retry=retry_policy(options.get("retry", Retry())),
        timeout=None if timeout is None else positive_duration(timeout, "timeout"),
        end_policy=_end_policy(name, options),
        limits=_limits(options, timezone, batching),
        timetable=timetable(options) if is_scheduled else None,
        trigger=None if event is None else matching.pattern(event, options.get("match")),
        # What a batch sleeps for may depend on who else is in it.
        strict_replay=options.get("strict_replay") is not False and not batching,
        entity=entity,
    )
    if task.timetable and _needs_a_payload(signature):
        raise ConfigurationError(
            f'task "{name}" needs a payload, which cron= or every= cannot give: '
            "give the parameter a default, or use app.schedule"
        )
    if task.trigger and signature.beside_payload:
        raise ConfigurationError(
            f'task "{name}" is given only its event\'s payload, and also needs '
            f"{signature.beside_payload[0]!r}: give that a default, or take one dataclass or model"
        )
    first = signature.payload
    if batching and (not first or first.kind == first.KEYWORD_ONLY or signature.beside_payload):
        raise ConfigurationError(f'batch task "{name}" must take (payloads) or (ctx, payloads)')
    return task


def _checked_signature(name: str, handler: Callable[..., Any]) -> signatures.Signature:
    if inspect.isgeneratorfunction(handler) or inspect.isasyncgenfunction(handler):
        raise ConfigurationError(f'task "{name}" is a generator: return a value instead')
    signature = signatures.signature_of(handler)
    for parameter in signature.parameters.values():
        if parameter.kind in signatures.VARIADIC:
            raise ConfigurationError(
                f'task "{name}" takes {parameter}, and arguments are stored by name: name each '
                "parameter, or take a list or a dict. A decorator needs functools.wraps"
            )
        if not signature.takes_context and signatures.says_context(handler, parameter):
            raise ConfigurationError(f'task "{name}" must take its context first, by position')
    return signature


def _needs_a_payload(signature: signatures.Signature) -> bool:
    first = signature.payload
    return bool(signature.beside_payload or (first and first.default is first.empty))


def _end_policy(name: str, options: TaskOptions) -> EndPolicy:
    target = options.get("dead_letter")
    dead_letter = None if target is None else standalone_name(target, "a dead letter")
    if dead_letter == name:
        raise ConfigurationError(f'task "{name}" would dead-letter for ever: name another task')
    return EndPolicy(
        optional_duration(options.get("remove_on_complete"), "remove_on_complete"),
        optional_duration(options.get("remove_on_fail"), "remove_on_fail"),
        dead_letter,
    )


def _limits(options: TaskOptions, timezone: str, batching: Batching | None) -> Limits:
    total, each = options.get("concurrency"), options.get("group_concurrency")
    rate, window = options.get("rate_limit"), options.get("window")
    return Limits(
        None if total is None else names.whole_number(total, "concurrency"),
        None if each is None else names.whole_number(each, "group_concurrency"),
        parse_rate(rate, "rate_limit"),
        None if window is None else Window.parse(window, timezone),
        batching,
    )
