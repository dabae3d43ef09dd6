"""Binds `app` to Django's settings, connections and migrations."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from django.apps import AppConfig
from django.conf import settings
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, ProgrammingError, connections, transaction
from django.db.backends.base.base import NO_DB_ALIAS, BaseDatabaseWrapper
from django.db.backends.signals import connection_created
from django.db.models.signals import post_migrate, pre_migrate
from django.utils.module_loading import autodiscover_modules, import_string
from sqlalchemy import Connection

from durable.db.database import Database
from durable.db.schemas import Schemas
from durable.errors import ConfigurationError
from durable.integrations.django import app, asgi, async_orm
from durable.integrations.django import transactions as orm
from durable.integrations.django.connections import DjangoTransactions, engine_like
from durable.runtime.replay import hosts
from durable.values.durations import optional_duration

DEFAULTS: dict[str, Any] = {
    "DATABASE": DEFAULT_DB_ALIAS,
    "SCHEMA": None,
    "SCHEMAS": None,
    "EVENT_RETENTION": None,
    "DEAD_LETTER": None,
    "SECRET_KEYS": None,
    "DISCOVER": ["tasks"],
}


class DurableConfig(AppConfig):
    name = "durable.integrations.django"
    label = "durable"

    def ready(self) -> None:
        options = _options()
        self.alias = alias = options["DATABASE"]
        self.transactions = DjangoTransactions(alias)
        app.close()  # tests may ready an app again
        schemas = Schemas(options["SCHEMA"], _listed(options["SCHEMAS"]))
        app.database = Database(lambda: engine_like(alias), schemas)
        app.event_retention = optional_duration(options["EVENT_RETENTION"], "EVENT_RETENTION")
        app.ambient = self.transactions
        app.dead_letter = options["DEAD_LETTER"]
        app.use_keys(options["SECRET_KEYS"], "DURABLE['SECRET_KEYS']")
        host = orm.DjangoOrm(self.transactions)
        app.hooks.step_transaction = host.for_step
        if app.hooks.orm is None:
            anywhere = async_orm.AnyOrm(host)
            hosts.watch(app, anywhere)
            app.hooks.around_run.insert(0, anywhere.around_run)
            app.hooks.around_thread.append(anywhere.for_steps)
            app.hooks.run_async, app.hooks.block_on = asgi.run_async, asgi.block_on
            app.hooks.thread_ended.append(connections.close_all)
        # Before Django's migrations, so that a data migration can invoke tasks.
        pre_migrate.connect(self._migrate, sender=self)
        post_migrate.connect(self._migrate_the_rest, sender=self)
        connection_created.connect(_let_go_of_database)
        connection_created.connect(orm.connection_created)
        checks.register(_check_database)
        _load_task_backends()
        autodiscover_modules(*options["DISCOVER"])

    def _migrate(self, using: str, verbosity: int, stdout: Any = None, **_: Any) -> None:
        if using == self.alias:
            schemas = app.schemas
            try:
                with transaction.atomic(using):
                    names = schemas.names()
            except ProgrammingError:  # the table that lists them has yet to be migrated
                names = [schemas.default] if schemas.default else []
            self._upgrade(names, stdout if verbosity else None)

    def _migrate_the_rest(self, using: str, verbosity: int, stdout: Any = None, **_: Any) -> None:
        if using == self.alias and app.schemas.may_change:
            with suppress(ProgrammingError):  # only some of the project's apps were migrated
                self._upgrade(app.schemas.names(), stdout if verbosity else None)

    def _upgrade(self, schemas: list[str], stdout: Any) -> None:
        from durable.db import migrations  # Alembic is slow to import

        @contextmanager
        def begin() -> Iterator[Connection]:
            with transaction.atomic(self.alias), self.transactions.borrowed() as conn:
                yield conn

        def upgrade(schema: str) -> list[str]:
            if transaction.get_autocommit(self.alias):
                report = stdout and (lambda line: stdout.write(f"{line}\n"))
                applied = migrations.upgrade_alone(app.using(schema).database, report, begin)
            else:
                with begin() as conn:
                    applied = migrations.upgrade(conn, schema=schema)
            if applied and stdout:
                where = "" if app.schemas.only else f' to schema "{schema}"'
                stdout.write(f"Applied durable's revisions {', '.join(applied)}{where}.\n")
            return applied

        migrations.upgrade_each(schemas, upgrade)


def _listed(schemas: Any) -> Any:
    """Settings cannot import models, so a function may be given by its dotted path."""
    if isinstance(schemas, str) and "." in schemas:
        return lambda: import_string(schemas)()
    return schemas


def _options() -> dict[str, Any]:
    given = {name.upper(): value for name, value in getattr(settings, "DURABLE", {}).items()}
    if unknown := given.keys() - DEFAULTS.keys():
        raise ImproperlyConfigured(
            f'settings.DURABLE has no option "{min(unknown)}": use {", ".join(DEFAULTS)}'
        )
    options = DEFAULTS | given
    if options["DATABASE"] not in connections:
        raise ImproperlyConfigured(
            f"DURABLE['DATABASE'] is {options['DATABASE']!r}, which settings.DATABASES lacks: "
            f"use {', '.join(connections)}"
        )
    if isinstance(options["DISCOVER"], str):
        options["DISCOVER"] = [options["DISCOVER"]]
    return options


def _check_database(**_: Any) -> list[checks.CheckMessage]:
    try:
        engine_like(_options()["DATABASE"])  # it does not connect
    except ConfigurationError as error:
        return [checks.Error(str(error), id="durable.E001")]
    return []


def _let_go_of_database(connection: BaseDatabaseWrapper, **_: Any) -> None:
    """Django opens this connection to create, copy or drop a test database. Ours would block it."""
    if connection.alias == NO_DB_ALIAS:
        app.close()


def _load_task_backends() -> None:
    """Django makes backends on first use, and a worker must know ours before it starts."""
    ours = [
        alias
        for alias, params in getattr(settings, "TASKS", {}).items()
        if params.get("BACKEND", "").startswith(DurableConfig.name)
    ]
    if ours:
        from durable.integrations.django.backend import tasks  # on Django 5, an extra package

        for alias in ours:
            tasks.task_backends[alias]
