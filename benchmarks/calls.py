"""What a caller pays for a `dedupe_key`."""

from collections.abc import Callable, Iterator
from itertools import count

from sqlalchemy.orm import Session

from benchmarks.support.database import engine_for
from benchmarks.support.sections import command, milliseconds, ratio, summary
from benchmarks.support.stage import stage
from durable.local import LocalPostgres

_CALLS, _ROUNDS = 200, 9


def _compared(what: str, call: Callable[[str | None], object]) -> Iterator[str]:
    numbers = count()
    keys: dict[str, Callable[[], str | None]] = {
        "no key": lambda: None,
        "a new key": lambda: str(next(numbers)),
        "a key that is held": lambda: "0",
    }

    def rate(key: Callable[[], str | None]) -> float:
        return 1000 * _CALLS / milliseconds(lambda: [call(key()) for _ in range(_CALLS)])

    rounds = [[rate(key) for key in keys.values()] for _ in range(_ROUNDS)]
    rates = list(zip(*rounds, strict=True))
    for name, measured in zip(keys, rates, strict=True):
        yield f"{what} with {name}: {summary(measured, 'a second')}, {ratio(measured, rates[0])}"


def alone(postgres: LocalPostgres) -> Iterator[str]:
    """Calls that each commit by themselves."""
    with stage(postgres) as on:
        yield from _compared("invoke", lambda key: on.app.invoke("noop", dedupe_key=key))
        yield from _compared("emit", lambda key: on.app.emit("paid", dedupe_key=key))


def in_a_session(postgres: LocalPostgres) -> Iterator[str]:
    """Calls that each join a caller's transaction, whose commit is counted too."""
    with stage(postgres) as on:
        engine = engine_for(on.url)

        def invoke(key: str | None) -> None:
            with Session(engine) as session, session.begin():
                on.app.invoke("noop", dedupe_key=key, session=session)

        def emit(key: str | None) -> None:
            with Session(engine) as session, session.begin():
                on.app.emit("paid", dedupe_key=key, session=session)

        yield from _compared("invoke", invoke)
        yield from _compared("emit", emit)
        engine.dispose()


main = command(alone, in_a_session)
