"""durable alone on a fresh database: some tasks, worker processes, and a way to watch."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from datetime import datetime
from multiprocessing.process import BaseProcess
from typing import Any

from benchmarks.support.database import Connection, connect, fresh_database, scalar
from benchmarks.support.workers import RunFailed, wait_until, worker_process
from durable import (
    AsyncContext,
    AsyncEntityContext,
    Context,
    Durable,
    EntityContext,
    Invocation,
    Worker,
)
from durable.local import LocalPostgres


@dataclass
class Counter:
    count: int = 0


async def identity(number: int) -> int:
    return number


def build_app(url: str) -> Durable:
    app = Durable(url)

    @app.task
    def noop(ctx: Context) -> None:
        pass

    @app.task
    def steps(ctx: Context) -> int:
        return sum(ctx.step(f"step-{index}", abs, index) for index in range(5))

    @app.task
    async def steps_async(ctx: AsyncContext) -> int:
        return sum([await ctx.step(f"step-{index}", identity, index) for index in range(5)])

    @app.task(remove_on_complete="1m")
    def fleeting(ctx: Context) -> int:
        return ctx.step("step", abs, 1)

    @app.task
    def takes(ctx: Context, seconds: float) -> float:
        """Returns when it began."""
        began = time.time()
        time.sleep(seconds)
        return began

    @app.task
    def gather(ctx: Context, count: int) -> None:
        ctx.wait_for_all("all", ctx.invoke_many("start", noop.name, [None] * count))

    @app.task
    def mapped(ctx: Context, count: int) -> None:
        ctx.map("all", noop.name, [None] * count, concurrency=100)

    @app.task
    def one_by_one(ctx: Context, count: int) -> int:
        children = ctx.invoke_many("start", noop.name, [None] * count)
        return sum(1 for _ in ctx.as_completed("each", children))

    @app.task
    def child(ctx: Context) -> None:
        ctx.invoke_and_wait("child", noop)

    @app.task
    def answer(ctx: Context, number: int) -> None:
        ctx.emit("answer", "answered", {"number": number})

    @app.task
    def request(ctx: Context, number: int) -> None:
        ctx.invoke("ask", answer, number)
        ctx.wait_for_event("answer", "answered", match={"number": number}, timeout="1h")

    @app.task
    def nap(ctx: Context) -> None:
        ctx.sleep("nap", "10ms")

    @app.task(concurrency=50)
    def limited(ctx: Context) -> None:
        pass

    shared = app.limit("shared", concurrency=50)

    @app.task
    def limited_step(ctx: Context) -> int:
        return ctx.step("step", abs, 1, limit=shared)

    scarce = app.limit("scarce", concurrency=8)  # fewer than a worker has threads

    @app.task
    def waiting_step(ctx: Context) -> int:
        return ctx.step("step", abs, 1, limit=scarce)

    counters = app.entity("counter", Counter)

    @counters.task
    def add(ctx: EntityContext[Counter]) -> int:
        ctx.state.count += 1
        return ctx.state.count

    @counters.task
    async def add_async(ctx: AsyncEntityContext[Counter]) -> int:
        ctx.state.count += 1
        return ctx.state.count

    @counters.task
    def subscribe(ctx: EntityContext[Counter], start: datetime) -> None:
        ctx.state.count += 1
        ctx.schedule("renewal", renew, every="1 month", start=start)

    @counters.task
    def renew(ctx: EntityContext[Counter]) -> int:
        return add(ctx)

    @counters.task
    def hold(ctx: EntityContext[Counter]) -> None:
        ctx.sleep("nap", "1d")

    @app.task
    def tree(ctx: Context, widths: list[int]) -> None:
        """Its leaves never rest, so that their rows are often locked."""
        if widths:
            below = [widths[1:]] * widths[0]
            ctx.wait_for_all("all", ctx.invoke_many("start", tree, below, cancel_with_parent=True))
        for turn in range(10_000):
            ctx.step(f"step-{turn}", abs, turn)
            ctx.sleep(f"nap-{turn}", "1ms")

    @app.task
    def chain(ctx: Context, depth: int) -> None:
        ctx.invoke_and_wait("next", chain, depth - 1) if depth > 1 else ctx.sleep("nap", "1d")

    @app.task
    def waiter(ctx: Context, order: int) -> None:
        ctx.wait_for_event("paid", "paid", match={"order": order})

    @app.task(concurrency=1)
    def one_at_a_time(ctx: Context) -> None:
        time.sleep(3600)

    @app.task(group_concurrency=1)
    def one_a_group(ctx: Context) -> None:
        time.sleep(3600)

    @app.task(rate_limit=(1, "1h"))
    def one_an_hour(ctx: Context) -> None:
        pass

    return app


def serve(url: str, tasks: Sequence[str], options: dict[str, Any]) -> None:
    app = build_app(url)
    app.tasks = {name: app.tasks[name] for name in tasks}
    if not {"limited_step", "waiting_step"}.intersection(tasks):
        app.limits.clear()  # or it would have a chore that the other tasks do not need
    Worker(app, **options).run()


class Stage:
    def __init__(self, url: str, app: Durable, conn: Connection) -> None:
        self.url, self.app, self.conn = url, app, conn

    def ask(self, query: str) -> Any:
        return scalar(self.conn, query)

    def count(self, condition: str) -> int:
        return int(self.ask(f"SELECT count(*) FROM durable.executions WHERE {condition}"))

    def load(self, task: str, count: int, payload: Any = None, **options: Any) -> None:
        for first in range(0, count, 50_000):
            self.app.invoke_many(task, [payload] * min(count - first, 50_000), **options)

    def spread(self, task: str, count: int, option: str, values: int, payload: Any = None) -> None:
        """Load executions that take turns at so many values of one option."""
        options: list[Any] = [{option: str(index % values)} for index in range(count)]
        self.app.invoke_many(task, [Invocation(payload, **each) for each in options])

    @contextmanager
    def workers(self, *tasks: str, count: int = 1, **options: Any) -> Iterator[list[BaseProcess]]:
        """Entered once every one of them has announced itself."""
        announced = "SELECT coalesce(array_agg(pid), '{}') FROM durable.workers"
        with ExitStack() as stack:
            started = [
                stack.enter_context(worker_process(serve, self.url, tasks, options))
                for _ in range(count)
            ]
            pids = {process.pid for process in started}
            wait_until(started[0], lambda: pids <= set(self.ask(announced)), "workers to start")
            yield started

    def is_busy_with(self, task: str) -> bool:
        """Cheap at any size, unlike counting what has finished."""
        rows = f"SELECT true FROM durable.executions WHERE task = '{task}'"
        return bool(
            self.ask(
                f"SELECT coalesce(({rows} AND worker_id IS NOT NULL ORDER BY task LIMIT 1), "
                f"({rows} AND ready AND queue = 'default' ORDER BY resuming LIMIT 1))"
            )
        )

    def await_end_of(self, task: str, patience: float = 600) -> None:
        give_up = time.monotonic() + patience
        while self.is_busy_with(task):
            if time.monotonic() > give_up:
                raise RunFailed(f"waited {patience:.0f} s for {task}")
            time.sleep(0.1)

    def drain_rate(self, task: str, total: int, *also: str, **workers: Any) -> float:
        self.app.pause_queue("default")
        self.load(task, total)
        with self.workers(task, *also, **workers):
            self.app.resume_queue("default")
            self.await_end_of(task)
        return self.rate_of(task, total)

    def rate_of(self, task: str, total: int) -> float:
        """Executions a second, from the first start to the last end as the database has them."""
        completed = f"task = '{task}' AND status = 'completed'"
        if (done := self.count(completed)) != total:
            raise RunFailed(f"{done} of {total} completed")
        span = "extract(epoch FROM max(ended_at) - min(started_at))"
        return total / float(self.ask(f"SELECT {span} FROM durable.executions WHERE {completed}"))


@contextmanager
def stage(postgres: LocalPostgres) -> Iterator[Stage]:
    with fresh_database(postgres) as url, closing(build_app(url)) as app, connect(url) as conn:
        app.migrate()
        yield Stage(url, app, conn)
