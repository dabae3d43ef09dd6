"""What the supervisor does about workers that freeze, crash, grow or stall."""

import os
import re
import signal
import subprocess
import sys
from http.client import HTTPConnection
from pathlib import Path

import pytest
import sqlalchemy as sa

from durable import ExecutionFailed
from durable.cli.commands.worker import size
from tests.faults.proxy import Proxy
from tests.support.barriers import eventually

SHOP = """
    import os, re, subprocess, sys, time
    from pathlib import Path
    from durable import Durable, Retry
    from durable.runtime.worker import stalls

    app = Durable(os.environ.get("SHOP_URL"))
    stalls.STUCK_AFTER = float(os.environ.get("STUCK_AFTER", 300))
    ONCE, hoard = Retry(attempts=1), []

    def await_file(name):
        while not os.path.exists(name):
            time.sleep(0.02)
        return os.getpid()

    def backtrack():
        re.match("(a+)+$", "a" * 99 + "b")

    @app.task(timeout="1s", retry=Retry(attempts=2, delay=0))
    def parse(ctx):
        backtrack()

    @app.task(retry=ONCE)
    def freeze(ctx):
        Path("frozen").touch()
        backtrack()

    @app.task(timeout="300ms", retry=ONCE)
    def spin(ctx):
        while True:
            pass

    @app.task(retry=ONCE)
    def wait(ctx, name):
        return ctx.step("file", lambda: Path(f"{name}.{os.getpid()}").touch() or await_file(name))

    @app.task(timeout="1h", retry=ONCE)
    def timed_wait(ctx, name):
        return ctx.step("file", await_file, name)

    @app.task
    def grow(ctx, megabytes=0):
        hoard.append(b"x" * megabytes * 2**20)
        return ctx.step("pid", os.getpid)

    @app.task
    def bloat(ctx):
        hoard.append(b"x" * 250 * 2**20)
        Path(f"go.{os.getpid()}").touch()
        await_file("go")
        return [ctx.step(key, os.getpid) for key in "ab"]

    @app.task
    def detach(ctx):
        return int(subprocess.check_output("true >/dev/null & echo $!", shell=True))

    @app.task
    def crash(ctx):
        if not os.path.exists("crashed"):
            Path("crashed").touch()
            os._exit(0)
        return ctx.attempt

    @app.task(retry=ONCE)
    def convert(ctx):
        script = "touch converting; until [ -e converted ]; do sleep 0.05; done"
        ctx.step("convert", subprocess.check_call, ["sh", "-c", script])
"""


@pytest.fixture(autouse=True)
def shop(project):
    project("shop", SHOP)


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout
    return state.strip()[:1] not in (b"", b"Z")


def waiter(name):
    """The process in which `wait` has begun."""
    return int(eventually(lambda: next(Path().glob(f"{name}.*"), None)).suffix[1:])


@pytest.mark.slow
def test_a_run_that_holds_the_gil_times_out_and_its_neighbours_lose_nothing(app, spawn):
    neighbours = [app.invoke("wait", "go"), app.invoke("timed_wait", "go")]
    supervisor = spawn("worker", "shop", "--lease", "1h", "--drain")
    first = waiter("go")
    culprit = app.invoke("parse")
    with pytest.raises(ExecutionFailed, match="longer than its timeout of 1s"):
        culprit.result("90s")
    failed = app.get_execution(culprit)
    assert (failed.error_type, failed.attempts, failed.runs) == ("TimeoutError", 2, 2)
    assert re.search(r'shop\.py", line \d+, in backtrack\n +re\.match', failed.traceback)
    assert not is_running(first)
    for each in map(app.get_execution, neighbours):
        assert (each.attempts, each.losses, each.ended_at) == (0, 0, None)

    Path("go").touch()
    assert supervisor.exit_code() == 0
    assert first not in [each.result(0) for each in neighbours]
    assert supervisor.output.count("a run of 'parse' past its timeout") == 2


@pytest.mark.slow
def test_a_drain_outlives_a_crash_and_a_thread_that_ignores_its_timeout(app, cli, capfd):
    crash, spin, after = app.invoke("crash"), app.invoke("spin"), app.invoke("wait", "shop.py")
    late = app.invoke("grow")
    cli("worker", "shop", "--drain", "--lease", "1h", "--concurrency", 1)
    assert (crash.result(0), app.get_execution(crash).losses) == (1, 1)
    assert app.get_execution(spin).error_type == "TimeoutError"
    [spinner] = re.findall(r"\[(\d+)\].*'spin' goes on past its timeout", capfd.readouterr().err)
    assert int(spinner) not in (after.result(0), late.result(0))
    assert not is_running(spinner)


@pytest.mark.slow
def test_a_worker_that_is_silent_for_a_lease_is_killed(app, spawn):
    frozen = app.invoke("freeze")
    supervisor = spawn("worker", "shop", "--lease", "2s", "--shutdown-timeout", "0")
    supervisor.says("has been silent for a whole lease")
    eventually(lambda: app.get_execution(frozen).losses)
    assert app.get_execution(frozen).attempts == 0
    supervisor.process.terminate()
    supervisor.says("stopping")
    supervisor.process.terminate()
    supervisor.exit_code()


@pytest.mark.slow
def test_workers_are_recycled_without_cutting_a_long_step_short(app, spawn):
    long = app.invoke("wait", "go")
    limits = ("--max-runs", 3, "--max-memory", "250MB", "--shutdown-timeout", 0)
    supervisor = spawn("worker", "shop", "--lease", "1h", *limits)
    first = waiter("go")
    assert [app.invoke("grow").result("60s") for _ in range(3)] == [first] * 3
    second = app.invoke("grow", 250).result("60s")
    supervisor.says("reached --max-memory")
    assert len({first, second, app.invoke("grow").result("60s")}) == 3
    Path("go").touch()
    assert long.result("30s") == first
    eventually(lambda: not is_running(first) and not is_running(second))


@pytest.mark.slow
def test_a_worker_retires_during_a_first_run_that_is_too_large_and_that_run_gets_on(app, spawn):
    large = app.invoke("bloat")
    supervisor = spawn("worker", "shop", "--lease", "1h", "--max-memory", "250MB")
    first = waiter("go")
    supervisor.says("reached --max-memory")
    assert app.invoke("grow").result("60s") != first
    Path("go").touch()
    one, other = large.result("60s")
    assert (one, other != first) == (first, True)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process adopt orphans")
def test_as_a_containers_first_process_it_reaps_what_steps_leave_behind(app, project, spawn):
    project(
        "init",
        """
        import ctypes, os
        from durable.cli import main

        PR_SET_CHILD_SUBREAPER = 36
        assert ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
        os.getpid = lambda: 1
        main(["worker", "shop", "--lease", "1h"])
        """,
    )
    supervisor = spawn(program=["init.py"])
    orphan = app.invoke("detach").result("60s")
    eventually(lambda: not Path(f"/proc/{orphan}").exists())

    os.kill(app.invoke("grow").result("60s"), signal.SIGKILL)
    supervisor.says("was ended by signal 9")


def test_a_signal_to_the_process_group_spares_a_steps_subprocess(app, spawn):
    handle = app.invoke("convert")
    supervisor = spawn("worker", "shop")
    eventually(Path("converting").exists)
    os.killpg(supervisor.process.pid, signal.SIGTERM)
    supervisor.says("stopping")
    Path("converted").touch()
    assert supervisor.exit_code() == 0
    assert app.get_execution(handle).status == "completed"


@pytest.mark.slow
def test_health_follows_the_workers_and_not_the_database(app, url, engine, spawn, monkeypatch):
    def ask(path="/health"):
        connection = HTTPConnection("127.0.0.1", port, timeout=30)
        connection.request("GET", path)
        with connection.getresponse() as reply:
            assert (reply.read(), reply.getheaders()) == (b"", [("Content-Length", "0")])
        connection.close()
        return reply.status

    with Proxy(url) as proxy:
        monkeypatch.setenv("SHOP_URL", proxy.url)
        monkeypatch.setenv("STUCK_AFTER", "1")
        health = ("--health-port", 0, "--health-host", "127.0.0.1")
        supervisor = spawn("worker", "shop", "--concurrency", 1, "--lease", "1h", *health)
        supervisor.says("GET /health")
        port = int(re.search(r"on port (\d+)", supervisor.output)[1])
        eventually(lambda: ask() == 200)
        assert ask("/") == 404
        stuck = app.invoke("wait", "go")
        eventually(lambda: ask() == 503)
        Path("go").touch()
        pid = stuck.result("30s")
        eventually(lambda: ask() == 200)
    supervisor.says("the database failed while")
    assert ask() == 200

    os.kill(pid, signal.SIGKILL)
    supervisor.says("the database failed while starting")
    eventually(lambda: ask() == 200)
    assert supervisor.output.count("starting another") == 1


@pytest.mark.slow
def test_a_hosts_worker_is_a_fresh_interpreter_with_the_hosts_options(app, url, project, spawn):
    project(
        "site_",
        """
        import os, flask
        from durable.integrations.flask import FlaskDurable

        IMPORTED_BY = os.getpid()

        def make(name):
            site = flask.Flask(name)
            durable = FlaskDurable(site)
            report = lambda ctx: [flask.current_app.name, IMPORTED_BY, os.getpid()]
            durable.task(report, name="report")
            return site
        """,
    )
    handle = app.invoke("report")
    flask = ("-m", "flask", "--app", "site_:make('bakery')")
    supervisor = spawn("durable", "worker", "--drain", program=flask)
    assert supervisor.exit_code() == 0, supervisor.output
    name, imported_by, pid = handle.result(0)
    assert (name, imported_by) == ("bakery", pid)
    assert pid != supervisor.process.pid


@pytest.mark.slow
def test_call_command_starts_a_worker_that_shares_no_connection(app, url, project, spawn):
    address = sa.make_url(url)
    database = {"NAME": address.database, "USER": address.username, "HOST": address.query["host"]}
    database["PORT"] = address.query["port"]
    project(
        "site_settings",
        f"""
        INSTALLED_APPS = ["durable.integrations.django"]
        DATABASES = {{"default": {database} | {{"ENGINE": "django.db.backends.postgresql"}}}}
        """,
    )
    project(
        "jobs",
        """
        import os
        from django.db import connection
        from durable.integrations.django import app

        connection.ensure_connection()
        BACKEND = connection.connection.info.backend_pid

        @app.task
        def report(ctx):
            return [os.getpid(), BACKEND]
        """,
    )
    project(
        "nightly",
        """
        import os, django
        from django.core.management import call_command

        os.environ["DJANGO_SETTINGS_MODULE"] = "site_settings"
        django.setup()
        import jobs

        print("backend", jobs.BACKEND)
        call_command("durable", "worker", "--drain")
        """,
    )
    handle = app.invoke("report")
    script = spawn(program=["nightly.py"])
    assert script.exit_code() == 0, script.output
    [backend] = re.findall(r"backend (\d+)", script.output)
    assert not {script.process.pid, int(backend)} & set(handle.result(0))


def test_the_supervisor_imports_neither_the_app_nor_the_engine(app, project, spawn):
    project(
        "watched",
        """
        import sys
        from durable.cli import main
        main(["worker", "shop", "--max-memory", "1GB", "--drain"], standalone_mode=False)
        print("loaded:", sorted({"shop", "sqlalchemy", "psycopg", "pydantic"} & set(sys.modules)))
        """,
    )
    handle = app.invoke("grow")
    script = spawn(program=["watched.py"])
    assert script.exit_code() == 0
    assert "loaded: []" in script.output
    assert handle.result(0) != script.process.pid


def test_a_worker_that_dies_on_import_ends_the_command(cli, project):
    project("fatal", "import os; os.kill(os.getpid(), 9)")
    assert "ended by signal 9 before it could start" in cli("worker", "fatal", code=1).stderr


def test_limits_that_cannot_work_are_refused(cli):
    for args, advice in [
        (["--max-memory", "500"], "like 500MB"),
        (["--max-memory", "0MB"], "like 500MB"),
        (["--max-memory", "1MB"], "before it has run anything"),
        (["--max-runs", "0"], "whole number"),
        (["--drain", "--reload"], "give one"),
        (["--health-host", "127.0.0.1"], "needs a --health-port"),
    ]:
        assert advice in cli("worker", "shop", *args, code=2).stderr
    assert {size(text) for text in ("512MB", "512m", " 512 MiB", "512Mi", "0.5gb")} == {2**29}


@pytest.mark.slow
def test_gevents_patch_works_if_it_comes_first_and_is_refused_if_not(app, cli, project):
    patch = "from gevent import monkey; monkey.patch_all()"
    project("early", f"{patch}; from shop import app")
    project("late", f"from shop import app; {patch}")
    handle = app.invoke("grow")
    assert "before any other import" in cli("worker", "late", "--drain", code=2).stderr
    cli("worker", "early", "--drain")
    assert app.get_execution(handle).status == "completed"
