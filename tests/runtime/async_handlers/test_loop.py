"""The one event loop, and how a worker treats the runs that are on it."""

import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial

import pytest
from click.testing import CliRunner
from werkzeug.test import Client

from durable import ExecutionFailed, Retry, UsageError, Worker, testing
from durable.cli import main
from durable.dashboard import create_dashboard
from durable.runtime.worker import stalls
from durable.runtime.worker.group_commit import GroupCommit
from tests.runtime.async_handlers.support import Latches, echo, passes
from tests.support.barriers import PATIENCE, eventually
from tests.support.workers import in_its_cell

SOON, ONCE = f"{PATIENCE}s", Retry(attempts=1)
tenant = ContextVar("tenant")


async def which_loop():
    return id(asyncio.get_running_loop())


async def hang(reached, cancelled):
    reached.set()
    try:
        await asyncio.Event().wait()
    finally:
        cancelled.set()


def overrun(worker):
    """Make the runs that are under way two hours old."""
    for dispatcher in in_its_cell(worker)._dispatchers:
        for job in dispatcher.workload.running.copy():
            job.started_at -= 7200


def test_one_loop_runs_all_async_code_and_outlives_its_workers(app, drain):
    plain = app.task(lambda ctx: ctx.step("ask", which_loop), name="plain")
    timed = app.task(lambda ctx: ctx.step("ask", lambda: which_loop(), timeout="1h"), name="timed")
    handles = []
    for task in (plain, timed, app.task(which_loop), plain):
        handles.append(app.invoke(task))
        drain()

    assert len({handle.result(0) for handle in handles}) == 1


@pytest.mark.slow
def test_an_app_with_nothing_async_starts_no_loop_and_imports_no_more(url):
    program = f"""if True:
        import sys, threading
        from durable import Durable, Worker
        app = Durable({url!r})
        handle = app.invoke(app.task(lambda ctx: ctx.parallel("p", [int, str]), name="plain"))
        Worker(app).drain()
        assert handle.result(0) == [0, ""]
        print([it for it in threading.enumerate() if it.name == "durable-loop"])
        print(sorted({{"sqlalchemy.ext.asyncio", "anyio", "pydantic_ai"}} & sys.modules.keys()))
    """
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)

    assert ran.stdout.split() == ["[]", "[]"], ran.stderr


def test_async_runs_hold_no_thread_and_have_a_bound_of_their_own(app, start_worker, gate):
    latches, running, most = Latches(), set(), [0]

    @app.task
    async def waits(ctx, nth):
        async def wait():
            running.add(nth)
            most[0] = max(most[0], len(running))
            await latches.wait("go")
            running.remove(nth)

        await ctx.step("wait", wait)

    held = app.invoke(app.task(lambda: gate.pass_through(), name="held"))
    quick = app.task(lambda: None, name="quick")
    worker = start_worker(concurrency=2, async_concurrency=60)
    gate.await_arrival()
    before, handles = threading.active_count(), app.invoke_many(waits, range(100))
    eventually(lambda: len(running) == 60)
    app.invoke(quick).result(SOON)

    assert threading.active_count() < before + 10
    assert (len(running), app.get_execution(held).status) == (60, "running")
    worker._lifecycle._loop.post(latches.open, "go")
    for handle in handles:
        handle.result(SOON)
    assert most == [60]


def test_operators_see_which_kind_of_place_is_full(app, url, start_worker, gate):
    @app.task
    async def awaiting(ctx):
        await ctx.step("hold", gate.pass_through)

    app.task(lambda: None, name="plain")
    start_worker(concurrency=3, async_concurrency=1)
    awaiting.invoke()
    gate.await_arrival()

    assert "have no room for another async run; it is next" in app.explain(awaiting.invoke())
    assert "0/3, 1/1 async" in CliRunner().invoke(main, ["workers", "--database-url", url]).output
    page = Client(create_dashboard(app, authorize=lambda request: True)).get("/workers").text
    assert "of 1 async" in page
    gate.open()


def test_steps_that_await_a_result_hold_no_thread(app, start_worker):
    arrived = []

    @app.task
    async def follow(ctx):
        async def wait():
            arrived.append(await asyncio.to_thread(int))
            return await leader.aresult()

        return await ctx.step("wait", wait)

    leader = app.task(lambda ctx: ctx.wait_for_event("go", "go"), name="lead").invoke()
    start_worker()
    handles = []
    for nth in range(40):  # more than asyncio has threads
        handles.append(follow.invoke())
        eventually(lambda nth=nth: len(arrived) > nth)
    app.emit("go", 7)

    assert [handle.result(SOON) for handle in handles] == [7] * 40


def test_async_with_lends_the_callers_loop(app):
    plain = app.task(lambda ctx: ctx.step("ask", which_loop), name="plain")
    awaiting = app.task(which_loop)

    async def serve():
        async with Worker(app) as worker:
            with pytest.raises(UsageError, match=r"await adrain\(\)"):
                worker.drain()
            handles = [await task.ainvoke() for task in (plain, awaiting)]
            found = [await handle.aresult(SOON) for handle in handles]
        last = await awaiting.ainvoke()
        await Worker(app).adrain()
        return {*found, await last.aresult(0), await which_loop()}

    assert len(asyncio.run(serve())) == 1


def test_a_host_that_cancels_every_task_spends_no_attempt_and_undoes_nothing(app):
    reached = threading.Event()

    @app.task(retry=ONCE)
    async def workflow(ctx):
        await ctx.step("call", hang, reached, threading.Event())

    async def serve():
        async with Worker(app):
            await asyncio.to_thread(reached.wait, PATIENCE)
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()

    handle = app.invoke(workflow)
    asyncio.run(serve())

    execution = app.get_execution(handle)
    assert (execution.status, execution.attempts, execution.is_blocked) == ("pending", 0, False)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_runs_timeout_cancels_its_function_and_leaves_the_step_in_doubt(
    app, start_worker, is_async
):
    reached, cancelled = threading.Event(), threading.Event()
    refunded = []
    refund = app.task(lambda paid: refunded.append(paid), name="refund")

    def plain(ctx):
        charge = partial(hang, reached, cancelled) if ctx.run_number == 1 else partial(echo, "paid")
        return ctx.step("charge", charge, compensate=refund)

    async def awaiting(ctx):
        await plain(ctx)

    task = app.task(awaiting if is_async else plain, timeout="1h", retry=ONCE)
    worker, handle = start_worker(), app.invoke(task)
    assert reached.wait(PATIENCE)
    overrun(worker)

    with pytest.raises(ExecutionFailed, match="longer than its timeout of 1h"):
        handle.result(SOON)
    assert cancelled.wait(PATIENCE)
    assert "in hang" in app.get_execution(handle).traceback
    assert eventually(lambda: refunded) == ["paid"]  # as its last try has found
    eventually(lambda: not any(pool.stuck for pool in worker._lifecycle._pools))


def test_a_timeout_frees_the_place_and_the_thread_of_a_run_that_hangs(app, start_worker, gate):
    @app.task(timeout="1h", retry=Retry(delay=0))
    async def workflow(ctx):
        await ctx.step("call", lambda: ctx.run_number > 1 or gate.pass_through())
        return ctx.run_number

    worker, handle = start_worker(concurrency=1, async_concurrency=1), app.invoke(workflow)
    gate.await_arrival()
    overrun(worker)

    assert handle.result(SOON) == 2


def test_a_timeout_cancels_an_async_batch(app, start_worker):
    reached, cancelled = threading.Event(), threading.Event()

    @app.batch_task(size=3, wait="1h", timeout="1h", retry=ONCE)
    async def bulk(ctx, payloads):
        await hang(reached, cancelled)

    handles, worker = app.invoke_many(bulk, range(3)), start_worker()
    assert reached.wait(PATIENCE)
    overrun(worker)

    for handle in handles:
        with pytest.raises(ExecutionFailed, match="timeout"):
            handle.result(SOON)
    assert cancelled.wait(PATIENCE)


def test_a_steps_timeout_cancels_only_that_step(app, drain):
    cancelled = threading.Event()

    @app.task(retry=ONCE)
    async def workflow(ctx):
        slow = ctx.step("slow", hang, threading.Event(), cancelled, timeout="1ms")
        outcomes = await asyncio.gather(slow, ctx.step("quick", echo, 1), return_exceptions=True)
        return list(map(str, outcomes))

    handle = app.invoke(workflow)
    drain()

    assert cancelled.is_set()
    assert "longer than its timeout" in handle.result(0)[0]
    assert handle.result(0)[1] == "1"


def test_a_worker_that_runs_out_of_patience_cancels_its_steps_and_hands_them_back(
    app, start_worker
):
    reached, cancelled = threading.Event(), threading.Event()

    @app.task(retry=ONCE)
    async def workflow(ctx):
        await ctx.step("call", hang, reached, cancelled)

    worker, handle = start_worker(shutdown_timeout=0), app.invoke(workflow)
    assert reached.wait(PATIENCE)
    worker.stop()

    assert cancelled.wait(PATIENCE)
    execution = app.get_execution(handle)
    assert (execution.status, execution.attempts, execution.steps) == ("pending", 0, [])


@pytest.mark.parametrize("spelling", [lambda event: event, lambda event: event.wait(PATIENCE)])
def test_a_cancel_interrupts_no_step_and_can_be_awaited(app, start_worker, spelling):
    reached = threading.Event()

    @app.task
    async def workflow(ctx):
        async def watch():
            reached.set()
            return await spelling(ctx.cancel_event)

        await ctx.step("watch", watch)
        await ctx.step("later", echo, 1)

    start_worker()
    handle = app.invoke(workflow)
    assert reached.wait(PATIENCE)
    app.cancel(handle)
    eventually(lambda: app.get_execution(handle).status == "cancelled")

    assert [(step.key, step.result) for step in app.get_execution(handle).steps] == [
        ("watch", True)
    ]


def test_code_that_blocks_the_loop_is_named_and_loses_no_lease(
    app, start_worker, gate, caplog, monkeypatch
):
    monkeypatch.setattr(stalls, "BLOCKED_AFTER", 0)

    async def call_the_bank():
        gate.pass_through()

    @app.task
    async def pay(ctx):
        await ctx.step("charge", call_the_bank)

    worker, handle = start_worker(lease="1s"), app.invoke(pay)
    gate.await_arrival()
    heartbeat = in_its_cell(worker)._heartbeat
    token, beat_at = heartbeat.lease.token, heartbeat._beat_at
    eventually(lambda: "blocks the event loop" in caplog.text and heartbeat._beat_at > beat_at)
    assert heartbeat.lease.token == token
    gate.open()
    handle.result(SOON)

    assert '"pay", step "charge" blocks the event loop' in caplog.text
    assert "in pass_through" in caplog.text
    assert app.get_execution(handle).runs == 1


def test_a_worker_whose_async_places_are_all_stuck_is_unhealthy(
    app, start_worker, caplog, monkeypatch
):
    monkeypatch.setattr(stalls, "STUCK_AFTER", 0.2)

    @app.task
    async def workflow(ctx):
        await ctx.step("call", hang, threading.Event(), threading.Event())

    worker = start_worker(async_concurrency=2, lease="1h", shutdown_timeout=0)
    app.invoke_many(workflow, [None] * 2)
    eventually(lambda: not worker._lifecycle.can_claim)

    assert '2 runs in "workflow", step "call"' in caplog.text


@pytest.mark.parametrize("error", [SystemExit, KeyboardInterrupt, asyncio.CancelledError])
def test_no_error_of_a_step_or_a_task_ends_the_loop(app, drain, error):
    async def fail():
        raise error

    @app.task(retry=ONCE)
    async def in_a_step(ctx):
        await ctx.step("fail", fail)

    @app.task(retry=ONCE)
    async def in_a_task():
        await asyncio.create_task(fail())

    handles = [app.invoke(task) for task in (in_a_step, in_a_task, app.task(which_loop))]
    drain()

    assert [app.get_execution(it).status for it in handles] == ["failed", "failed", "completed"]


def test_async_middleware_wraps_both_kinds_and_plain_only_just_one(app):
    seen = []

    @app.middleware
    async def enter_tenant(ctx, call_next):
        tenant.set(await echo(ctx.meta["tenant"]))
        try:
            return (await call_next()).upper()
        except Exception:
            seen.append("a suspension was taken for an error")
            raise

    @app.middleware(plain_only=True)
    def note(ctx, call_next):
        seen.append((ctx.task, threading.current_thread().name))
        return call_next()

    @app.task
    def plain(ctx):
        ctx.sleep("nap", "1h")
        return ctx.step("ask", tenant.get)

    @app.task
    async def awaiting(ctx):
        await ctx.sleep("nap", "1h")
        return await ctx.step("ask", tenant.get)

    handles = [app.invoke(task, meta={"tenant": task.name}) for task in (plain, awaiting)]
    testing.drain(app, skip_ahead=True)

    assert [handle.result(0) for handle in handles] == ["PLAIN", "AWAITING"]
    assert seen == [("plain", "durable-handler")] * 2


def test_an_async_function_resumes_from_its_progress_without_waiting_on_the_loop(app):
    loop_waited = []

    def workflow(ctx):
        async def talk():
            for nth in range(ctx.progress or 0, 4):
                ctx.publish(nth)
                ctx.set_progress(nth + 1)
                ctx.checkpoint()
                if (nth, ctx.attempt) == (1, 1):
                    raise ConnectionError

        commit = ctx._run.writer.commit
        ctx._run.writer.commit = lambda write: (
            loop_waited.append(ctx._run.writer.loop.is_current) or commit(write)
        )
        return ctx.step("talk", talk)

    async def awaiting(ctx):
        await workflow(ctx)

    handles = [app.invoke(app.task(each)) for each in (workflow, awaiting)]
    testing.drain(app, skip_ahead=True)

    assert [[item.value for item in app.stream(it)] for it in handles] == [[0, 1, 2, 3]] * 2
    assert loop_waited
    assert not any(loop_waited)


def test_a_large_result_does_not_hold_up_the_loop(app, drain):
    handles = app.invoke_many(app.task(echo), ["x" * 100_000] * 3)
    drain()

    assert [len(handle.result(0)) for handle in handles] == [100_000] * 3


def test_runs_that_are_slow_to_clean_up_after_a_timeout_do_not_stop_the_worker(app, start_worker):
    latches, reached = Latches(), []

    @app.task(timeout="1h", retry=ONCE)
    async def workflow():
        try:
            reached.append(True)
            await asyncio.Event().wait()
        finally:
            await latches.wait("closed")

    worker, handles = start_worker(concurrency=2), app.invoke_many(workflow, [None] * 3)
    eventually(lambda: len(reached) == 3)
    overrun(worker)
    eventually(lambda: all(app.get_execution(it).status == "failed" for it in handles))
    worker._lifecycle._enforce_timeouts()
    worker._lifecycle._loop.post(latches.open, "closed")

    assert worker._lifecycle.failure is None


@pytest.mark.parametrize("hangs_first", [True, False])
def test_a_timeout_cancels_a_middleware(app, start_worker, hangs_first):
    reached, cancelled = threading.Event(), threading.Event()

    @app.middleware
    async def hanging(ctx, call_next):
        if not hangs_first:
            await call_next()
        await hang(reached, cancelled)

    handle = app.invoke(app.task(which_loop, timeout="1h", retry=ONCE))
    worker = start_worker()
    assert reached.wait(PATIENCE)
    overrun(worker)

    assert cancelled.wait(PATIENCE)
    eventually(lambda: app.get_execution(handle).status == "failed")
    assert "in hang" in app.get_execution(handle).traceback


def test_a_worker_starts_drains_and_stops_without_the_loops_own_threads(app, gate):
    handle, cleaned, checked = app.invoke(app.task(which_loop)), set(), set()
    app.hooks.thread_ended.append(lambda: cleaned.add(threading.current_thread()))
    app.require_commits = lambda: checked.add(threading.current_thread())  # Django's connects

    async def serve():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        busy = asyncio.create_task(asyncio.to_thread(gate.pass_through))
        await asyncio.sleep(0)
        await Worker(app).adrain()
        gate.open()
        await busy

    asyncio.run(serve())

    assert app.get_execution(handle).status == "completed"
    assert checked - cleaned <= {threading.current_thread()}


def test_large_results_that_wait_for_the_database_hold_few_threads(
    app, start_worker, gate, monkeypatch
):
    send_bulky, returned = GroupCommit.send_bulky, []
    monkeypatch.setattr(
        GroupCommit, "send_bulky", lambda *it: gate.pass_through() or send_bulky(*it)
    )

    @app.task
    async def large():
        returned.append(True)
        return "x" * 20_000

    worker, handles = start_worker(), app.invoke_many(large, [None] * 60)
    eventually(lambda: len(returned) == 60)
    asyncio.run_coroutine_threadsafe(passes(), worker._lifecycle._loop.aio).result()
    spare = [each for each in threading.enumerate() if each.name == "durable-spare"]
    gate.open()

    assert len(spare) < 30
    assert all(handle.result(SOON) for handle in handles)
