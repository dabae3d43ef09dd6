"""Declaring an app's tasks, entities, limits and middleware."""

from collections.abc import Callable
from functools import partial
from typing import Any, ParamSpec, Protocol, TypeVar, Unpack, cast, overload

from durable.errors import ConfigurationError
from durable.limits import Limit, parse_rate
from durable.runtime.caller import Caller
from durable.runtime.entities import EntityType
from durable.runtime.hooks import Middleware
from durable.runtime.replay.batch import AsyncBatchContext, BatchContext
from durable.tasks import Batching, CommonOptions, EntitySpec, Task, TaskOptions, declare
from durable.values import names
from durable.values.durations import Duration, duration
from durable.values.signatures import is_async

A = ParamSpec("A")
P = TypeVar("P")
R = TypeVar("R")
S = TypeVar("S")
M = TypeVar("M", bound=Callable[[Any, Callable[[], Any]], Any])


class TaskDecorator(Protocol):
    def __call__(self, handler: Callable[A, R], /) -> Task[A, R]: ...


class BatchTaskDecorator(Protocol):
    @overload
    def __call__(self, handler: Callable[[BatchContext, list[P]], Any], /) -> Task[[P], Any]: ...
    @overload
    def __call__(
        self, handler: Callable[[AsyncBatchContext, list[P]], Any], /
    ) -> Task[[P], Any]: ...
    @overload
    def __call__(self, handler: Callable[[list[P]], Any], /) -> Task[[P], Any]: ...


class Declaring(Caller):
    @overload
    def task(self, handler: Callable[A, R], /, **options: Unpack[TaskOptions]) -> Task[A, R]: ...
    @overload
    def task(self, /, **options: Unpack[TaskOptions]) -> TaskDecorator: ...
    def task(self, handler: Any = None, /, **options: Unpack[TaskOptions]) -> Any:
        """Declare a handler, as `@app.task` or `@app.task(...)`.

        The handler is an ordinary function, with no `*args` or `**kwargs`. It gets a context if its
        first parameter is annotated as one, or has no annotation and is named `ctx`, `context` or
        with a leading underscore. A bad option raises a ValueError at once.

        - `name`: the task's name. By default, the function's.
        - `queue`: where its executions go. By default, "default".
        - `retry`: a `Retry`, for the handler and for its steps.
        - `timeout`: how long one run may take. Sleeps and waits do not count.
        - `dead_letter`: a task to invoke with the payload when an execution fails for good.
        - `remove_on_complete`, `remove_on_fail`: how long ended executions are kept. By default,
          for ever.
        - `every`, `cron`: run it on a schedule. `start`, `jitter` and `catch_up` are as for
          `app.schedule`.
        - `window`: the time of day when it may run, such as `("22:00", "06:00")`.
        - `timezone`: the zone of its schedule and its `window`. By default, "UTC".
        - `on_event`: start an execution for each event of this name that has the fields in `match`.
        - `concurrency`, `group_concurrency`: how many may run at once, in all and for each `group`.
        - `rate_limit`: how many may start in a period, such as `(100, "1m")`.
        - `strict_replay`: False lets steps come in any order, so a renamed step runs again.
        """
        if handler is None:
            return lambda handler: self.add_task(declare(handler, options))
        return self.add_task(declare(handler, options))

    def batch_task(
        self, *, size: int = 100, wait: Duration = "1s", **options: Unpack[CommonOptions]
    ) -> BatchTaskDecorator:
        """Declare a handler of up to `size` payloads, gathered for up to `wait`.

        It takes `(payloads)` or `(ctx, payloads)`, and returns None, or a list with a result or an
        exception for each. Of the options of `task`, it takes `name`, `queue`, `retry`, `timeout`,
        `dead_letter`, `remove_on_complete`, `remove_on_fail`, `window` and `timezone`.
        """
        batching = Batching(names.whole_number(size, "size"), duration(wait, "wait"))

        def add(handler: Callable[..., Any]) -> Task[..., Any]:
            return self.add_task(declare(handler, cast(TaskOptions, options), batching))

        return add

    def entity(self, name: str, state: Callable[[], S]) -> EntityType[S]:
        """Declare a kind of entity. Each new id starts from `state()`, so give fields defaults."""
        return EntityType(self, EntitySpec(name, state))

    def limit(
        self, name: str, *, rate: tuple[int, Duration] | None = None, concurrency: int | None = None
    ) -> Limit:
        """Declare a limit for steps to share, in any task and on any worker.

        `rate` is how many tries may start in a period, such as `(4, "1s")`. `concurrency` is how
        many may run at once. A step that must wait holds no thread, and keeps its place.
        """
        if rate is None and concurrency is None:
            raise ConfigurationError(
                f'limit "{name}" limits nothing: give it rate= or concurrency='
            )
        most = None if concurrency is None else names.whole_number(concurrency, "concurrency")
        limit = Limit(names.name(name, "a limit's name"), parse_rate(rate, "rate"), most)
        if self.limits.setdefault(name, limit) != limit:
            raise ConfigurationError(f'there is already another limit named "{name}": import it')
        return limit

    @overload
    def middleware(self, middleware: M, /, *, plain_only: bool = ...) -> M: ...
    @overload
    def middleware(self, /, *, plain_only: bool = ...) -> Callable[[M], M]: ...
    def middleware(self, middleware: Any = None, /, *, plain_only: bool = False) -> Any:
        """Wrap each run in `middleware(ctx, call_next)`, which must return `call_next()`.

        An `async def` one awaits that, and wraps every handler. A plain one cannot wrap an async
        handler, so in an app that has any it must say that it is `plain_only`.
        """
        if middleware is None:
            return partial(self.middleware, plain_only=plain_only)
        if plain_only and is_async(middleware):
            raise ConfigurationError("async middleware wraps every handler: leave out plain_only=")
        self.hooks.middleware.append(Middleware(middleware, is_async(middleware), plain_only))
        return middleware
