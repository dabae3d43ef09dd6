"""On free-threaded Python, a new thread gets a copy of its starter's context variables."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context

import pytest

from durable import Worker
from durable.runtime.replay import threads
from durable.runtime.replay.run import CURRENT_RUN

tenant = ContextVar("tenant", default=None)


@pytest.fixture(autouse=True)
def inheriting(monkeypatch):
    """Any other Python is made to do the same."""
    if getattr(sys.flags, "thread_inherit_context", False):
        return
    start = threading.Thread.start

    def start_in_a_copy(thread):
        context, run = copy_context(), thread.run
        thread.run = lambda: context.run(run)
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", threads.without_inheritance(start_in_a_copy))


def whose():
    return [(run := CURRENT_RUN.get(None)) and run.task.name, tenant.get()]


def test_a_shared_pools_thread_belongs_to_no_run_unless_it_is_given_a_context(app):
    def work(ctx, who):
        tenant.set(who)
        return [
            ctx.step("bare", lambda: pool.submit(whose).result()),
            ctx.step("given", lambda: pool.submit(copy_context().run, whose).result()),
            ctx.step("timed", whose, timeout="30s"),
        ]

    handles = [app.invoke(app.task(work, name=who), who) for who in ("ann", "bob")]
    with ThreadPoolExecutor(1) as pool:
        Worker(app, concurrency=1).drain()
    assert [each.result(0) for each in handles] == [
        [[None, None], [who, who], [who, who]] for who in ("ann", "bob")
    ]


def test_the_programs_own_threads_still_inherit_and_a_workers_do_not(app):
    def program():
        tenant.set("ann")
        with ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(tenant.get).result())
        Worker(app).drain()

    seen = []
    app.hooks.run_ended.append(lambda ended: seen.append(tenant.get()))
    app.invoke(app.task(lambda ctx: None, name="nothing"))
    copy_context().run(program)
    assert seen == ["ann", None]
