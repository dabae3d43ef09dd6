"""One private server for each test process, and a database of its own for each test.

With DURABLE_TEST_CITUS_URL, that database is on Citus instead, and its schema is distributed.
"""

import gc
import itertools
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
import sqlalchemy as sa
from hypothesis import settings

from durable import Durable, Worker
from durable.db.compiled import STATEMENT_CACHE
from durable.db.urls import parse_url
from durable.local import LocalPostgres
from durable.runtime.application import Application
from durable.runtime.worker import worker
from durable.runtime.worker.cell_worker import Options
from durable.services import clock as database_clock
from durable.values.durations import duration
from durable.values.names import storable_text
from tests.citus import cluster as citus
from tests.citus.skipped import reason_to_skip
from tests.support.barriers import Gate
from tests.support.claims import Puppeteer
from tests.support.drivers import as_async
from tests.support.server import deadlocks_counted
from tests.support.shop import create_orders

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

_database_numbers = itertools.count()


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all that the tests have imported


def pytest_generate_tests(metafunc):
    marked = metafunc.definition.get_closest_marker
    if (both := marked("both_drivers")) and not marked("plain_only"):
        marks = [pytest.mark.slow] if both.kwargs.get("slow") else []
        metafunc.parametrize("driver", ["plain", pytest.param("async", marks=marks)], indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Each case costs a database, so `make test` takes only a test's first."""
    tests = defaultdict(list)
    for item in items:
        is_settled = item.get_closest_marker("slow") or item.get_closest_marker("every_case")
        if "url" in item.fixturenames and not is_settled:
            tests[item.path, item.originalname].append(item)
    for cases in tests.values():
        for case in cases[1:]:
            case.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def driver(request, monkeypatch):
    """In a test that is marked `both_drivers`, "async" turns each handler into an async one."""
    if (name := getattr(request, "param", "plain")) == "async":
        add_task = Application.add_task
        monkeypatch.setattr(Application, "add_task", lambda app, it: add_task(app, as_async(it)))
        # What a test says of a worker's threads then goes for its places on the loop.
        monkeypatch.setattr(worker, "Options", lambda *it: Options(it[0], it[1], it[1], *it[3:]))
    return name


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Some tests log a lone surrogate, which xdist cannot send."""
    report = yield
    report.sections = [(title, storable_text(text)) for title, text in report.sections]
    return report


@pytest.fixture(scope="session")
def postgres():
    """Shared, so a test that stops the server must start one of its own."""
    quick = {"fsync": "off", "full_page_writes": "off", "deadlock_timeout": "100ms", "jit": "off"}
    with (
        tempfile.TemporaryDirectory(prefix="durable-test-") as folder,
        LocalPostgres(folder, settings=quick | {"max_connections": "300"}) as server,
    ):
        yield server


@pytest.fixture(scope="session")
def template(postgres):
    with closing(Durable(postgres.create_database("migrated"))) as app:
        app.migrate()
    return "migrated"


@contextmanager
def _database(postgres, template):
    name = f"test_{next(_database_numbers)}"
    yield postgres.create_database(name, template)
    deadlocks = deadlocks_counted(postgres.url, name)
    postgres.drop_database(name)
    assert deadlocks == 0, "the server counted a deadlock"


@pytest.fixture(scope="session")
def cluster():
    """Citus, with the template "migrated"."""
    if not citus.URL:
        pytest.skip(f"{citus.VARIABLE} names no Citus cluster")
    cluster = citus.Cluster()
    try:
        cluster.create_template("migrated")
        yield cluster
    finally:
        cluster.drop_database("migrated")


@pytest.fixture
def url(request):
    """A migrated database. The test fails if a server counts a deadlock in it."""
    if citus.URL:
        if reason := reason_to_skip(request.node.nodeid):
            pytest.skip(f"not on Citus: {reason}")
        database = request.getfixturevalue("cluster").database("migrated")
    else:
        database = _database(*map(request.getfixturevalue, ("postgres", "template")))
    with database as url:
        yield url


@pytest.fixture
def empty_url(postgres):
    with _database(postgres, None) as url:
        yield url


@pytest.fixture
def engine(url):
    """A host's engine, apart from the app's."""
    engine = sa.create_engine(
        parse_url(url), max_overflow=30, execution_options={"compiled_cache": STATEMENT_CACHE}
    )
    yield engine
    engine.dispose()


@pytest.fixture
def app(url):
    with closing(Durable(url)) as app:
        yield app


class Clock:
    def __init__(self, engine):
        self._engine = engine

    def now(self):
        with self._engine.begin() as conn:
            return database_clock.now(conn)

    def advance(self, by):
        with self._engine.begin() as conn:
            database_clock.advance(conn, duration(by, "by"))

    def move_to(self, moment):
        with self._engine.begin() as conn:
            database_clock.advance(conn, moment - database_clock.now(conn))


@pytest.fixture
def clock(engine):
    return Clock(engine)


@pytest.fixture
def drain(app):
    """Run a new worker until nothing is due. It takes `Worker`'s options."""
    return lambda **options: Worker(app, **options).drain()


@pytest.fixture
def start_worker(app):
    """Start a background worker, of `app` unless another is given, until the test ends."""
    started = []

    def start(of=app, **options):
        options = {"poll_interval": "50ms", "shutdown_timeout": "2s"} | options
        started.append(Worker(of, **options).start())
        return started[-1]

    yield start
    for each in started:
        each.stop()


@pytest.fixture
def gate():
    gate = Gate()
    yield gate
    gate.open()


@pytest.fixture
def threads():
    with ThreadPoolExecutor(32) as pool:
        yield pool


@pytest.fixture
def orders(engine):
    """Creates a host's table. Call it for the committed state of each order."""
    return create_orders(engine)


@pytest.fixture
def puppeteer(engine):
    return Puppeteer(engine)
