"""A Flask extension.

durable = FlaskDurable()

def create_app():
    app = Flask(__name__)
    db.init_app(app)
    durable.init_app(app)
    return app
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import click
import sqlalchemy as sa
from flask import Flask, current_app, g, has_app_context
from flask.cli import ScriptInfo

from durable import cli
from durable.app import Durable
from durable.db import urls
from durable.db.database import Database
from durable.db.schemas import GivenSchemas, Schemas
from durable.errors import ConfigurationError
from durable.integrations.flask.session import RunSession
from durable.runtime.replay import hosts
from durable.tasks import TaskRef
from durable.values.durations import Duration
from durable.values.encoding.keys import KEYS_VARIABLE, GivenKeys, Keys

if TYPE_CHECKING:
    from flask_sqlalchemy import SQLAlchemy

__all__ = ["FlaskDurable"]

_EXTENSION, _DATABASE, _KEYS = "durable", "durable.database", "durable.keys"  # in `app.extensions`
_SCHEMAS = "DURABLE_SCHEMAS"


class FlaskDurable(Durable):
    """A `Durable` for Flask. Handlers run in an app context, and `flask durable` is added.

    It uses Flask-SQLAlchemy's default engine, or without that the app's DURABLE_DATABASE_URL. The
    app is the current one, or outside an app context the last that was given to `init_app`. The
    options are those of `Durable`. Without `secret_keys`, the app's DURABLE_SECRET_KEYS is used,
    and without `schemas`, its DURABLE_SCHEMAS.
    """

    def __init__(
        self,
        app: Flask | None = None,
        *,
        schema: str | None = None,
        schemas: GivenSchemas = None,
        event_retention: Duration | None = None,
        dead_letter: TaskRef | None = None,
        secret_keys: GivenKeys = None,
    ) -> None:
        super().__init__(
            _not_initialised,
            schema=schema,
            schemas=schemas,
            event_retention=event_retention,
            dead_letter=dead_letter,
            secret_keys=secret_keys,
        )
        self._has_own_keys = secret_keys is not None
        self._schema, self._listed = (
            schema,
            schemas if callable(schemas) or schemas is None else self._home.schemas.names(),
        )
        self._latest: Flask | None = None
        if app is not None:
            self.init_app(app)

    def init_app(self, app: Flask) -> None:
        """Set up a Flask app. It does not connect, and may come before or after `db.init_app`."""
        if _EXTENSION in app.extensions:
            raise ConfigurationError(f"durable is already set up on {app!r}: call init_app once")
        self._keys_of(app)  # refuses a malformed one
        listed = app.config.get(_SCHEMAS) if self._listed is None else self._listed
        schemas = Schemas(self._schema, partial(_list, app, listed) if callable(listed) else listed)
        app.extensions[_EXTENSION] = self
        app.extensions[_DATABASE] = Database(partial(_source, app), schemas)
        app.cli.add_command(_Commands(self), "durable")
        self._latest = app

    @property
    def home(self) -> Database:
        """The current Flask app's database."""
        if (app := self._flask_app()) is None:
            return self._home
        database: Database = app.extensions[_DATABASE]
        return database

    def _move_to(self, database: Database) -> None:
        raise ConfigurationError(
            "FlaskDurable uses its Flask app's database: give the URL to your app factory"
        )

    @property
    def keys(self) -> Keys:
        """The current Flask app's, if its configuration has any."""
        return self._keys if (app := self._flask_app()) is None else self._keys_of(app)

    def _keys_of(self, app: Flask) -> Keys:
        if self._has_own_keys or (given := app.config.get(KEYS_VARIABLE)) is None:
            return self._keys
        if _KEYS not in app.extensions:
            app.extensions[_KEYS] = Keys(given, KEYS_VARIABLE)
        keys: Keys = app.extensions[_KEYS]
        return keys

    def for_worker(self) -> "FlaskDurable":
        """This extension, pinned to the current Flask app for a worker's threads."""
        if (app := self._flask_app()) is None:
            return self
        pinned = self._pinned_to(app)
        hooks = pinned.hooks
        if db := app.extensions.get("sqlalchemy"):
            session = RunSession(db)
            hosts.watch(pinned, session)
            hooks.around_run.insert(0, session.start)
            hooks.around_thread.append(session.for_threads)
            hooks.keyed_call_returned.append(session.refresh)
            hooks.step_transaction = lambda guard: session.for_step(pinned.home.engine, guard)
        hooks.around_run.insert(0, lambda ctx: _app_context(app))
        hooks.around_thread.insert(0, lambda: partial(_context_of_a_thread, app, dict(vars(g))))
        return pinned

    def _pinned_to(self, app: Flask) -> "FlaskDurable":
        """A twin with the same tasks, for threads that have no context to tell them the app."""
        pinned = self.twin()
        pinned._latest = app
        return pinned

    def _flask_app(self) -> Flask | None:
        # Another Flask app may be calling, such as the dashboard. Twins share their tasks.
        owner = current_app.extensions.get(_EXTENSION) if has_app_context() else None
        if owner and owner.tasks is self.tasks:
            return current_app._get_current_object()  # type: ignore[attr-defined, no-any-return]
        return self._latest


def _not_initialised() -> sa.URL:
    raise ConfigurationError("durable is not set up on a Flask app: call its init_app(app)")


def _source(app: Flask) -> sa.Engine | sa.URL | str:
    db: SQLAlchemy | None = app.extensions.get("sqlalchemy")
    if db is None:
        return app.config.get(urls.URL_VARIABLE) or urls.url_from_environment()
    with _within(app):
        return db.engine


def _list(app: Flask, schemas: Callable[[], Iterable[str]]) -> Iterable[str]:
    with _within(app):
        return given if isinstance(given := schemas(), str) else list(given)


def _within(app: Flask) -> AbstractContextManager[object]:
    # Leaving a context runs teardown functions, which may be what is calling us.
    return nullcontext() if has_app_context() and current_app == app else app.app_context()


@contextmanager
def _app_context(app: Flask) -> Iterator[None]:
    context = app.app_context()
    context.push()
    try:
        yield
    except BaseException as error:
        # A suspension is no error, and teardown functions should not report it as one.
        context.pop(error if isinstance(error, Exception) else None)
        raise
    context.pop(None)


@contextmanager
def _context_of_a_thread(app: Flask, handlers_g: dict[str, Any]) -> Iterator[None]:
    """Its `g` has the handler's values, such as a tenant, but it opens connections of its own."""
    lent = {name: value for name, value in handlers_g.items() if not hasattr(value, "close")}
    with _app_context(app):
        vars(g).update(lent)
        try:
            yield
        finally:  # they are the handler's, so this context's teardown must leave them alone
            for name in [name for name, value in lent.items() if g.get(name) is value]:
                g.pop(name, None)


class _Commands(click.Command):
    """Hands `flask durable ...` over to durable's own command line."""

    def __init__(self, extension: FlaskDurable) -> None:
        super().__init__("durable", help="Run workers, and inspect and steer executions.")
        self._extension = extension

    def make_context(
        self, info_name: str | None, args: list[str], parent: Any = None, **extra: Any
    ) -> click.Context:
        app = parent.ensure_object(ScriptInfo).load_app()
        host = cli.Host(lambda: self._extension._pinned_to(app))
        return cli.main.make_context(info_name, args, parent, **extra | {"obj": host})
