"""Entities, progress, streams and side-by-side steps, on the command line."""

import json
import re
from dataclasses import dataclass

from durable import Call, Retry
from durable.cli import following
from tests.support.barriers import eventually


@dataclass
class Cart:
    items: int = 0


def test_an_entity_is_called_found_and_shown(cli, app, drain):
    carts = app.entity("cart", Cart)

    @carts.task
    def add(ctx, count: int):
        if not count:
            ctx.wait_for_event("stock", "restocked")
        ctx.state.items += count

    done, first, second = (
        cli("invoke", "cart.add", n, "--entity-id", " c7", "--deadline", "2h").stdout.strip()
        for n in (3, 0, 1)
    )
    app.invoke(add, 9, entity_id="other")
    drain()

    data = cli.json("entity", "cart", "c7")
    assert (data["state"], data["changed_by"]) == ({"items": 3}, done)
    assert [[each["id"] for each in data[part]] for part in ("line", "history")] == [
        [first, second],
        [done],
    ]
    assert re.search(
        f'"items": 3.*2 open.*{first}.*{done}', cli("entity", "cart", "c7").stdout, re.S
    )
    assert len(cli.json("list", "--entity", "cart")) == 4
    assert len(cli.json("list", "--entity-id", "c7")) == 3
    assert re.search(r"entity +cart c7\n.*deadline .*\(in ", cli("show", first).stdout, re.S)
    assert "has no state" in cli("entity", "cart", "c8", code=3).stderr


def test_progress_and_items_go_to_standard_error_as_they_come(cli, app, start_worker, monkeypatch):

    said, say, tries = [], following._say, []
    monkeypatch.setattr(following, "_say", lambda *line: (say(*line), said.append(line[0])))

    @app.task(retry=Retry(delay="1ms"))
    def answer(ctx):
        def write():
            tries.append(None)
            ctx.publish(f"try {len(tries)}\x1b")
            ctx.set_progress({"try": len(tries)})
            if len(tries) == 1:
                eventually(lambda: {"item from write", "progress"} <= set(said))
                raise ConnectionError

        ctx.step("write", write)
        return "done"

    start_worker()
    waited = cli("invoke", "answer", "--wait")
    [execution] = app.list_executions()
    followed = cli("show", execution.id, "--follow", "--json")

    assert json.loads(waited.stdout) == "done"
    assert re.search(r'"try 1\\u001b".*restarted.*"try 2', waited.stderr, re.S)
    assert re.search(r'progress: {"try": 1}.*progress: {"try": 2}', waited.stderr, re.S)
    assert ("try 1" in followed.stderr, "try 2" in followed.stderr) == (False, True)
    data = json.loads(followed.stdout)
    assert (data["progress"], [it["value"] for it in data["stream"]]) == ({"try": 2}, ["try 2\x1b"])


def test_side_by_side_steps_are_shown_as_they_stand(cli, app, drain):
    crm = app.limit("crm", rate=(1, "1h"))

    @app.task(retry=Retry(delay="1h"))
    def quote(ctx):
        ctx.now("asked at")
        ctx.step("first", int, limit=crm)
        ctx.parallel("quotes", {"ups": int, "dhl": lambda: 1 / 0, "tnt": Call(int, limit=crm)})

    pages = app.task(name="pages")(lambda ctx: ctx.map("read", "page", range(7), concurrency=2))
    each = app.task(name="each")(
        lambda ctx: list(ctx.as_completed("next", ctx.invoke_many("start", "page", [1, 2])))
    )
    handles = [app.invoke(task) for task in (quote, pages, each)]
    drain()

    shown = " ".join(" ".join(cli("show", handle).stdout for handle in handles).split())
    for row in (
        r"asked at now completed \S+ ago \S+ \d{4}-",
        r"quotes parallel waiting \S+ ago \S+ 1 completed so far",
        r"quotes/dhl step retrying \S+ ago \S+ 1 failed attempt, until [^,]+, ZeroDivision",
        r'quotes/tnt step waiting \S+ ago \S+ for limit "crm"',
        r"read map completed \S+ ago \S+ 7 executions, 5 not started",
        r"read/results wait_for_all waiting \S+ ago \S+ for 7 executions",
        r"next as_completed waiting \S+ ago \S+ for 2 executions",
    ):
        assert re.search(row, shown), shown
    assert "in doubt" not in shown
    assert cli.json("queues")[-1]["limited"] == 1
