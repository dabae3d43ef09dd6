"""Which app a command acts on: a host's, one named as `module:app`, or just a database."""

import importlib
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar, cast

import click

from durable.cli.errors import (
    SCHEMA_HINT,
    Exit,
    Failure,
    failure_of,
    given_arguments,
    show_traceback,
)
from durable.cli.parameters import listed
from durable.cli.supervisor.link import Launch
from durable.errors import DurableError

if TYPE_CHECKING:
    import sqlalchemy as sa

    from durable.app import Durable
    from durable.db.schemas import Schemas

F = TypeVar("F", bound=Callable[..., Any])

_GIVEN, _SCHEMAS, _APP, _CELL = (f"durable.{it}" for it in ("given", "schemas", "app", "cell"))
_MOST_NAMED = 5


def _launch_as_typed() -> Launch | None:
    """None where a test runner or a program has called the command, rather than a shell."""
    given = given_arguments()
    return Launch.as_typed() if sys.argv[-len(given) :] == given else None


@dataclass(frozen=True)
class Host:
    """As a click context's `obj`, it gives every command the app of a Flask or Django project."""

    load_app: "Callable[[], Durable]"
    # How to start a worker process, or None if no other process can have this app.
    launch: Callable[[], Launch | None] = _launch_as_typed


def _given() -> dict[str, str]:
    """Shared by the group and its command, so that these options work on either side of it."""
    given: dict[str, str] = click.get_current_context().meta.setdefault(_GIVEN, {})
    return given


def _remember(ctx: click.Context, param: click.Parameter, value: str | None) -> None:
    if value is not None:
        _given()["app" if isinstance(param, click.Argument) else str(param.name)] = value


def _add_schemas(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> None:
    ctx.meta.setdefault(_SCHEMAS, []).extend(listed(values))


schema_option = click.option(
    "--schema",
    "--schemas",
    multiple=True,
    metavar="NAME",
    expose_value=False,
    callback=_add_schemas,
    help="The cell. For several, repeat it or use commas.  [default: the app's, or durable]",
)
_REMEMBERED: dict[str, Any] = {"expose_value": False, "callback": _remember}
app_argument = click.argument("spec", metavar="MODULE:APP", required=False, **_REMEMBERED)


def database_options(command: F) -> F:
    for name, metavar, purpose in (
        ("--app", "MODULE:APP", "Use this app's database, schema and payload types."),
        ("--database-url", "URL", "[default: DURABLE_DATABASE_URL]"),
    ):
        command = click.option(name, metavar=metavar, help=purpose, **_REMEMBERED)(command)
    return schema_option(command)


def current_host() -> Host | None:
    return click.get_current_context().find_object(Host)


def worker_launch() -> Launch | None:
    if host := current_host():
        return host.launch()
    return _launch_as_typed() or Launch.of_module("durable", given_arguments())


def has_code() -> bool:
    return current_host() is not None or "app" in _given()


def require_code() -> None:
    if not has_code():
        raise click.UsageError("name the app whose tasks to run, like shop:app")


def needs_code(command: F) -> F:
    @wraps(command)
    def run(**options: Any) -> None:
        require_code()
        command(**options)

    return cast(F, run)


def require_tasks(app: "Durable") -> None:
    if not app.tasks:
        raise Failure("the app has no tasks: have its module import the modules that declare them")


def load_app() -> "Durable":
    given, host = dict(_given()), current_host()
    if not has_code():
        from durable.app import Durable

        return Durable(given.get("database_url"))
    spec = "" if host else given.pop("app")
    if given:
        option = f"--{min(given).replace('_', '-')}"
        raise click.UsageError(f"the app's own settings choose its database: leave out {option}")
    return host.load_app() if host else _import_app(spec)


def whole_app() -> "Durable":
    """In no particular cell. Its keys are in use until the command ends, when it is closed."""
    ctx = click.get_current_context()
    if _APP not in ctx.meta:
        ctx.meta[_APP] = ctx.with_resource(closing(load_app()))
        ctx.with_resource(ctx.meta[_APP].keys.in_use())
    app: Durable = ctx.meta[_APP]
    return app


def given_schemas() -> list[str] | None:
    return click.get_current_context().meta.get(_SCHEMAS) or None


def current_schemas() -> "Schemas":
    app = whole_app()
    return app.schemas_or(given_schemas())


def current_cells() -> "list[Durable]":
    return list(map(whole_app().using, current_schemas().names()))


@contextmanager
def choosing(cell: "Durable") -> Iterator[None]:
    meta = click.get_current_context().meta
    meta[_CELL] = cell
    try:
        yield
    finally:
        del meta[_CELL]


def current_app() -> "Durable":
    """In the one cell that the command acts on."""
    ctx = click.get_current_context()
    cells = [ctx.meta[_CELL]] if _CELL in ctx.meta else current_cells()
    if len(cells) != 1:
        among = f"among {_some([cell.schema for cell in cells])}" if cells else "first"
        raise click.UsageError(
            f"`{ctx.info_name}` acts on one cell: choose it {among}, with --schema"
        )
    if _CELL not in ctx.meta:
        ctx.meta[SCHEMA_HINT] = partial(_other_schemas, cells[0])
    return cells[0]


def _some(schemas: list[str]) -> str:
    return ", ".join(schemas[:_MOST_NAMED]) + " and others" * (len(schemas) > _MOST_NAMED)


def _other_schemas(app: "Durable") -> str:
    """Migrating a misspelt or forgotten schema would only hide the mistake."""
    from durable.db.migrations import migrated_schemas

    with closing(app.database.new_pool(size=1)) as pool, pool.transaction() as conn:
        found = migrated_schemas(conn)
    if not found or app.schema in found:
        return ""
    return f". Or did you mean another --schema? There are tables in {_some(found)}"


@contextmanager
def connection() -> "Iterator[sa.Connection]":
    with current_app().database.pool.transaction() as conn:
        yield conn


def _import_app(spec: str) -> "Durable":
    if "://" in spec:
        raise Failure("a URL goes in --database-url or DURABLE_DATABASE_URL, not in an app's place")
    path, _, attribute = (part.strip() for part in spec.partition(":"))
    name = path.removeprefix("./").removesuffix(".py").replace("/", ".")
    if not all(part.isidentifier() for part in name.replace("-", "_").split(".")) or (
        attribute and not attribute.isidentifier()
    ):
        raise Failure(
            f"{spec!r} does not name an app: write a module under this folder, a colon and "
            "the variable that holds the Durable, like shop.tasks:app"
        )
    module = _import_module(name)
    from durable.app import Durable  # only now, so that the module's gevent patch comes first

    apps = {key: value for key, value in vars(module).items() if isinstance(value, Durable)}
    if not attribute and len(set(apps.values())) == 1:
        return next(iter(apps.values()))
    if isinstance(found := getattr(module, attribute, None), Durable):
        return found
    if not apps:
        raise Failure(
            f"{name} holds no Durable: name the module that makes one. In a Flask or Django "
            "project, run `flask durable` or `manage.py durable`"
        )
    choices = " or ".join(f"{name}:{key}" for key in apps)
    raise Failure(f"{spec} is not a Durable: use {choices}")


def _import_module(name: str) -> ModuleType:
    sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(name)
    except DurableError as error:
        frames = traceback.extract_tb(error.__traceback__)
        line = [frame for frame in frames if frame.name == "<module>"][-1]
        raise failure_of(error, f"{line.filename}, line {line.lineno}: ") from None
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise Failure(
                f"there is no module {name} in {os.getcwd()} or among the installed packages: "
                "run this from the project's folder, and name the app like shop.tasks:app"
            ) from None
        show_traceback(error)
        raise Failure(f"{name} could not be imported", Exit.REFUSED) from None
