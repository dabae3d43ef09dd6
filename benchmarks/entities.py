"""What lives long: entities, loops that continue as new, and streams."""

import asyncio
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from queue import SimpleQueue

from benchmarks.support.sections import command, milliseconds, ratio, summary
from benchmarks.support.stage import Stage, stage
from durable import Context, EntityContext, Worker
from durable.local import LocalPostgres

_TURNS, _SAMPLE = 20_000, 200


@dataclass
class Conversation:
    turns: int = 0


def _old_beside_new(take_turns: Callable[[str, int], float]) -> Iterator[str]:
    """`take_turns` gives the ms of each. The two take turns themselves, so that drift hits both."""
    take_turns("old", _TURNS)
    take_turns("new", _SAMPLE // 2)
    rounds = [[take_turns(each, _SAMPLE // 5) for each in ("new", "old")] for _ in range(5)]
    new, old = zip(*rounds, strict=True)
    yield f"around turn {_SAMPLE}: {summary(new, 'ms')}"
    yield f"after turn {_TURNS:,}: {summary(old, 'ms')}, {ratio(old, new)}"


def _median_gap(moments: list[float]) -> float:
    return 1000 * statistics.median(later - earlier for earlier, later in pairwise(moments))


def entity_turns(postgres: LocalPostgres) -> Iterator[str]:
    """From one call of an entity to its next, when each runs a step and changes the state."""
    with stage(postgres) as on:
        moments: list[float] = []

        @on.app.entity("conversation", Conversation).task
        def say(ctx: EntityContext[Conversation], message: int) -> None:
            moments.append(ctx.step("answer", time.monotonic))
            ctx.state.turns += 1

        def take_turns(which: str, count: int) -> float:
            on.app.invoke_many(say, range(count), entity_id=which)[-1].result()
            return _median_gap(moments[-count:])

        with Worker(on.app):
            yield from _old_beside_new(take_turns)


def continued_turns(postgres: LocalPostgres) -> Iterator[str]:
    """The same for a loop that takes an event, runs a step and continues as new."""
    with stage(postgres) as on:
        moments: SimpleQueue[float] = SimpleQueue()

        @on.app.task
        def listen(ctx: Context) -> None:
            ctx.wait_for_event("message", "message")
            ctx.step("answer", lambda: moments.put(time.monotonic()))
            ctx.continue_as_new()

        def take_turns(which: str, count: int) -> float:
            handle = on.app.invoke(listen, dedupe_key=which)
            with on.app.database.pool.transaction() as conn:
                for message in range(count):
                    on.app.emit("message", message, to=handle, session=conn)
            return _median_gap([moments.get(timeout=60) for _ in range(count)])

        with Worker(on.app):
            yield from _old_beside_new(take_turns)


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

        handles = on.app.invoke_many(speak.name, [None] * 1000)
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


main = command(entity_turns, continued_turns, lines, request_and_reply, readers)
