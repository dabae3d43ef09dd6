import re
import subprocess
import sys

import pytest

from durable.cli import Host

SHOP = """
    from dataclasses import dataclass
    from durable import Durable

    app = Durable()

    @dataclass
    class Order:
        number: int

    @app.task(queue="orders")
    def fulfil(ctx, order: Order) -> Order:
        return order
"""


def test_help_imports_nothing_slow():
    script = """if True:
        import sys
        from durable.cli import main
        for args in [[], *([name] for name in main.commands)]:
            main([*args, "--help"], standalone_mode=False)
        print("imported:", *{name.partition(".")[0] for name in sys.modules})
    """
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    imported = set(said.splitlines()[-1].split())
    assert "click" in imported
    assert not imported & {"sqlalchemy", "rich", "alembic", "psycopg", "pydantic", "flask"}


def test_migrate_makes_the_schema_that_the_error_asks_for(cli, empty_url):
    where = ["--database-url", empty_url, "--schema", "jobs"]
    assert "`durable migrate --schema jobs`" in cli("list", *where, code=4).stderr
    assert cli("migrate", *where).stdout.startswith("Applied 0001, 0002")
    assert cli(*where, "migrate").stdout.startswith("Nothing to apply")
    cli("invoke", "mail", "-m", "order=1", *where)
    assert '"mail"' in cli(*where, "explain", "1").stdout
    assert cli.json("list") == []


def test_each_mistake_gets_one_line_that_names_the_fix(cli, app):
    existing = app.invoke("mail")
    for args, advice in [
        (["list", "--status", "done"], "use pending, running"),
        (["list", "--since", "03/04/2027"], "write the year first"),
        (["list", "--since", "5"], "an age like 2h"),
        (["list", "--since", "999999w"], "an age like 2h"),
        (["list", "--limit", "0"], "whole number from 1"),
        (["list", "--meta", "order"], "like order=1042"),
        (["list", "-m", "a=1", "-m", "a=2"], "each key once"),
        (["list", "--after", "7"], "UUID"),
        (["list", "--schema", "a b"], "letters, digits"),
        (["list", "--task", "x" * 256], "1 to 255"),
        (["show", " "], "give an id"),
        (["invoke", "mail", "{order: 7}"], "is not JSON"),
        (["invoke", "mail", "NaN"], "is not JSON"),
        (["invoke", "mail", "1e999"], "is not JSON"),
        (["invoke", "mail", "[" * 101 + "]" * 101], "Flatten it"),
        (["invoke", "mail", "--delay", "30"], "give it a unit"),
        (["invoke", "mail", "--priority", 2**31], "whole number"),
        (["invoke", "mail", "--supersede"], "dedupe_key"),
        (["invoke", "mail", "--run-at", "0001-01-01T00:00+05:00"], "is not a time"),
        (["emit", ""], "1 to 255"),
        (["cancel"], "give an id, a filter or --all"),
        (["cancel", "--task", "", "-y"], "1 to 255"),
        (["cancel", "--status", "", "-y"], "is not a status"),
        (["cancel", "--status", "failed"], "--status takes pending or running or waiting"),
        (["cancel", existing, "--task", "other"], "leave out the filters"),
        (["worker"], "like shop:app"),
        (["worker", "shop:app", "--drain", "-p", 2], "give one"),
        (["worker", "shop:app", "--lease", "soon"], "like 30s"),
    ]:
        last = cli(*args, code=2).stderr.splitlines()[-1]
        assert last.startswith("Error: "), args
        assert advice in last, args
    assert [(each.id, each.status) for each in app.list_executions()] == [(existing.id, "pending")]


def test_no_message_holds_a_password(cli, tmp_path, postgres):
    absent = f"postgresql://shop:hunter2@/shop?host={tmp_path}"
    stranger = postgres.url.replace("postgres@", "stranger:hunter2@")
    for args, code, advice in [
        (["list", "--database-url", absent], 4, "that the server is running"),
        (["migrate", "--database-url", stranger], 4, '"stranger" does not exist'),
        (["list", "--database-url", f"{absent}&colour=red"], 2, "colour"),
        (["list", "--database-url", "mysql://shop:hunter2@/shop"], 2, "needs PostgreSQL"),
        (["list", "--database-url", "shop:hunter2"], 2, "cannot be read"),
        (["migrate", absent], 2, "--database-url"),
        (["worker", f"host={tmp_path} password='a hunter2'"], 2, "does not name an app"),
        (["workers", absent], 2, "extra argument"),
        (["invoke", "mail", absent.replace("hunter2", "hunter2" * 10)], 2, "is not JSON"),
        (["show", absent], 3, "no execution"),
        ([absent], 2, "No such command"),
    ]:
        said = cli(*args, code=code).output
        assert advice in said, args
        assert "hunter2" not in said, args
    unset = cli("list", env={"DURABLE_DATABASE_URL": None}, code=2)
    assert "set DURABLE_DATABASE_URL" in unset.stderr


@pytest.mark.slow
def test_an_app_is_found_however_it_is_spelled_and_checks_the_payload(cli, app, project):
    project("shop", SHOP)
    for spec in ("shop:app", "shop", "./shop.py", "shop.py: app"):
        cli("invoke", "--app", spec, "fulfil", '{"number": 7}')
    wrong = cli("invoke", "--app", "shop", "fulfil", '{"number": "x"}', code=2)
    assert "number: Input should be a valid integer" in wrong.stderr
    assert [each.queue for each in app.list_executions()] == ["orders"] * 4
    assert (
        "leave out --database-url" in cli("migrate", "shop", "--database-url", "x", code=2).stderr
    )
    for option in ("--lease", "--poll-interval"):
        assert "='0s' " in cli("worker", "shop", option, "0", code=2).stderr


@pytest.mark.parametrize(
    ("source", "spec", "advice"),
    [
        (SHOP, "shpo:app", "there is no module shpo"),
        (SHOP, "shop.tasks:app", "there is no module shop.tasks"),
        (SHOP, "shop:fulfil", "use shop:app"),
        (SHOP, "shop.app", "like shop.tasks:app"),
        ("app = 1", "shop:app", "holds no Durable"),
        (SHOP.replace("return order", "yield order"), "shop:app", "shop.py, line 11: task"),
        (SHOP.replace('queue="orders"', 'timeout="soon"'), "shop:app", "is not a duration"),
        (SHOP.replace("@app.task", "#"), "shop:app", "has no tasks"),
    ],
    ids=lambda value: value[:20] if "\n" not in value else "",
)
def test_a_wrong_app_gets_one_line(cli, project, source, spec, advice):
    project("shop", source)
    [line] = cli("worker", spec, code=2).stderr.splitlines()
    assert advice in line


@pytest.mark.parametrize("bug", ["import a_missing_dependency", "1 / 0", "def broken(:"])
def test_a_bug_in_the_users_module_keeps_its_traceback(cli, project, capfd, bug):
    project("shop", bug)
    assert "could not be imported" in cli("worker", "shop:app", code=1).stderr
    said = capfd.readouterr().err
    assert 'shop.py", line 1' in said
    assert bug in said


def test_a_worker_warns_of_a_misspelt_queue(cli, project, capfd):
    project("shop", SHOP)
    cli("worker", "shop:app", "--queues", "ordrs, orders", "--drain")
    [warning] = re.findall(r"WARNING \S+ (.*)", capfd.readouterr().err)
    assert warning == "no task declares queue 'ordrs' (the nearest known name is \"orders\")"


def test_a_host_supplies_the_app_to_every_command(cli, app):
    hosted = {"obj": Host(lambda: app), "env": {"DURABLE_DATABASE_URL": None}}
    app.task(lambda ctx: 7, name="mail")
    execution = cli("invoke", "mail", **hosted).stdout.strip()
    cli("worker", "--drain", **hosted)
    assert cli.json("show", execution, **hosted)["result"] == 7
    for name in ("migrate", "list", "queues", "limits", "workers", "schedules", "prune"):
        cli(name, **hosted)
    assert "leave out --app" in cli("worker", "other:app", code=2, **hosted).stderr
