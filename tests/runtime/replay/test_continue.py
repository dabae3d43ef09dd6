"""`ctx.continue_as_new`."""

import pytest
import sqlalchemy as sa

from durable import Durable, ExecutionNotFound, NotRetryable, PermanentError, Worker
from durable.models import Event
from durable.testing import drain as skip

pytestmark = pytest.mark.both_drivers(slow=True)


@pytest.fixture
def broken():
    return set()


@pytest.fixture
def chat(app, broken):
    @app.task
    def chat(ctx, heard: list[str]) -> list[str]:
        said = ctx.wait_for_event("hear", "said")
        if said in broken:
            raise PermanentError(said)
        if said == "bye":
            return heard
        ctx.continue_as_new([*heard, said])

    return chat


def test_it_keeps_its_id_key_and_waiters_and_reads_each_event_once(app, chat, drain):
    talk = app.invoke(chat, [], dedupe_key="k", meta={"user": 7})
    listener = app.invoke(app.task(lambda ctx: ctx.wait_for_result("end", talk), name="listen"))
    app.emit("said", "early")
    for word in "abc":
        app.emit("said", word, to=talk)
    drain()
    now = app.get_execution(talk)
    assert (now.generation, now.meta, [step.status for step in now.steps]) == (
        5,
        {"user": 7},
        ["waiting"],
    )
    assert not app.invoke(chat, [], dedupe_key="k").created

    for word in ("late", "bye"):
        app.emit("said", word)
    drain()
    assert listener.result(0) == ["early", "a", "b", "c", "late"]


def test_a_retry_reads_again_only_what_this_generation_took(app, chat, broken, drain):
    talk = app.invoke(chat, [])
    for word in ("a", "b", "bad", "bye"):
        app.emit("said", word, to=talk)
    broken.add("bad")
    drain()
    broken.clear()
    app.retry(talk, from_step="hear")
    drain()
    assert talk.result(0) == ["a", "b", "bad"]


def test_compensations_are_dropped_and_open_children_stay_linked(app, drain):
    undone = []
    undo = app.task(lambda ctx, turn: undone.append(turn), name="undo")
    nap = app.task(lambda ctx: ctx.sleep("nap", "1d"), name="nap")

    @app.task
    def loop(ctx, turn):
        ctx.step("charge", lambda: turn, compensate=undo)
        if turn == 1:
            ctx.invoke("child", nap, cancel_with_parent=True)
        else:
            ctx.step("cancel", app.cancel, ctx.execution_id)  # it comes just before the next turn
        ctx.continue_as_new(turn + 1)

    handle = app.invoke(loop, 1)
    drain()
    [child] = app.list_executions(task="nap")
    assert (undone, child.status, app.get_execution(handle).generation) == ([2], "cancelled", 2)


def test_it_is_new_work_and_a_later_generation_blocks_on_a_mistake(app, url, drain, clock):
    @app.task
    def loop(ctx, turn: int):
        if turn == 2:
            ctx.continue_as_new("no number")
        ctx.sleep("nap", "1h")
        ctx.continue_as_new(turn + 1)

    handle = app.invoke(loop, 1)
    drain()
    clock.advance("1h")
    hasty = Durable(url)
    hasty.task(lambda ctx, turn: ctx.continue_as_new(turn), name="loop")
    assert [each.cause for each in hasty.check()] == ["divergence"]
    hasty.close()
    drain()
    assert 'the payload of "loop"' in app.get_execution(handle).blocked_reason


def test_retention_removes_what_only_earlier_generations_needed(url, engine, clock):
    app = Durable(url, event_retention="1h")
    quick = app.task(lambda ctx: None, name="quick", remove_on_complete=0)
    children = []

    @app.task
    def loop(ctx):
        child = ctx.invoke("child", quick)
        ctx.wait_for_result("done", child)
        ctx.step("note", lambda: children.append(child))
        ctx.wait_for_event("go", "go")
        ctx.continue_as_new()

    handle = app.invoke(loop)
    for name in ("go", "go", "unread"):
        app.emit(name, to=handle)
    skip(app)
    clock.advance("2h")
    Worker(app).drain()
    with pytest.raises(ExecutionNotFound):
        app.get_execution(children[0])
    assert [app.get_execution(each).status for each in children[1:]] == ["completed"] * 2
    with engine.connect() as conn:
        assert conn.scalars(sa.select(Event.name)).all() == ["unread"]
    app.close()


def test_a_retry_does_not_repeat_the_earlier_generations_of_a_child_unasked(app, drain):
    charged = []
    undo = app.task(lambda ctx, _: None, name="undo")

    @app.task
    def bill(ctx, month):
        ctx.step("charge", charged.append, month, compensate=undo)
        if month == 2:
            raise PermanentError("the account is closed")
        ctx.continue_as_new(month + 1)

    handle = app.invoke(app.task(lambda ctx: ctx.invoke_and_wait("bill", bill, 1), name="parent"))
    drain()
    with pytest.raises(NotRetryable, match="has continued as new"):
        app.retry(handle)
    app.retry(handle, from_step="bill")
    drain()
    assert charged == [1, 2, 1, 2]
