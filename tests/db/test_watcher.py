"""What goes wrong while a caller waits for a result, which another thread looks for."""

import asyncio
import signal
import threading
import time
from contextlib import ExitStack, closing
from contextvars import ContextVar

import pytest
import sqlalchemy as sa

from durable import DatabaseUnavailable, Durable, WaitTimeout
from durable.db import watcher
from durable.db.pool import Timeouts
from durable.runtime import streams
from tests.support.barriers import PATIENCE, eventually


@pytest.fixture
def double(app):
    return app.task(lambda ctx, n: 2 * n, name="double")


def test_the_function_that_gives_the_engine_is_called_in_the_callers_context(
    app, engine, drain, double
):
    handle, current = app.invoke(double, 2), ContextVar("engine")
    drain()
    current.set(engine)
    with closing(Durable(current.get)) as other:
        assert other.wait_for_result(handle.id) == 4


@pytest.mark.parametrize("timeout", [None, "1m"])
def test_a_timeout_error_of_the_callers_own_reaches_it(app, threads, timeout):
    def ring(*_):
        raise TimeoutError("the caller's own alarm")

    def interrupt():
        eventually(lambda: any(it.due_at > it.since + 0.1 for it in app.database.watcher._waiting))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    handle, before = app.invoke("unserved"), signal.signal(signal.SIGUSR1, ring)
    try:
        threads.submit(interrupt)
        with pytest.raises(TimeoutError, match="own alarm"):
            handle.result(timeout)
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_the_longest_timeout_is_taken(app, drain, double):
    handle = app.invoke(double, 2)
    drain()
    assert handle.result("365000d") == asyncio.run(handle.aresult("365000d")) == 4


def test_a_timeout_is_kept_while_the_server_is_absent(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "_LAST_LOOK", PATIENCE)
    with closing(Durable(f"postgresql:///absent?host={tmp_path}")) as app:
        began = time.monotonic()
        with pytest.raises(WaitTimeout) as raised:
            app.wait_for_result("0" * 32, timeout="10ms")
    assert isinstance(raised.value.__cause__, DatabaseUnavailable)
    assert time.monotonic() - began < PATIENCE / 2


def test_a_result_comes_while_other_calls_hold_every_connection(app, drain, double):
    handle = app.invoke(double, 2)
    drain()
    with ExitStack() as held:
        for _ in range(20):
            held.enter_context(app.database.pool.engine.connect())
        assert handle.result(0) == 4


def test_a_connect_hook_that_exits_ends_the_wait_and_not_the_watcher(app, drain, double, threads):
    def leave(*_):
        raise SystemExit("no token")

    handle = app.invoke(double, 2)
    drain()
    app.close()
    sa.event.listen(app.database.engine, "do_connect", leave)
    assert isinstance(threads.submit(handle.result, "5s").exception(PATIENCE), SystemExit)

    sa.event.remove(app.database.engine, "do_connect", leave)
    assert handle.result(0) == 4


def test_results_that_take_too_long_together_are_fetched_apart(app, drain, double, monkeypatch):
    def slow_for_many(pool, places):
        if len(places) > 2:
            pool.run(lambda conn: conn.exec_driver_sql("SELECT pg_sleep(5)"), Timeouts(0.001))
        return read_news(pool, places)

    async def results():
        return await asyncio.gather(*(each.aresult("2s") for each in handles))

    handles, read_news = app.invoke_many(double, range(20)), watcher.read_news
    drain()
    monkeypatch.setattr(watcher, "read_news", slow_for_many)
    assert asyncio.run(results()) == list(range(0, 40, 2))
