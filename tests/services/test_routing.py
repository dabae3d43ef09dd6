"""Work follows its task to another queue, unless it was given one."""

from contextlib import ExitStack, closing
from dataclasses import dataclass

import pytest
import sqlalchemy as sa

from durable import Durable, PermanentError, Worker
from durable.runtime.worker.maintenance import pruner
from durable.services.workers.poll import poll_work
from durable.testing import drain
from tests.support.barriers import eventually


@dataclass
class Box:
    count: int = 0


@pytest.fixture
def release(url):
    """The same app in each release, but for the queue of the tasks that do the work."""
    with ExitStack() as stack:

        def make(queue):
            app = stack.enter_context(closing(Durable(url)))

            @app.task(queue=queue)
            def send(ctx, how=None):
                if how == "sleep":
                    ctx.sleep("nap", "1h")
                elif how == "wait":
                    ctx.wait_for_event("go", "go")
                elif how == "fail" and queue == "mail":
                    raise PermanentError
                return queue

            app.entity("box", Box).task(send.handler, queue=queue)
            app.task(lambda ctx: ctx.map("all", send, ["wait", 0, 0], concurrency=1), name="fan")
            return app

        yield make


def queues(app, *handles):
    return [app.get_execution(each).queue for each in handles]


def as_stored_by_0_2_0(engine):
    with engine.begin() as conn:
        conn.execute(sa.text("UPDATE durable.executions SET queue_given = NULL"))
        conn.execute(
            sa.text("""
                UPDATE durable.map_items
                SET invocation = CAST(CAST(invocation AS jsonb) - 'queue_given' AS text)
            """)
        )


def from_sql(engine, arguments=""):
    with engine.begin() as conn:
        return conn.scalar(sa.text(f"SELECT durable.invoke('send'{arguments})"))


@pytest.mark.parametrize("is_older", [False, True])
@pytest.mark.parametrize("is_rolled_back", [False, True])
def test_work_in_every_state_follows(release, engine, clock, is_older, is_rolled_back):
    old, new = release("mail"), release("email")
    asleep, waiting, failed, done = old.invoke_many("send", ["sleep", "wait", "fail", None])
    calls = old.invoke_many("box.send", ["wait", None], entity_id="a")
    fan = old.invoke("fan")
    old.schedule("hourly", "send", cron="@hourly")
    drain(old)
    delayed, ready, by_sql = old.invoke("send", delay="1h"), old.invoke("send"), from_sql(engine)
    elsewhere = old.invoke("send", queue="bulk")
    if is_older:
        as_stored_by_0_2_0(engine)

    drain(new)
    resting = [asleep, waiting, delayed, *calls]
    assert set(queues(new, *resting, ready, by_sql, failed)) == {"email"}
    assert queues(new, done, elsewhere) == ["mail", "bulk"]
    live, queue = (old, "mail") if is_rolled_back else (new, "email")
    live.emit("go")
    clock.advance("1h")
    drain(live)
    [tick] = live.list_executions(dedupe_key="schedule:hourly")
    new.retry(failed)
    drain(new)

    assert {live.wait_for_result(each, timeout=0) for each in (*resting, tick)} == {queue}
    assert (fan.result(0), failed.result(0)) == ([queue] * 3, "email")
    assert [each.id for each in live.list_executions(status="pending")] == [elsewhere.id]


@pytest.mark.parametrize("is_registered", [False, True])
def test_what_was_given_its_queue_stays(release, engine, is_registered):
    old, new = release("mail"), release("email")
    if is_registered:
        drain(old)
    given = [old.invoke("send", queue="mail", delay=delay) for delay in (None, "10s")]
    given.append(from_sql(engine, ", queue => 'mail'"))
    others = [old.invoke("send", delay=delay) for delay in (None, "10s")]

    drain(new, skip_ahead=True)

    assert [each.result(0) for each in others] == ["email"] * 2
    assert queues(new, *given) == ["mail"] * 3
    with engine.begin() as conn:
        assert not poll_work(conn, [], None).has_strays


def test_a_debounce_takes_the_last_callers_word(release):
    old, new = release("mail"), release("email")
    for key, order in {"given": (None, "mail"), "left out": ("mail", None)}.items():
        for queue in order:
            old.invoke("send", dedupe_key=key, debounce="1s", queue=queue)

    drain(new, skip_ahead=True)

    found = {each.dedupe_key: each.queue for each in new.list_executions()}
    assert found == {"given": "mail", "left out": "email"}


def test_callers_of_any_release_reach_a_running_worker(release, engine, start_worker, monkeypatch):
    behind, live, ahead = map(release, ("post", "mail", "email"))
    drain(behind)
    monkeypatch.setattr(pruner, "_EVERY", 3600)  # or its pass would move them too
    start_worker(live)
    with engine.begin() as conn:  # as a caller of 0.2.0 inserts it
        oldest = conn.scalar(sa.text("SELECT durable.invoke('send', queue => 'post')"))
        conn.execute(sa.text("UPDATE durable.executions SET queue_given = NULL, ready = true"))

    sent = [oldest, behind.invoke("send"), ahead.invoke("send")]

    assert [live.wait_for_result(each, timeout="30s") for each in sent] == ["mail"] * 3


def test_two_live_releases_agree_and_a_rollback_takes_the_work_back(release, clock, start_worker):
    old, new = release("mail"), release("email")
    first, second = start_worker(old), start_worker(new)
    new.pause_queue("email")
    held = old.invoke("send")
    for _ in range(2):
        clock.advance("2m")  # so each registers its tasks again
        for worker in (second, first):
            worker.drain()
            assert queues(old, held, old.invoke("send")) == ["email"] * 2

    second.stop()

    assert held.result("30s") == "mail"


def test_work_waits_for_no_queue_that_has_yet_to_get_a_worker(release, start_worker):
    old, new = release("mail"), release("email")
    start_worker(old)
    start_worker(new, queues=["default"])
    assert new.invoke("send").result("30s") == "mail"

    start_worker(new, queues=["email"])
    assert old.invoke("send").result("30s") == "email"


def test_dropping_the_old_queue_spares_what_has_yet_to_move(release):
    old, new = release("mail"), release("email")
    follows, stays = (old.invoke("send", queue=it, delay="1h") for it in (None, "mail"))

    with Worker(new):
        assert new.drop_queue("mail", force=True) == 1

    drain(new, skip_ahead=True)
    assert follows.result(0) == "email"
    assert stays.id not in {each.id for each in new.list_executions()}


def test_explain_names_the_queue_that_it_is_moving_to(release):
    old, new = release("mail"), release("email")
    drain(old)
    handle = old.invoke("send")
    new.pause_queue("email")

    with Worker(new):
        assert 'queue "email" is paused' in new.explain(handle)
        eventually(lambda: queues(new, handle) == ["email"])
