"""durable, through its public API. Options are `Worker`'s keywords."""

from typing import ClassVar

from sqlalchemy.orm import Session

from benchmarks.peers.systems.base import ADD_TO_LEDGER, STEP_COUNT, OnStart, Options, System
from benchmarks.support.database import engine_for
from durable import AsyncContext, Context, Durable, Worker


def identity(number: int) -> int:
    return number


async def async_identity(number: int) -> int:
    return number


def add_to_ledger(session: Session, number: int) -> None:
    session.execute(ADD_TO_LEDGER, {"number": number})


def build_app(url: str, on_start: OnStart) -> Durable:
    app = Durable(url)

    @app.task()
    def noop(ctx: Context, number: int) -> None:
        on_start(number)

    @app.task()
    def steps(ctx: Context, number: int) -> int:
        on_start(number)
        return sum(ctx.step(f"step-{index}", identity, index) for index in range(STEP_COUNT))

    @app.task(name="async-steps")
    async def async_steps(ctx: AsyncContext, number: int) -> int:
        on_start(number)
        return sum([await ctx.step(f"step-{n}", async_identity, n) for n in range(STEP_COUNT)])

    @app.task()
    def echo(ctx: Context, number: int) -> int:
        return number

    @app.task()
    def child(ctx: Context, number: int) -> int:
        on_start(number)
        return ctx.invoke_and_wait("echo", echo, number)

    @app.task()
    def answer(ctx: Context, number: int) -> None:
        ctx.emit("answer", "answered", {"number": number})

    @app.task()
    def reply(ctx: Context, number: int) -> None:
        on_start(number)
        ctx.invoke("ask", answer, number)
        ctx.wait_for_event("answer", "answered", match={"number": number})

    @app.task()
    def transactions(ctx: Context, number: int) -> None:
        on_start(number)
        for index in range(STEP_COUNT):
            ctx.transaction(f"step-{index}", add_to_ledger, number)

    return app


class Adapter(System):
    distribution = "sqlalchemy-durable"
    sizes: ClassVar = {
        "noop": 40_000,
        "steps": 4000,
        "child": 8000,
        "reply": 8000,
        "transactions": 800,
        "invoke": 1000,
        "invoke-many": 25_000,
    }
    tuning: ClassVar = {
        "steps": {"concurrency": 100},
        "reply": {"concurrency": 2},
        "transactions": {"concurrency": 4},
    }

    def __init__(self, url: str) -> None:
        self.app = build_app(url, on_start=lambda number: None)
        self.app.migrate()
        self.callers_engine = engine_for(url)

    def submit(self, task: str, number: int) -> None:
        self.app.invoke(task, number)

    def submit_many(self, task: str, numbers: range) -> None:
        self.app.invoke_many(task, list(numbers))

    def submit_in_session(self, task: str, number: int) -> None:
        with Session(self.callers_engine) as session:
            self.app.invoke(task, number, session=session)
            session.commit()

    def count_finished(self, task: str) -> str:
        return (
            "SELECT count(*) FROM durable.executions "
            f"WHERE task = '{task}' AND status = 'completed'"
        )

    def close(self) -> None:
        self.app.close()
        self.callers_engine.dispose()

    @staticmethod
    def serve(url: str, options: Options, on_start: OnStart) -> None:
        Worker(build_app(url, on_start), **options).run()
