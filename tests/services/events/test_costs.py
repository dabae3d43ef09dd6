"""What events cost follows the waiters plus the events, counted in statements and rows read."""

import pytest
import sqlalchemy as sa

from durable.models import Execution
from durable.services.events import consume, deliver, triggers
from durable.services.executions.fence import Verdict
from durable.services.steps.wait import Undecided
from durable.services.workers.register import register_tasks


def test_one_wait_takes_fourteen_statements(scene):
    def wait_once(event):
        reader, statements = scene.reader(event, {"order": 7}), []

        def note(conn, cursor, statement, *_):
            if "durable." in statement or "current_setting" in statement:
                statements.append(statement)

        sa.event.listen(scene.pool.engine, "before_cursor_execute", note)
        assert [reader.evaluate(), reader.evaluate()] == [Verdict.BUSY, Undecided.SUSPEND]
        to_suspend = len(statements)
        scene.emit(event, [{"order": 7}])
        del statements[:]
        assert scene.deliver() == 1
        to_deliver = len(statements)
        reader.evaluate()
        assert reader.taken == [{"order": 7}]
        return to_suspend, to_deliver, len(statements) - to_deliver

    assert wait_once("paid") == (7, 3, 4)


def test_many_events_for_many_waiters_cost_their_sum(scene, monkeypatch):
    monkeypatch.setattr(deliver, "WAKES", 50)
    waiters = scene.readers("tick", [None] * 200)
    scene.suspend(waiters)
    scene.emit("tick", range(100))

    first = scene.cost(scene.deliver)
    assert scene.woken(waiters) == 50
    rest = scene.cost(scene.deliver_all)

    assert (scene.woken(waiters), scene.is_delivered()) == (200, True)
    assert first + rest < 20 * (200 + 100)


def test_a_burst_or_a_crowd_on_one_name_does_not_delay_another(scene, monkeypatch):
    monkeypatch.setattr(deliver, "WAKES", 10)
    crowd, other = scene.readers("burst", [None] * 40), scene.reader("paid")
    scene.suspend([*crowd, other])
    scene.emit("burst", range(3 * deliver.BATCH))
    scene.emit("paid", [7])

    scene.deliver()

    assert (scene.woken(crowd), scene.woken([other])) == (5, 1)


def test_busy_waiters_hold_up_nobody_else(scene, engine, monkeypatch):
    monkeypatch.setattr(deliver, "WAKES", 2)
    waiters = scene.readers("tick", [None] * 6)
    scene.suspend(waiters)
    scene.emit("tick", [1])
    with engine.begin() as conn:
        busy = Execution.id.in_([waiter.id for waiter in waiters[:3]])
        conn.execute(sa.select(Execution.id).where(busy).with_for_update())
        scene.deliver_all()
        assert (scene.woken(waiters[3:]), scene.is_delivered()) == (3, False)
    scene.deliver_all()

    assert (scene.woken(waiters), scene.is_delivered()) == (6, True)


def test_a_wait_reads_neither_older_events_nor_those_for_others(scene):
    scene.emit("paid", [{"shop": 1, "order": 7}] * 500)
    reader = scene.reader("paid", {"shop": 1, "order": 7})
    scene.emit("paid", [{"shop": 1, "order": order} for order in range(500, 6, -1)])

    assert scene.cost(reader.evaluate) < 50
    assert reader.taken == [{"shop": 1, "order": 7}]


@pytest.mark.parametrize(("match", "is_addressed"), [(None, True), ({"shop": 1}, False)])
def test_a_late_turn_of_a_loop_costs_what_an_early_one_does(scene, match, is_addressed):
    reader = scene.reader("paid", match)
    payloads = [{"shop": 1, "n": n} for n in range(90)]
    scene.emit("paid", payloads, to=reader.id if is_addressed else None)
    scene.deliver_all()

    turns = [scene.cost(reader.evaluate) for _ in payloads]

    assert reader.taken == payloads
    assert max(turns[60:]) < 1.5 * max(turns[:30]) < 150


def test_a_long_search_goes_on_in_another_transaction(scene):
    reader = scene.reader("paid", {"a": 1, "b": 1})
    near_misses = [{"a": 1}, {"b": 1}] * (consume.LONGEST_SEARCH + 5)
    scene.emit("paid", [*near_misses, {"a": 1, "b": 1}])

    assert reader.evaluate() is Verdict.BUSY
    assert reader.read_all() == [{"a": 1, "b": 1}]


def test_large_payloads_start_their_tasks_a_few_at_a_time(app, scene, monkeypatch):
    monkeypatch.setattr(triggers, "BATCH_CHARACTERS", 2500)
    app.task(lambda ctx, text: None, name="audit", on_event="paid")
    with scene.transaction() as conn:
        register_tasks(conn, [], app.tasks)
    scene.emit("paid", ["x" * 9000, *["x" * 1000] * 5])
    scene.deliver_all()

    def start():
        with scene.transaction() as conn:
            return triggers.start_triggered(conn, app.tasks)

    assert [start() for _ in range(4)] == [1, 3, 2, 0]
