"""What lives long: entities, loops that continue as new, and streams."""

import asyncio
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from benchmarks.support.sections import command, milliseconds, ratio, summary
from benchmarks.support.stage import Stage, stage
from benchmarks.support.workers import RunFailed
from durable import Context, EntityContext, Worker
from durable.local import LocalPostgres

_TURNS, _SAMPLE = 20_000, 200


@dataclass
class Conversation:
    turns: int = 0


def _turn_times(what: str, moments: list[float]) -> str:
    gaps = [1000 * (later - earlier) for earlier, later in pairwise(moments)]
    early, late = gaps[_SAMPLE // 2 :][:_SAMPLE], gaps[-_SAMPLE:]
    return (
        f"{what}: {statistics.median(early):.1f} ms around turn {_SAMPLE}, "
        f"{statistics.median(late):.1f} ms around turn {_TURNS:,}: {ratio(late, early)}"
    )


def conversation(postgres: LocalPostgres) -> Iterator[str]:
    """The time from one turn to the next, when each takes a message and runs a step."""
    with stage(postgres) as on:
        moments: list[float] = []

        @on.app.entity("conversation", Conversation).task
        def say(ctx: EntityContext[Conversation], message: int) -> None:
            moments.append(ctx.step("answer", time.monotonic))
            ctx.state.turns += 1

        with Worker(on.app):
            on.app.invoke_many(say, range(_TURNS), entity_id="one")[-1].result()
        yield _turn_times("as an entity", moments)

    with stage(postgres) as on:
        moments = []

        @on.app.task
        def listen(ctx: Context, turn: int) -> None:
            if ctx.wait_for_event("message", "message") != turn:
                raise RunFailed("the messages were not read in order")
            moments.append(ctx.step("answer", time.monotonic))
            if turn + 1 < _TURNS:
                ctx.continue_as_new(turn + 1)

        handle = on.app.invoke(listen, 0)
        for message in range(_TURNS):
            on.app.emit("message", message, to=handle)
        with Worker(on.app):
            handle.result()
        yield _turn_times("with continue_as_new", moments)


def _rate_of_calls(on: Stage, total: int) -> float:
    on.app.pause_queue("default")
    on.spread("counter.add", total, "entity_id", 1000)
    with on.workers("counter.add", "counter.hold"):
        on.app.resume_queue("default")
        while on.count("task = 'counter.add' AND status = 'completed'") < total:
            time.sleep(0.5)
    return on.rate_of("counter.add", total)


def lines(postgres: LocalPostgres) -> Iterator[str]:
    """Calls to 1,000 ids: beside no-ops, and while 100,000 calls are lined up on another id."""
    noops, alone, beside = [], [], []
    for _ in range(3):
        with stage(postgres) as on:
            noops.append(on.drain_rate("noop", 40_000))
        with stage(postgres) as on:
            alone.append(_rate_of_calls(on, 10_000))
        with stage(postgres) as on:
            on.load("counter.hold", 100_000, entity_id="busy")
            beside.append(_rate_of_calls(on, 10_000))
    yield f"alone: {summary(alone, 'a second')}, {ratio(alone, noops)} the rate of no-ops"
    yield f"beside the long line: {summary(beside, 'a second')}, {ratio(beside, alone)}"


def request_and_reply(postgres: LocalPostgres) -> Iterator[str]:
    """From a caller's invoke until it has the result, on an idle worker."""
    with stage(postgres) as on, on.workers("counter.add", "takes"):
        replies, starts = [], []
        for _ in range(60):
            time.sleep(0.1)
            replies.append(
                milliseconds(lambda: on.app.invoke("counter.add", entity_id="one").result())
            )
            time.sleep(0.1)
            called, handle = time.time(), on.app.invoke("takes", 0.0)
            time.sleep(0.03)  # asking at once would compete with the worker
            starts.append(1000 * (handle.result() - called))
        yield f"{summary(replies, 'ms')}, {ratio(replies, starts)} a plain task's start delay"


def readers(postgres: LocalPostgres) -> Iterator[str]:
    """The connections of a process that reads 1,000 streams at once."""
    others = (
        "SELECT count(*) - 1 FROM pg_stat_activity "
        "WHERE datname = current_database() AND backend_type = 'client backend'"
    )
    with stage(postgres) as on:

        @on.app.task
        def speak(ctx: Context) -> None:
            ctx.step("speak", ctx.publish, "hello")
            ctx.sleep("nap", "1d")

        handles = on.app.invoke_many(speak, [None] * 1000)
        Worker(on.app).drain()
        on.app.close()

        async def watch() -> tuple[int, int]:
            heard, most = [], 0

            async def read(index: int) -> None:
                async for item in on.app.astream(handles[index]):
                    heard.append(item)

            reading = [asyncio.create_task(read(index)) for index in range(len(handles))]
            for _ in range(50):
                await asyncio.sleep(0.1)
                most = max(most, on.ask(others))
            for each in reading:
                each.cancel()
            await asyncio.wait(reading)
            return len(heard), most

        heard, most = asyncio.run(watch())
        yield f"{heard:,} items read, with at most {most} connections open"


main = command(conversation, lines, request_and_reply, readers)
