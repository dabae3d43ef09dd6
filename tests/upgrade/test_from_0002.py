"""What the release of revision 0002 left in flight finishes correctly after `durable migrate`."""

from collections import Counter
from contextlib import closing
from decimal import Decimal

import pytest

from durable import NotRetryable
from durable.testing import Clock, drain
from tests.support.barriers import eventually
from tests.support.invariants import broken_invariants
from tests.upgrade.saved import restore_and_migrate
from tests.upgrade.shop import Line, Size, World, build

LINE = Line(Size.LARGE, Decimal("2.50"))


@pytest.fixture
def url(empty_url):
    return restore_and_migrate(empty_url, "0002")


def test_work_in_every_state_finishes(url, engine):
    with closing(build(url, world := World(is_up=True))) as app:
        saved = {e.meta["name"]: e for e in app.list_executions() if not e.parent_id}
        assert {each.status for each in saved.values()} == {
            *("pending", "running", "waiting", "completed", "failed", "cancelled")
        }
        assert saved["misread"].blocked_reason

        app.retry(saved["to be retried"])
        app.retry(saved["cancelled parent"])
        app.cancel(saved["to be cancelled"])
        with pytest.raises(NotRetryable):
            app.retry(saved["superseded"])
        app.emit("line", {"size": "L", "price": "4"})
        app.emit("refused")
        eventually(lambda: drain(app) or not app.list_executions(status="running"))
        Clock(app).advance("1h")
        drain(app)

        def slept(extra):
            plain = "{1: (UUID('00000000-0000-0000-0000-000000000007'), b'\\x00')}"
            return f"(7, '2026-01-01T00:00:00+00:00', {extra!r}, [{LINE!r}], {plain})"

        ended = {name: app.get_execution(each) for name, each in saved.items()}
        assert {
            name: app.wait_for_result(each, timeout=0)
            if each.status == "completed"
            else each.status
            for name, each in ended.items()
        } == {
            "sleeping": slept(None),
            "tagged": slept((Decimal("1.0"),)),
            "by name": slept(None),
            "completed": LINE,
            "caught": repr(((51, LINE), "KeyError")),
            "backing_off": "backed off",
            "parent": True,
            "cancelled parent": True,
            "listener": ["2.50", "3", "4"],
            "racer": "no",
            "misread": "read",
            "to be cancelled": "cancelled",
            "to be retried": "ship",
            "cancelled": "cancelled",
            "superseded": "failed",
            "successor": "kept",
            "running": "shipped",
            "flagged": "cancelled",
            "pending": 100,
            "delayed": 5,
        }
        ticks = [each for each in app.list_executions(task="optional") if not each.meta]
        assert {each.result for each in ticks} == {100}
        assert [each.result for each in app.list_executions(task="welcome")] == ["stranger"]
        assert app.list_executions(status=["pending", "waiting"]) == []

    once = ("typed", "plain", "charge", "backed off", "ship", "ship after a crash")
    assert Counter(world.calls) == dict.fromkeys(once, 1) | {"refund 2.50": 4}
    with engine.connect() as conn:
        assert broken_invariants(conn) == {}
