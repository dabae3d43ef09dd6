import re
from datetime import UTC, datetime
from decimal import Decimal
from uuid import uuid4

import pytest

from durable import Retry
from tests.support.barriers import eventually

HOSTILE = "[red]x[/blue] :smile: \x1b[2J\x9b\r\n\u202e"
DEFUSED = r"[red]x[/blue] :smile: \x1b[2J\x9b\r\n\u202e"


@pytest.fixture
def order(app, drain):
    @app.task
    def ship(ctx):
        ctx.wait_for_event("label", "label.printed")

    @app.task
    def fulfil(ctx, cents):
        ctx.step("charge", lambda: {"paid": Decimal("12.50")})
        ctx.invoke_and_wait("ship", ship, timeout="2d")

    handle = app.invoke(fulfil, 1250, meta={"order": 1042}, dedupe_key="fulfil-1042")
    drain()
    return handle


def ids(listed):
    return [each["id"] for each in listed]


def test_an_order_number_alone_explains_its_workflow_once(cli, app, order):
    for typed in ("1042", "order=1042", "fulfil-1042", str(order).upper()):
        first, second = cli("explain", typed).stdout.splitlines()
        assert re.fullmatch(f'{order} "fulfil" is waiting .* for its child "ship" .*', first)
        assert re.fullmatch('  "ship" is waiting .* for event "label.printed".', second)
    assert ids(cli.json("explain", "1042")) == [str(order)]


def test_a_child_that_outlives_its_parent_is_explained_too(cli, app, drain):
    parent = app.invoke(app.task(lambda ctx: ctx.invoke("go", "mail").id, name="p"), meta={"n": 5})
    drain()
    assert ids(cli.json("explain", "5")) == [str(parent.result()), str(parent)]


def test_show_draws_the_steps_and_the_tree(cli, app, order):
    [child] = app.list_executions(task="ship")
    shown = cli("show", "1042").stdout
    assert re.search(r'charge +step +completed .* {"paid": "12.50"}', shown)
    assert re.search(r"ship +invoke_and_wait +waiting .* until \d{4}", shown)
    assert f"fulfil waiting {order}\n└── ship waiting {child.id} linked\n" in shown
    assert "1 earlier" in cli("show", order, "--limit", 1).stdout

    data = cli.json("show", order)
    assert (data["payload"], ids(data["children"])) == (1250, [str(child.id)])
    assert [(step["key"], step["result"]) for step in data["steps"]] == [
        ("charge", {"paid": "12.50"}),
        ("ship", None),
    ]


def test_show_offers_the_matches_when_there_are_several(cli, app):
    both = app.invoke_many("mail", [1, 2], meta={"order": 7})
    refusal = cli("show", "7", code=2)
    assert refusal.stdout == ""
    assert "matches 2 executions" in refusal.stderr
    assert all(str(each) in refusal.stderr for each in both)


@pytest.mark.parametrize("command", ["show", "explain", "cancel", "retry"])
def test_finding_nothing_has_an_exit_code_of_its_own(cli, command):
    for text in (uuid4(), "1042"):
        assert "no execution has" in cli(command, text, code=3).stderr


def test_list_takes_filters_as_people_type_them_and_pages(cli, app, clock):
    clock.move_to(datetime(2040, 3, 1, 12, tzinfo=UTC))
    old = str(app.invoke("mail", queue="slow", meta={"order": 7, "shop": "acme"}))
    clock.advance("1d")
    new = str(app.invoke("bill", meta={"order": "7", "shop": "zeta"}))
    app.cancel(new)

    for args, expected in [
        ([], [new, old]),
        (["--status", "Canceled, FAILED"], [new]),
        (["-t", "mail"], [old]),
        (["-q", "slow"], [old]),
        (["7", "--meta", "shop = acme"], [old]),
        (["-m", "order=7", "-m", "shop=zeta"], [new]),
        (["--since", "2 Hours ago"], [new]),
        (["--until", "2040/03/02"], [old]),
        (["--since", "2040-03-01 12:30 utc"], [new]),
        (["--since", "2040-03-01T12:30+01:00"], [new, old]),
        (["--after", new], [old]),
        (["8"], []),
    ]:
        assert ids(cli.json("list", *args)) == expected, args
    page = cli("list", "-n", 1)
    assert re.search(f"{new} +bill +cancelled .* order=7", page.stdout.replace("shop=zeta ", ""))
    assert f"--after {new}" in page.stderr


def test_queues_workers_and_schedules_are_listed(cli, app, start_worker, gate):
    hold = app.task(lambda ctx: gate.pass_through(), name="hold", queue="mail", cron="0 9 1 1 *")
    app.schedule("digest", hold, cron="@yearly", timezone="Europe/Berlin")
    start_worker(concurrency=2)
    app.invoke(hold)
    gate.await_arrival()
    assert "paused" in cli("queues", "pause", "mail").stdout
    app.invoke(hold)

    assert re.search(r"mail +paused +1 +0 +0 +0 +0 +1 +0", cli("queues").stdout)
    [queue] = cli.json("queues")
    assert (queue["name"], queue["paused"], queue["oldest_wait"] > 0) == ("mail", True, True)
    assert re.search(r"alive +1/2 +mail", cli("workers").stdout)
    assert [(each["alive"], each["tasks"]) for each in cli.json("workers")] == [(True, ["hold"])]
    assert re.search(
        r"digest +hold +0 0 1 1 \* +Europe/Berlin +active .*-01-01 00:00:00 CET",
        cli("schedules").stdout,
    )
    assert [each["declared"] for each in cli.json("schedules")] == [False, True]

    assert 'nearest known name is "mail"' in cli("queues", "resume", "Mails", code=3).stderr
    cli("queues", "resume", "mail")
    gate.open()
    eventually(lambda: len(app.list_executions(status="completed")) == 2)


def test_users_text_is_never_markup_or_a_control_sequence(cli, app, start_worker):
    def fail():
        raise ValueError(HOSTILE)

    @app.task(name=HOSTILE, queue=HOSTILE, retry=Retry(attempts=1))
    def hostile(ctx, payload):
        ctx.invoke("child", f"{HOSTILE}2")
        ctx.step(HOSTILE, fail)

    handle = app.invoke(hostile, HOSTILE + "\ud800", meta={HOSTILE: HOSTILE}, group=HOSTILE)
    app.schedule(HOSTILE, hostile, 1, cron="@yearly")
    start_worker()
    eventually(lambda: app.get_execution(handle).ended_at)

    listings = [["list"], ["queues"], ["workers"], ["schedules"]]
    for args in [*listings, ["show", handle], ["explain", handle], ["retry", "--all", "--dry-run"]]:
        result = cli(*args, color=True)
        raw = (result.stdout_bytes + result.stderr_bytes).decode()
        assert DEFUSED in raw, args
        assert raw.replace("\n", "").isprintable(), args
    assert cli.json("show", handle)["payload"] == HOSTILE + "\ud800"


def test_an_entity_is_shown_with_its_timers(cli, app, drain):
    @app.entity("plan", dict).task
    def renew(ctx, seats: int = 1):
        ctx.schedule("renewal", renew.bind(seats=3), every="monthly")

    app.invoke(renew, entity_id=7)
    drain()

    [timer] = cli.json("entity", "plan", 7)["timers"]
    assert (timer["name"], timer["every"], timer["payload"]) == ("renewal", "1 month", {"seats": 3})
    assert "every 1 month" in cli("entity", "plan", 7).output
    assert cli.json("schedules") == []
