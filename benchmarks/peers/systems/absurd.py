"""Absurd's synchronous SDK, on the schema that `absurdctl` bundles."""

from functools import partial
from threading import Thread
from typing import Any, ClassVar

from absurd_sdk import Absurd, TaskContext
from absurdctl import BUNDLED_SCHEMA_SQL  # type: ignore[import-untyped]

from benchmarks.peers.systems.base import STEP_COUNT, OnStart, Options, System, only
from benchmarks.support.database import connect

# Absurd does not let a task await another on its own queue.
MAIN, CHILDREN = "main", "children"
EAGER = {"batch_size": 50, "poll_interval": 0.01}


def build_client(url: str, queue: str, on_start: OnStart) -> Absurd:
    client = Absurd(url, queue_name=queue)

    @client.register_task("noop")
    def noop(number: int, ctx: TaskContext) -> None:
        on_start(number)

    @client.register_task("steps")
    def steps(number: int, ctx: TaskContext) -> int:
        on_start(number)
        return sum(ctx.step(f"step-{index}", partial(int, index)) for index in range(STEP_COUNT))

    @client.register_task("echo", queue=CHILDREN)
    def echo(number: int, ctx: TaskContext) -> int:
        return number

    @client.register_task("child")
    def child(number: int, ctx: TaskContext) -> Any:
        on_start(number)
        spawned = ctx.step("echo", lambda: str(client.spawn("echo", number)["task_id"]))
        return ctx.await_task_result(spawned, queue_name=CHILDREN).result

    @client.register_task("answer")
    def answer(number: int, ctx: TaskContext) -> None:
        ctx.emit_event(f"answered-{number}", number)

    @client.register_task("reply")
    def reply(number: int, ctx: TaskContext) -> None:
        on_start(number)
        ctx.step("ask", lambda: str(client.spawn("answer", number)["task_id"]))
        ctx.await_event(f"answered-{number}")  # It matches by name alone.

    return client


class Adapter(System):
    distribution = "absurd-sdk"
    sizes: ClassVar = {
        "noop": 1600,
        "steps": 400,
        "child": 300,
        "reply": 300,
        "invoke": 1000,
        "invoke-many": 2000,
    }
    tuning: ClassVar = {
        "noop": {**EAGER, "clients": 8, "batch_size": 100},
        "steps": {**EAGER, "clients": 4},
        "reply": {**EAGER, "clients": 4},
        "child": {**EAGER, "clients": 2, "concurrency": 50, "child_clients": 2},
    }

    def __init__(self, url: str) -> None:
        self.conn = connect(url)
        self.conn.execute(BUNDLED_SCHEMA_SQL)
        self.client = Absurd(self.conn, queue_name=MAIN)
        for queue in (MAIN, CHILDREN):
            self.client.create_queue(queue)

    def submit(self, task: str, number: int) -> None:
        self.client.spawn(task, number, queue=MAIN)

    def submit_many(self, task: str, numbers: range) -> None:
        with self.conn.transaction():  # It has no bulk call.
            for number in numbers:
                self.submit(task, number)

    def count_finished(self, task: str) -> str:
        return (
            f"SELECT count(*) FROM absurd.t_{MAIN} "
            f"WHERE task_name = '{task}' AND state = 'completed'"
        )

    def close(self) -> None:
        self.conn.close()

    @staticmethod
    def serve(url: str, options: Options, on_start: OnStart) -> None:
        # A client works through a single connection, so the process runs several.
        polling = only(options, "batch_size", "poll_interval")
        workers = [(MAIN, polling | only(options, "concurrency"))] * options.get("clients", 1)
        workers += [(CHILDREN, polling)] * options.get("child_clients", 0)
        threads = [
            Thread(target=build_client(url, queue, on_start).start_worker, kwargs=keywords)
            for queue, keywords in workers
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
