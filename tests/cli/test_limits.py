"""`durable limits`."""

import pytest

from durable.testing import drain as skip


@pytest.fixture(autouse=True)
def work(app):
    crm = app.limit("crm", rate=(2, "1h"))
    app.task(lambda ctx: None, name="mail", concurrency=4, group_concurrency=1)
    app.task(lambda ctx: None, name="free")
    job = app.task(lambda ctx: ctx.step("call", int, limit=crm.per("acme")), name="job")
    app.invoke_many(job, [None] * 5)
    skip(app)


def test_it_lists_each_limit_with_its_use(cli):
    fields = ("name", "kind", "key", "status", "rate", "started", "waiting")
    assert [tuple(each[it] for it in fields) for each in cli.json("limits")] == [
        ("crm", "shared", None, "open", "2/1h", 0, 0),
        ("crm", "shared", "acme", "full", "2/1h", 2, 3),
        ("mail", "task", None, "open", None, 0, 0),
    ]
    assert "4 at once, 1 at once in each group" in cli("limits").stdout


def test_it_sets_and_resets_with_no_code(app, cli):
    said = cli("limits", "set", "crm", "--key", "acme", "--rate", "4/h").stdout
    assert said == 'Key "acme" of limit "crm" allows 4 starts in 1h.\n'
    assert cli("limits", "set", "free", "--concurrency", 0).stdout == 'Task "free" is paused.\n'
    cli("limits", "set", "mail", "--group", "slow", "--rate", "1/1d")
    held = app.invoke("free")
    app.invoke_many("mail", [None] * 3, group="slow")
    skip(app)
    assert {
        (it["name"], it["key"]): it["waiting"] for it in cli.json("limits") if it["setting"]
    } == {
        ("crm", "acme"): 1,
        ("free", None): 1,
        ("mail", "slow"): 2,
    }

    assert cli("limits", "reset", "free").stdout == 'Task "free" allows any number.\n'
    assert cli("limits", "reset", "free").stdout.startswith("It had no setting.")
    skip(app)
    assert app.get_execution(held).status == "completed"


def test_it_refuses_what_would_limit_nothing(app, cli):
    app.task(lambda ctx: None, name="crm")
    skip(app)
    for args, code, fix in [
        (["male", "--concurrency", 1], 3, 'nearest known name is "mail"'),
        (["mail"], 2, "needs a concurrency or a rate"),
        (["mail", "--rate", "100"], 2, "like 100/1m"),
        (["mail", "--rate", "0/1m"], 2, "like 100/1m"),
        (["mail", "--concurrency", "-1"], 2, "whole number"),
        (["mail", "--group", "", "--concurrency", 0], 2, "0 characters"),
        (["crm", "--concurrency", 1], 2, "--kind"),
    ]:
        assert fix in cli("limits", "set", *args, code=code).output
    assert not any(each["setting"] for each in cli.json("limits"))
    said = cli("limits", "set", "crm", "--kind", "task", "--concurrency", 1).stdout
    assert said == 'Task "crm" allows 1 at once.\n'
