"""What a host's integration may ask of the run that is under way."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn, Self

from durable.runtime.application import Application
from durable.runtime.hooks import Orm
from durable.runtime.loop import EventLoop, caught_async, uncaught
from durable.runtime.replay.driver import Awaited, Blocking, reply_to
from durable.runtime.replay.run import CURRENT_RUN


def watch(app: Application, orm: Orm) -> None:
    """Commit at the end of each step and of the handler, and refuse a keyed call in between."""

    def around_run(ctx: object) -> AbstractContextManager[None]:
        run = CURRENT_RUN.get()
        return committing(orm, lambda: not (run.outcome or run.misuse))  # it may have caught those

    app.hooks.orm = orm
    app.hooks.around_run.insert(0, around_run)


@contextmanager
def committing(orm: Orm, counts: Callable[[], bool]) -> Iterator[None]:
    # A refusal would come after the function's effects, and repeat them when it is mended.
    try:
        yield
        if counts():
            orm.commit()
    except BaseException:
        orm.roll_back()
        raise


class HostStack(ExitStack):
    """For the engine's `async with`. The event loop waits for no commit or rollback at its end."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *raised: Any) -> bool | None:
        orm = CURRENT_RUN.get().app.hooks.orm if raised[0] is not GeneratorExit else None
        if orm and current_loop() and orm.is_in_use():
            return await reply_to(Blocking(partial(self.__exit__, *raised)))
        return self.__exit__(*raised)


def current_loop() -> EventLoop | None:
    """The run's event loop, if this is its thread."""
    loop = CURRENT_RUN.get().writer.loop
    return loop if loop.is_current else None


def wait_for(awaitable: Awaitable[Any]) -> Any:
    """Block a plain handler's thread while the event loop runs it."""
    return uncaught(CURRENT_RUN.get().drive(reply_to(Awaited(caught_async(awaitable)))))


def is_in_step() -> bool:
    return CURRENT_RUN.get().open_steps.current is not None


def block_as_unreadable(why: str) -> NoReturn:
    """The deployed code does not suit this execution, and a later release may."""
    CURRENT_RUN.get().unreadable(why)
