import tempfile
from contextlib import closing
from functools import partial

import pytest

from durable.local import LocalPostgres
from tests.faults import shop as shops
from tests.faults.processes import Journal, WorkerProcess
from tests.faults.proxy import Proxy


@pytest.fixture
def journal(tmp_path):
    return Journal(tmp_path / "journal")


@pytest.fixture
def shop(url, journal):
    """The app that `spawn`'s workers serve. In this process it pauses nowhere."""
    with closing(shops.build(url, journal)) as app:
        shops.metadata.create_all(app.database.engine)
        yield app


@pytest.fixture
def spawn(url, shop, journal, tmp_path):
    """Start a worker process, which pauses at the named points until the journal says "go"."""
    spawned = []

    def start(*pauses, build=shops.build, via=url, **options):
        log = tmp_path / f"worker-{len(spawned)}.log"
        options = {"poll_interval": "50ms"} | options
        spawned.append(WorkerProcess(partial(build, via, journal, pauses), log, **options))
        return spawned[-1]

    yield start
    for worker in spawned:
        worker.kill()
        print(worker.log.read_text())


@pytest.fixture
def own_server():
    """One that the test may stop or configure."""
    with (
        tempfile.TemporaryDirectory(prefix="durable-test-") as folder,
        LocalPostgres(folder, settings={"fsync": "off"}) as server,
    ):
        yield server


@pytest.fixture
def proxy(url):
    with Proxy(url) as proxy:
        yield proxy
