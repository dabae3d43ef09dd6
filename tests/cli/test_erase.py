from uuid import uuid4

from tests.support.catalogue import tables_with


def test_it_states_the_counts_and_asks(app, cli, engine):
    ada = app.invoke("mail", "ada!", meta={"user": 7})
    bob = app.invoke("mail", "bob", meta={"user": 8})
    app.emit("joined", "ada!", meta={"user": 7})
    app.schedule("digest\x1b[2J", "mail", {"user": 7}, cron="0 0 1 1 *")

    assert cli("erase", "-m", " user = 7 ", "--dry-run").stdout.splitlines() == [
        "Would erase 1 execution, 0 steps and 1 event. 1 had not ended.",
        r"Schedules keep their payload: digest\x1b[2J",
    ]
    assert "pass --force" in cli("erase", "-m", "user=7", code=1).stderr
    assert "is open" in cli("erase", "-m", "user=7", "--yes", code=1).stderr
    asked = cli("erase", "-m", "user=7", "--force", input="n\n", code=1).stderr
    assert "Cancel 1 open execution, and erase 1 execution, 0 steps and 1 event for good?" in asked
    assert app.get_execution(ada).status == "pending"

    assert "Erased 1 execution" in cli("erase", "-m", "user=7", "--force", input="y\n").stdout
    assert tables_with(engine, "ada!") == set()
    assert cli.json("erase", "-m", "user=7")["executions"] == 0
    assert cli.json("erase", f" {bob.id} ".upper(), "--force", "--yes")["executions"] == 1

    app.invoke("cart.add", entity_id=7)
    assert cli.json("erase", "--entity", "cart", 7, "--force", "-y")["open"] == 1
    assert app.list_executions() == []


def test_it_must_be_told_exactly_what_to_erase(cli):
    assert "say what to erase" in cli("erase", "--yes", code=2).stderr
    assert "say what to erase" in cli("erase", uuid4(), "-m", "user=7", code=2).stderr
    assert "names nobody" in cli("erase", "-m", "user=", code=2).stderr
    assert "not an execution" in cli("erase", "7", code=2).stderr
    assert "does not exist" in cli("erase", uuid4(), code=3).stderr


def test_it_names_the_states_and_events_that_stay(app, cli, drain):
    @app.entity("cart", dict).task
    def claim(ctx):
        ctx.state["owner"] = "ada!"
        return str(ctx.emit("tell", "gifted", meta={"user": 8}))

    handle = app.invoke(claim, entity_id="c\x1b7", meta={"user": 7})
    drain()

    assert cli("erase", "-m", "user=7", "--dry-run").stdout.splitlines()[1:] == [
        r'Entities keep their state: cart "c\x1b7"',
        f"Events that are another's stay: {handle.result()}",
    ]
    assert cli.json("erase", "-m", "user=7", "--yes")["states"] == [["cart", "c\x1b7"]]
