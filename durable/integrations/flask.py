"""A Flask extension.

durable = FlaskDurable()

def create_app():
    app = Flask(__name__)
    db.init_app(app)
    durable.init_app(app)
    return app
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import click
import sqlalchemy as sa
from flask import Flask, current_app, has_app_context
from flask.cli import ScriptInfo
from sqlalchemy.orm import Session

from durable import cli
from durable.app import Durable
from durable.db import urls
from durable.db.database import Database
from durable.db.steps import step_transaction
from durable.errors import ConfigurationError, UsageError
from durable.models import SCHEMA
from durable.runtime.application import StepTransaction
from durable.runtime.context import Context
from durable.services.joining import has_written
from durable.values.durations import Duration

if TYPE_CHECKING:
    from flask_sqlalchemy import SQLAlchemy

__all__ = ["FlaskDurable"]

_EXTENSION, _DATABASE = "durable", "durable.database"  # keys in `app.extensions`


class FlaskDurable(Durable):
    """A Durable on the current Flask app's database; outside its apps, on the latest one's.

    That is Flask-SQLAlchemy's default engine, or without it the app's DURABLE_DATABASE_URL.
    """

    _unbound: Database

    def __init__(
        self,
        app: Flask | None = None,
        *,
        schema: str = SCHEMA,
        event_retention: Duration | None = None,
    ) -> None:
        super().__init__(_not_initialised, schema=schema, event_retention=event_retention)
        self._latest: Flask | None = None
        self.step_transaction = self._step_transaction
        if app is not None:
            self.init_app(app)

    def init_app(self, app: Flask) -> None:
        """It does not connect, and may come before or after `db.init_app`."""
        if _EXTENSION in app.extensions:
            raise ConfigurationError(f"durable is already set up on {app!r}: call init_app once")
        app.extensions[_EXTENSION] = self
        app.extensions[_DATABASE] = Database(partial(_source, app), self._unbound.schema)
        app.cli.add_command(_Commands(self), "durable")
        self._latest = app

    @property
    def database(self) -> Database:
        if (app := self._flask_app()) is None:
            return self._unbound
        database: Database = app.extensions[_DATABASE]
        return database

    @database.setter
    def database(self, database: Database) -> None:
        if "_unbound" in vars(self):
            raise ConfigurationError(
                "FlaskDurable uses its Flask app's database: give the URL to your app factory"
            )
        self._unbound = database

    def for_worker(self) -> "FlaskDurable":
        if (app := self._flask_app()) is None:
            return self
        pinned = self._pinned_to(app)
        pinned.middlewares = [partial(_in_app_context, app), *self.middlewares]
        if db := app.extensions.get("sqlalchemy"):
            pinned.step_wrappers = [partial(_undoing_a_failed_step, db), *self.step_wrappers]
        return pinned

    def _pinned_to(self, app: Flask) -> "FlaskDurable":
        """A twin with the same tasks, for threads that have no context to tell them the app."""
        pinned = copy.copy(self)
        pinned._latest = app
        return pinned

    def _flask_app(self) -> Flask | None:
        # Another Flask app may be calling, such as the dashboard. Twins share their tasks.
        owner = current_app.extensions.get(_EXTENSION) if has_app_context() else None
        if owner and owner.tasks is self.tasks:
            return current_app._get_current_object()  # type: ignore[attr-defined, no-any-return]
        return self._latest

    def _step_transaction(self) -> StepTransaction:
        db: SQLAlchemy | None = current_app.extensions.get("sqlalchemy")
        if db is None:
            return step_transaction(self.database.engine)
        _release_connection(db.session())
        return step_transaction(self.database.engine, partial(_held_to, db.session()))


def _not_initialised() -> sa.URL:
    raise ConfigurationError("durable is not set up on a Flask app: call its init_app(app)")


def _source(app: Flask) -> sa.Engine | sa.URL | str:
    db: SQLAlchemy | None = app.extensions.get("sqlalchemy")
    if db is None:
        return app.config.get(urls.URL_VARIABLE) or urls.url_from_environment()
    # Leaving a context runs teardown functions, which may be what is calling us.
    with nullcontext() if has_app_context() and current_app == app else app.app_context():
        return db.engine


def _in_app_context(app: Flask, ctx: Context, call_next: Callable[[], Any]) -> Any:
    context = app.app_context()
    context.push()
    try:
        result = call_next()
    except BaseException as error:
        # A suspension is no error, and teardown functions should not report it as one.
        context.pop(error if isinstance(error, Exception) else None)
        raise
    context.pop(None)
    return result


@contextmanager
def _undoing_a_failed_step(db: "SQLAlchemy", ctx: Context, key: str) -> Iterator[None]:
    """Or a later step's commit would take the failed one's half-made writes along."""
    try:
        yield
    except Exception:
        db.session.rollback()
        raise


def _release_connection(session: Session) -> None:
    """A handler that has read must not hold one pooled connection while it waits for another."""
    session.flush()
    if session.in_transaction() and has_written(session):
        raise UsageError(
            "db.session holds uncommitted writes from before this ctx.transaction, which a "
            "replay would lose or repeat: make them inside a ctx.transaction"
        )
    session.rollback()


@contextmanager
def _held_to(session: Session, conn: sa.Connection) -> Iterator[Session]:
    """Make `db.session` itself the step's, so that `Model.query` and loaded objects join in."""
    choose, mode = session.get_bind, session.join_transaction_mode

    def get_bind(*args: Any, **kwargs: Any) -> sa.Engine | sa.Connection:
        bind = choose(*args, **kwargs)
        return conn if bind is conn.engine else bind

    vars(session).update(get_bind=get_bind, join_transaction_mode="create_savepoint")
    try:
        yield session
    finally:
        del vars(session)["get_bind"]
        session.join_transaction_mode = mode
        session.rollback()
        session.expire_all()  # what it has "committed" may yet be rolled back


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
