"""Django's ORM in steps that run on other threads, or as coroutines."""

from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from asgiref.sync import async_to_sync
from django import db
from django.db import connections

_SESSION_SETTINGS = """
    SELECT name, setting FROM pg_settings WHERE source = 'session' AND name <> 'TimeZone'
    UNION ALL SELECT 'role', current_setting('role') WHERE current_setting('role') <> 'none'
"""
# By alias, what the run has set on its own connection, such as a tenant's search_path.
_inherited: ContextVar[dict[str, list[tuple[str, str]]] | None] = ContextVar(
    "durable_settings", default=None
)


def run_async(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """The async ORM then works on this thread, and so on its connection and in its transaction."""

    async def awaited() -> Any:
        return await coroutine

    return async_to_sync(awaited)()


def for_threads() -> Callable[[], AbstractContextManager[None]]:
    settings = dict(_inherited.get() or {})
    for each in _on_postgres():
        with each.cursor() as cursor:
            cursor.execute(_SESSION_SETTINGS)
            settings[each.alias] = cursor.fetchall()

    @contextmanager
    def inheriting() -> Iterator[None]:
        _inherited.set(settings)
        try:
            yield
        finally:
            for each in _on_postgres():  # or a pool would lend them on
                with suppress(db.Error), each.cursor() as cursor:
                    for name, _ in reversed(settings.get(each.alias, ())):
                        cursor.execute("SELECT set_config(%s, NULL, false)", [name])

    return inheriting


def connection_created(connection: Any, **_: Any) -> None:
    for setting in (_inherited.get() or {}).get(connection.alias, ()):
        connection.connection.execute("SELECT set_config(%s, %s, false)", setting)


def _on_postgres() -> list[Any]:
    opened = connections.all(initialized_only=True)
    return [each for each in opened if each.connection is not None and each.vendor == "postgresql"]
