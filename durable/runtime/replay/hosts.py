"""What a host's integration may ask of the run that is under way."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NoReturn

from durable.runtime.application import Application
from durable.runtime.hooks import Orm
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


def is_in_step() -> bool:
    return CURRENT_RUN.get().open_steps.current is not None


def block_as_unreadable(why: str) -> NoReturn:
    """The deployed code does not suit this execution, and a later release may."""
    CURRENT_RUN.get().unreadable(why)
