"""The pytest plugin. pytest loads it everywhere, so it imports nothing until a fixture is used."""

from __future__ import annotations

import os
import pkgutil
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from durable.app import Durable
    from durable.testing.harness import Clock

SERVER_VARIABLE = "DURABLE_TEST_SERVER_URL"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("durable_app", "the Durable that the durable_* fixtures use, as module:name")
    parser.addini("durable_schemas", "the cells that its tests have, if not the app's", "args")


@pytest.fixture(scope="session")
def durable_server_url() -> Iterator[str]:
    """A PostgreSQL server: DURABLE_TEST_SERVER_URL's, or else a private one."""
    from durable.testing.databases import private_server

    if given := os.environ.get(SERVER_VARIABLE, "").strip():
        yield given
    else:
        with private_server() as url:
            yield url


@pytest.fixture(scope="session")
def _durable_template_url(durable_server_url: str, pytestconfig: pytest.Config) -> Iterator[str]:
    from durable.app import Durable
    from durable.models import SCHEMA
    from durable.testing.databases import scratch_database

    with scratch_database(durable_server_url) as url:
        with closing(Durable(url, schema=SCHEMA, schemas=_cells(pytestconfig))) as app:
            app.migrate()
        yield url


@pytest.fixture
def durable_url(durable_server_url: str, _durable_template_url: str) -> Iterator[str]:
    """The SQLAlchemy URL of a migrated database that only this test uses."""
    from durable.testing.databases import scratch_database

    with scratch_database(durable_server_url, _durable_template_url) as url:
        yield url


@pytest.fixture
def durable_app(request: pytest.FixtureRequest) -> Iterator[Durable]:
    """The app that the `durable_app` setting names, on this test's database."""
    from durable.db.database import Database
    from durable.db.schemas import Schemas
    from durable.models import SCHEMA
    from durable.testing.harness import reset

    app = _app_at(request.config.getini("durable_app").strip())
    if app.ambient:
        _require_djangos_test_database(request)
        reset(app)  # an earlier test may have invoked without this fixture
        yield app
        reset(app)
        return
    real = app.home
    listed = _cells(request.config)
    schemas = Schemas(real.schemas.default, listed) if listed else real.schemas
    app.database = Database(request.getfixturevalue("durable_url"), schemas)
    try:
        for schema in set(schemas.names()) - {SCHEMA, *listed}:
            app.using(schema).migrate()
        yield app
    finally:
        app.close()
        app.database = real


@pytest.fixture
def durable_clock(durable_app: Durable) -> Clock:
    """The database's clock: `now()`, `advance("30m")` and `move_to(moment)`."""
    from durable.testing.harness import Clock

    return Clock(durable_app)


@pytest.fixture
def durable_drain(durable_app: Durable) -> Callable[..., None]:
    """Runs a worker until nothing is due. It takes the options of `durable.testing.drain`."""
    from durable.testing.harness import drain

    return partial(drain, durable_app)


@pytest.fixture
def durable_adrain(durable_app: Durable) -> Callable[..., Awaitable[None]]:
    """As `durable_drain`, to be awaited. Async handlers run on the test's own event loop."""
    from durable.testing.harness import adrain

    return partial(adrain, durable_app)


@pytest.fixture
def durable_session(durable_app: Durable) -> Iterator[Session]:
    """A Session on this test's database, to which the factories save: in its first cell."""
    from sqlalchemy.orm import Session

    from durable.testing.factories import saving_to

    engine = durable_app.home.engine
    if cells := durable_app.cells():
        engine = engine.execution_options(**cells[0].execution_options)
    with Session(engine, expire_on_commit=False) as session, saving_to(session):
        yield session


def _cells(config: pytest.Config) -> list[str]:
    return " ".join(config.getini("durable_schemas")).replace(",", " ").split()


def _app_at(path: str) -> Durable:
    from durable.app import Durable

    if not path:
        pytest.fail(
            'name your app in pytest\'s settings, like durable_app = "shop.tasks:app", '
            "or define a durable_app fixture",
            pytrace=False,
        )
    if not isinstance(app := pkgutil.resolve_name(path), Durable):
        pytest.fail(
            f'durable_app = "{path}" names a {type(app).__name__}, not a Durable: '
            'write it like "shop.tasks:app"',
            pytrace=False,
        )
    return app


def _require_djangos_test_database(request: pytest.FixtureRequest) -> None:
    # Asking for it only now would not do: pytest-django decides at collection whether to make a
    # test database, and without one we would empty the real one.
    mark = request.node.get_closest_marker("django_db")
    is_marked = mark and mark.kwargs.get("transaction", any(mark.args[:1]))
    if not is_marked and not {"transactional_db", "live_server"} & set(request.fixturenames):
        pytest.fail(
            "workers see only what is committed: install pytest-django, and mark this test "
            "with @pytest.mark.django_db(transaction=True)",
            pytrace=False,
        )
    request.getfixturevalue("transactional_db")
