"""Task declarations: a handler, and the options that it was declared with."""

import inspect
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import time, timedelta
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypedDict, TypeVar, cast, get_args

from durable.errors import ConfigurationError, DurableError, InvalidValue
from durable.limits import parse_rate
from durable.values import matching, names, signatures
from durable.values.calendar import CatchUp, Cron, Window
from durable.values.codec import PLAIN, Codec, codec_for, codec_of
from durable.values.durations import Duration, duration, optional_duration, positive_duration, spell
from durable.values.encoding import hints
from durable.values.failures import is_permanent, is_wholly
from durable.values.states import StateCodec

P = TypeVar("P", contravariant=True)
R = TypeVar("R", covariant=True)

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


class TaskOptions(EntityTaskOptions, total=False):
    cron: str | None
    catch_up: CatchUp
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


@dataclass(frozen=True, eq=False)
class Task(Generic[P, R]):
    """What `@app.task` returns: a handler that takes a payload `P` and returns an `R`.

    Pass it to `invoke`. `name` and `queue` are as declared, and `handler` is your function.
    """

    name: str
    handler: Callable[..., Any] = field(repr=False)
    payload_parameter: inspect.Parameter | None = field(repr=False)
    queue: str
    retry: Retry = field(repr=False)
    timeout: timedelta | None = field(repr=False)
    end_policy: EndPolicy = field(repr=False)
    limits: Limits = field(repr=False)
    cron: Cron | None = field(repr=False)
    trigger: matching.Pattern | None = field(repr=False)
    strict_replay: bool = field(repr=False)
    entity: EntitySpec | None = field(repr=False)

    # Codecs are built on first use, when forward references can be resolved.
    @cached_property
    def payload_codec(self) -> Codec:
        return self._codec(self.payload_parameter.name) if self.payload_parameter else PLAIN

    @cached_property
    def result_codec(self) -> Codec:
        return self._codec("return")

    @cached_property
    def payload_is_optional(self) -> bool:
        parameter = self.payload_parameter
        return parameter is None or parameter.default is not parameter.empty

    def store_payload(self, payload: Any) -> str | None:
        """The payload as validated JSON, or None if it is omitted. Raises InvalidValue."""
        if payload is OMITTED:
            if self.payload_is_optional:
                return None
            payload = None
        if self.payload_parameter is None:
            if payload is None:
                return None
            raise InvalidValue(f'task "{self.name}" takes no payload: add a parameter after ctx')
        codec, what = self.payload_codec, f'the payload of "{self.name}"'
        text, valid = codec.store(payload, what)
        if refusal := codec.unknown_key(payload, valid, what):
            raise refusal
        return text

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


Declared = Mapping[str, Task[Any, Any]]
"""A worker's tasks, by name."""

TaskRef = Task[Any, Any] | str
"""A task, or its name."""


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
        ("catch_up", ["cron"]),
        ("match", ["on_event"]),
        ("timezone", ["cron", "window"]),
    ):
        if options.get(dependent) is not None and all(options.get(n) is None for n in needs):
            raise ConfigurationError(f"{dependent}= does nothing without {'= or '.join(needs)}=")

    timezone = options.get("timezone", "UTC")
    cron, event, timeout = options.get("cron"), options.get("on_event"), options.get("timeout")
    task: Task[Any, Any] = Task(
        name=name,
        handler=handler,
        payload_parameter=_payload_parameter(name, handler),
        queue=names.name(options.get("queue", DEFAULT_QUEUE), "a queue's name"),
        retry=retry_policy(options.get("retry", Retry())),
        timeout=None if timeout is None else positive_duration(timeout, "timeout"),
        end_policy=_end_policy(name, options),
        limits=_limits(options, timezone, batching),
        cron=None
        if cron is None
        else Cron.parse(cron, timezone, options.get("catch_up", "latest")),
        trigger=None if event is None else matching.pattern(event, options.get("match")),
        # What a batch sleeps for may depend on who else is in it.
        strict_replay=options.get("strict_replay") is not False and not batching,
        entity=entity,
    )
    if task.cron and not task.payload_is_optional:
        raise ConfigurationError(
            f'task "{name}" needs a payload, which cron= cannot give: '
            "give the parameter a default, or use app.schedule"
        )
    if batching and not task.payload_parameter:
        raise ConfigurationError(f'batch task "{name}" must take (ctx, payloads)')
    return task


def refuse_async(fn: Callable[..., Any], what: str) -> None:
    if inspect.iscoroutinefunction(fn) or inspect.isasyncgenfunction(fn):
        raise ConfigurationError(
            f"{what} is `async def`, and durable runs plain functions: "
            "use `def`, and call asyncio.run() inside it if you need to"
        )


def _payload_parameter(name: str, handler: Callable[..., Any]) -> inspect.Parameter | None:
    refuse_async(handler, f'task "{name}"')
    if inspect.isgeneratorfunction(handler):
        raise ConfigurationError(f'task "{name}" is a generator: return a value instead')
    parameters = signatures.parameters_of(handler)
    if not 1 <= len(parameters) <= 2 or any(p.kind > p.POSITIONAL_OR_KEYWORD for p in parameters):
        raise ConfigurationError(
            f'task "{name}" must take (ctx) or (ctx, payload): '
            "put several values in one dict, dataclass or model"
        )
    return parameters[1] if len(parameters) == 2 else None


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
