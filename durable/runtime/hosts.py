"""What a handler may leave open in its framework's ORM, outside a transactional step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from durable.errors import UsageError
from durable.runtime import unkeyed
from durable.runtime.application import Application
from durable.runtime.context import Context
from durable.runtime.run import Run


class Orm(Protocol):
    def objection(self) -> str | None:
        """What is open that a suspension or a replay would lose, and how to mend it."""

    def commit(self) -> None:
        """Commit the writes that are waiting, if there are any."""

    def roll_back(self) -> None: ...


def watch(app: Application, orm: Orm) -> None:
    """Commit at the end of each step and of the handler, and refuse a keyed call in between."""

    def refuse_what_is_open(run: Run, key: str) -> None:
        if objection := orm.objection():
            error = UsageError(f'the handler came to step "{key}" {objection}')
            unkeyed.store(run, key)  # or each try of the blocked execution would repeat them
            raise error

    @contextmanager
    def around_step(ctx: Context, key: str) -> Iterator[None]:
        # A refusal would come after the function's effects, and repeat them when it is mended.
        try:
            yield
            if not (ctx._run.outcome or ctx._run.misuse):  # it may have caught the interrupt
                orm.commit()
        except BaseException:
            orm.roll_back()
            raise

    def around_run(ctx: Context, call_next: Callable[[], Any]) -> Any:
        with around_step(ctx, ""):
            return call_next()

    # New lists, as a worker's copy of an app shares the old ones.
    app.keyed_call_checks = [refuse_what_is_open, *app.keyed_call_checks]
    app.call_wrappers = [*app.call_wrappers, around_step]
    app.middlewares = [around_run, *app.middlewares]
