"""How a command fails: one line that holds no password, and an exit code that says why."""

import re
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import click

from durable import errors
from durable.values.display import inert_lines

_PASSWORD = re.compile(r"(://[^:/\s]*:)\S+(?=@)|(\bpassword ?= ?)('.*'|[^\s&]+)", re.IGNORECASE)
_ARGUMENTS = "durable.arguments"
SCHEMA_HINT = "durable.schema_hint"  # in a context's `meta`: gives what to add to a SchemaError


class Exit(IntEnum):
    REFUSED = 1
    BAD_INPUT = 2
    NOT_FOUND = 3
    NO_DATABASE = 4
    TIMED_OUT = 5


_EXITS = {
    errors.ConfigurationError: Exit.BAD_INPUT,
    errors.InvalidValue: Exit.BAD_INPUT,
    errors.ExecutionNotFound: Exit.NOT_FOUND,
    errors.EntityNotFound: Exit.NOT_FOUND,
    errors.ScheduleNotFound: Exit.NOT_FOUND,
    errors.LimitNotFound: Exit.NOT_FOUND,
    errors.DatabaseUnavailable: Exit.NO_DATABASE,
    errors.SchemaError: Exit.NO_DATABASE,
    errors.WaitTimeout: Exit.TIMED_OUT,
}


class Failure(click.ClickException):
    def __init__(self, message: str, code: int = Exit.BAD_INPUT) -> None:
        super().__init__(message)
        self.exit_code = code  # type: ignore[misc, unused-ignore]


def failure_of(error: errors.DurableError, place: str = "") -> Failure:
    code = next((code for kind, code in _EXITS.items() if isinstance(error, kind)), Exit.REFUSED)
    return Failure(f"{place}{error}", code)


def show_traceback(error: BaseException) -> None:
    click.echo(fit_to_show("".join(traceback.format_exception(error))), err=True)


def fit_to_show(message: str) -> str:
    # Messages quote their input, and a URL may have been typed in the wrong place.
    return inert_lines(_PASSWORD.sub(r"\1\2***", message))


@contextmanager
def plain_errors() -> Iterator[None]:
    """Lets only a bug through as a traceback."""
    try:
        with _foreseen_errors():
            yield
    except click.ClickException as error:
        error.message = fit_to_show(error.message)  # type: ignore[misc, unused-ignore]
        raise


@contextmanager
def _foreseen_errors() -> Iterator[None]:
    try:
        yield
    except (click.ClickException, click.Abort, click.exceptions.Exit):
        raise
    except errors.DurableError as error:
        failure, ctx = failure_of(error), click.get_current_context(silent=True)
        if isinstance(error, errors.SchemaError) and ctx and SCHEMA_HINT in ctx.meta:
            failure.message += ctx.meta[SCHEMA_HINT]()  # type: ignore[misc, unused-ignore]
        raise failure from None
    except Exception as error:
        from psycopg import errors as postgres

        cause = getattr(error, "orig", error)
        if not isinstance(
            cause,
            postgres.OperationalError
            | postgres.InsufficientPrivilege
            | postgres.ReadOnlySqlTransaction,
        ):
            raise
        said = cause.diag.message_primary or " ".join(str(cause).split())
        raise Failure(f"PostgreSQL could not do it: {said}", Exit.NO_DATABASE) from None


@contextmanager
def unwinding_on_signals(code: int) -> Iterator[None]:
    """Exit through the `with` blocks, so that a closed terminal leaves no server behind."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP) if is_main else ()
    before = {number: signal.signal(number, lambda *_: sys.exit(code)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def given_arguments() -> list[str]:
    """All that came after `durable`."""
    given: list[str] = click.get_current_context().meta[_ARGUMENTS]
    return given


class Command(click.Command):
    def make_context(self, *args: Any, **kwargs: Any) -> click.Context:
        with plain_errors():
            return super().make_context(*args, **kwargs)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta.setdefault(_ARGUMENTS, list(args))
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with plain_errors():
            return super().invoke(ctx)


class Group(Command, click.Group):
    command_class = Command
