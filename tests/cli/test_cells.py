import os
import re
import signal
from http.client import HTTPConnection
from pathlib import Path

import pytest

from durable import ExecutionFailed
from tests.support.barriers import PATIENCE, eventually
from tests.support.cells import SCHEMAS, url  # noqa: F401

BOTH = ("--schema", "north", "--schema", "south")
SOON = f"{PATIENCE}s"
SHOP = """
    import os, re, time
    from pathlib import Path
    from durable import Durable, Retry

    app = Durable(schemas=os.environ.get("CELLS"))

    @app.task
    def where(ctx):
        return ctx.schema, os.getpid()

    @app.task(retry=Retry(attempts=1))
    def wait(ctx):
        Path(f"{ctx.schema}.{os.getpid()}").touch()
        while not os.path.exists("go"):
            time.sleep(0.02)
        return os.getpid()

    @app.task(timeout="1s", retry=Retry(attempts=1))
    def freeze(ctx):
        re.match("(a+)+$", "a" * 99 + "b")
"""


@pytest.fixture(autouse=True)
def shop(project):
    project("shop", SHOP)


def waiter(schema):
    return int(eventually(lambda: next(Path().glob(f"{schema}.*"), None)).suffix[1:])


def test_one_cells_failure_does_not_hide_the_others(app, cli):
    app.using("south").invoke("where")
    given = ("--schema", "north, east", "status", "--schema", "south")
    shown = cli(*given, code=4)
    assert shown.stdout.startswith('Cell "north":\nNothing needs attention.\n')
    assert 'Cell "south":\nNo worker has declared "where"' in shown.stdout
    assert 'Error in cell "east": the database has no durable tables' in shown.stderr
    data = cli.json(*given, code=4)
    assert (data["north"], list(data["east"]), len(data["south"])) == ([], ["error"], 2)
    cli("status", *BOTH, code=1)


def test_a_search_finds_the_cell_and_a_change_must_name_it(app, cli):
    handle = app.using("south").invoke("where", meta={"order": 7})
    assert list(cli.json("show", 7, *BOTH)) == ["south"]
    assert cli("explain", handle.id, *BOTH).stdout.startswith(f'Cell "south":\n{handle.id}')
    cli("explain", 8, *BOTH, code=3)
    for command in (
        *(["cancel", handle.id], ["retry", "--all"], ["invoke", "where"], ["emit", "paid"]),
        *(["erase", "-m", "order=7", "-y"], ["entity", "cart", 1], ["schedules", "run", "x"]),
    ):
        assert "one cell: choose it among north, south" in cli(*command, *BOTH, code=2).stderr
    assert "Cancelled 1" in cli("cancel", handle.id, "--app", "shop", "--schema", "south").stdout


def test_commands_cover_the_cells_that_the_app_lists(app, cli, monkeypatch):
    monkeypatch.setenv("CELLS", "north,south")
    assert cli("migrate", "shop").stdout.splitlines() == [
        f'Nothing to apply: schema "{schema}" is up to date.' for schema in SCHEMAS
    ]
    app.using("south").invoke("gone")
    checked = cli.json("check", "shop", code=1)
    assert [len(checked[schema]["problems"]) for schema in SCHEMAS] == [0, 1]
    cli("check", "shop", "--schema", "north")
    cli("queues", "pause", "default", "--app", "shop")
    assert all(app.using(schema).queue_stats()["default"].paused for schema in SCHEMAS)
    for command in ("list", "failures", "queues", "limits", "workers", "schedules", "prune"):
        assert list(cli.json(command, "--app", "shop")) == SCHEMAS


def test_a_misspelt_schema_is_told_of_the_real_ones(cli):
    said = cli("list", "--schema", "North", code=4).stderr
    assert "another --schema? There are tables in durable, north, south" in said


def test_a_database_that_is_away_is_reported_once(cli, tmp_path):
    away = f"postgresql:///none?host={tmp_path}"
    said = cli("migrate", *BOTH, "--database-url", away, code=4).stderr
    assert said.count("cannot connect") == 1


@pytest.mark.slow
def test_a_supervised_worker_is_healthy_without_one_cell_and_is_replaced_in_all(app, spawn):
    handles = [app.using(schema).invoke("wait") for schema in SCHEMAS]
    worker = spawn("worker", "shop", *BOTH, "--schema", "east", "--lease", "1h", "--health-port", 0)
    worker.says("[east] the cell is not served")
    first = waiter("north")
    assert first == waiter("south")

    def health():
        probe = HTTPConnection("127.0.0.1", int(re.search(r"port (\d+)", worker.output)[1]))
        probe.request("GET", "/health")
        return probe.getresponse().status

    eventually(lambda: health() == 200)
    os.kill(first, signal.SIGKILL)
    Path("go").touch()
    assert first not in [handle.result(SOON) for handle in handles]
    worker.process.terminate()
    assert worker.exit_code() == 0


@pytest.mark.slow
def test_a_run_that_freezes_the_process_costs_the_other_cells_nothing(app, spawn):
    north, south = map(app.using, SCHEMAS)
    bystander = north.invoke("wait")
    spawn("worker", "shop", *BOTH, "--lease", "1h")
    waiter("north")
    with pytest.raises(ExecutionFailed, match="timeout"):
        south.invoke("freeze").result(SOON)
    Path("go").touch()
    bystander.result(SOON)
    assert north.get_execution(bystander).losses == 0


@pytest.mark.slow
def test_a_drain_goes_on_through_workers_that_retire(app, spawn):
    handles = [app.using(schema).invoke("where") for schema in SCHEMAS * 3]
    assert spawn("worker", "shop", *BOTH, "--drain", "--max-runs", 2, "-c", 1).exit_code() == 0
    schemas, pids = zip(*(handle.result(0) for handle in handles), strict=True)
    assert (list(schemas), len(set(pids))) == (SCHEMAS * 3, 3)
    missed = spawn("worker", "shop", "--schema", "north,east", "--drain")
    assert missed.exit_code() == 1
    assert "Not drained: east" in missed.output
