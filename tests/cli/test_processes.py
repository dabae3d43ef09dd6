"""The commands that keep running, as real processes."""

import os
import re
import signal
import tempfile
from contextlib import closing
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest
import sqlalchemy as sa

from durable import Durable, services
from tests.support.barriers import blocked_by, eventually

SHOP = """
    import os, threading
    from concurrent.futures import ThreadPoolExecutor
    import sqlalchemy as sa
    from durable import Durable, PermanentError

    app = Durable()

    def pass_door():
        with app.database.engine.begin() as conn:
            conn.execute(sa.text("SELECT pg_advisory_xact_lock_shared(1)"))
        return os.getpid()

    @app.task
    def work(ctx):
        return ctx.step("door", pass_door)

    @app.task
    def shout(ctx, text):
        ctx.logger.warning("heard %s", text)
        raise PermanentError(text)

    @app.task
    def hang(ctx):
        future = ThreadPoolExecutor().submit(threading.Event().wait)
        ctx.logger.warning("hanging")
        future.result()
"""


@pytest.fixture(autouse=True)
def shop(project):
    project("shop", SHOP)


@pytest.fixture
def pids(engine):
    def live():
        with engine.connect() as conn:
            return {each.pid for each in services.list_workers(conn) if each.alive}

    return live


class Door:
    """Holds `work` inside its step."""

    def __init__(self, conn):
        self._conn = conn
        self._pid = conn.scalar(sa.text("SELECT pg_backend_pid() FROM pg_advisory_xact_lock(1)"))

    def await_arrival(self, count):
        eventually(lambda: len(blocked_by(self._conn.engine, self._pid)) == count)

    def open(self):
        self._conn.rollback()


@pytest.fixture
def door(engine):
    with engine.connect() as conn:
        yield Door(conn)


def test_a_worker_logs_inertly_and_exits_on_sigterm_even_over_a_stuck_thread(app, spawn):
    app.invoke("shout", "\x1b[2J\n2040-01-01T00:00:00Z INFO forged")
    stuck = app.invoke("hang")
    worker = spawn("worker", "shop:app", "--shutdown-timeout", "0")
    worker.says("hanging")
    worker.says("Traceback")
    worker.process.terminate()
    assert worker.exit_code() == 0
    assert app.get_execution(stuck).status == "pending"
    assert r"heard \x1b[2J\n2040" in worker.output
    assert "\x1b" not in worker.output
    assert not re.search("^2040", worker.output, re.MULTILINE)


@pytest.mark.slow
def test_a_signal_ends_a_drain_with_its_work_handed_back(app, spawn, door):
    handle = app.invoke("work")
    worker = spawn("worker", "shop:app", "--drain", "--shutdown-timeout", "0")
    door.await_arrival(1)
    worker.process.terminate()
    assert worker.exit_code() == 0
    assert app.get_execution(handle).status == "pending"


@pytest.mark.slow
def test_a_worker_that_cannot_restart_is_tried_ever_less_often(app, project, spawn, pids):
    supervisor = spawn("worker", "shop:app", "-p", 1, "--lease", "1h")
    [first] = eventually(pids)
    project("shop", "1 / 0")
    os.kill(first, signal.SIGTERM)
    supervisor.says("starting another in 0.5 s")
    assert "ZeroDivisionError" in supervisor.output
    project("shop", SHOP)
    assert app.invoke("work").result("30s") != first


@pytest.mark.slow
def test_a_killed_worker_is_replaced_and_ctrl_c_lets_steps_finish(app, spawn, pids, door):
    supervisor = spawn("worker", "shop:app", "--processes", 2, "--concurrency", 1, "--lease", "1h")
    eventually(lambda: len(pids()) == 2)
    os.kill(killed := min(pids()), signal.SIGKILL)
    supervisor.says(f"worker {killed} was ended by signal 9")
    handles = app.invoke_many("work", [None, None])
    door.await_arrival(2)

    os.killpg(supervisor.process.pid, signal.SIGINT)
    supervisor.says("stopping")
    door.open()
    assert supervisor.exit_code() == 0
    assert len({app.get_execution(each).steps[0].result for each in handles} - {killed}) == 2
    assert pids() == set()


def test_a_second_signal_ends_every_worker_at_once(app, spawn, pids, door):
    app.invoke("work")
    supervisor = spawn("worker", "shop:app", "-p", 2, "--shutdown-timeout", "1h")
    door.await_arrival(1)
    supervisor.process.terminate()
    supervisor.says("stopping")
    supervisor.process.terminate()
    assert supervisor.exit_code() == 128 + signal.SIGTERM
    with pytest.raises(ProcessLookupError):
        os.killpg(supervisor.process.pid, 0)


@pytest.mark.slow
def test_a_hosts_workers_stop_when_their_supervisor_is_killed(project, spawn, pids):
    project(
        "manage",
        """
        from durable.cli import Host, main
        from shop import app
        app.queue_stats()
        main(obj=Host(lambda: app))
        """,
    )
    supervisor = spawn("worker", "-p", 2, "--lease", "1h", program=["manage.py"])
    eventually(lambda: len(pids()) == 2)
    supervisor.process.kill()
    eventually(lambda: not pids())


def test_a_mistake_is_told_once_and_not_restarted(spawn):
    supervisor = spawn("worker", "shop:ap", "-p", 3)
    assert supervisor.exit_code() == 2
    assert supervisor.output == "Error: shop:ap is not a Durable: use shop:app\n"


def page(said):
    said.says("Dashboard: ")
    [address] = re.findall(r"Dashboard: (http://127\.0\.0\.1:\d+/\?token=\S+)", said.output)
    with build_opener(ProxyHandler({})).open(address) as response:
        return response.read().decode()


def test_the_dashboard_serves_until_a_signal(app, spawn):
    app.invoke("work", queue="parcels")
    dashboard = spawn("dashboard", "--port", 0)
    assert "parcels" in page(dashboard)
    dashboard.process.send_signal(signal.SIGINT)
    assert dashboard.exit_code() == 0


@pytest.mark.slow
def test_dev_runs_everything_locally_follows_the_code_and_leaves_no_server(
    app, url, project, spawn
):
    with tempfile.TemporaryDirectory() as folder:
        dev = spawn("dev", "shop:app", "--folder", folder, "--port", 0)
        dev.says("serves")
        assert "default" in page(dev)
        [local] = re.findall("DURABLE_DATABASE_URL='(.*)'", dev.output)
        with closing(Durable(local)) as other_terminal:
            first = other_terminal.invoke("work").result("30s")
            project("shop", "def broken(:")
            dev.says("waiting for the code to change")
            assert "SyntaxError" in dev.output
            project("shop", SHOP.replace("def work", "def rework"))
            assert other_terminal.invoke("rework").result("30s") != first
        dev.process.send_signal(signal.SIGHUP)
        assert dev.exit_code() == 0
        assert not Path(folder, "data", "postmaster.pid").exists()

        project("elsewhere", SHOP.replace("Durable()", f"Durable({url!r})"))
        refused = spawn("dev", "elsewhere:app", "--folder", folder)
        assert refused.exit_code() == 2
        assert "a database of its own" in refused.output
        assert not Path(folder, "data", "postmaster.pid").exists()
    assert app.queue_stats() == {}


@pytest.mark.slow
def test_the_demo_finishes_a_killed_workers_orders(spawn):
    demo = spawn("demo")
    assert demo.process.wait(100) == 0, demo.output
    assert len(re.findall(r"\d+ +A +A +A, then B +B +completed", demo.output)) == 3
    assert "6 of 6 orders completed" in demo.output
    assert "0 ran again" in demo.output
    with pytest.raises(ProcessLookupError):
        os.killpg(demo.process.pid, 0)
