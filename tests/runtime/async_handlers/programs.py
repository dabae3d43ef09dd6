"""Random async handlers: trees of keyed calls under `gather`, task groups and `as_completed`.

Each key holds a digest of all that the handler has seen so far, and so does each argument. So a
replay that sees two outcomes in another order asks for steps that were never stored.
"""

import asyncio
import time
from dataclasses import dataclass
from zlib import crc32

import sqlalchemy as sa

from durable import Call, PermanentError, Retry, StepFailed

ENTRIES = sa.Table(
    "entries", sa.MetaData(), sa.Column("execution_id", sa.Uuid), sa.Column("key", sa.Text)
)
MOST_TRIES = 3

_FAILURES = (PermanentError, StepFailed)
_CALLS = {"step": 10, "transaction": 3, "parallel": 2, "invoke": 1, "emit": 1, "now": 1}
_JOINS = ("sequence", "gather", "gather all", "task group", "first failure", "as completed")
_RAISING = ("sequence", "gather", "task group", "first failure")


@dataclass(frozen=True)
class Work:
    """A step's function, and its options."""

    is_async: bool
    takes: float
    stumbles: int  # how many of its tries raise an error that may pass
    declines: bool
    backoff: str
    is_compensated: bool
    is_limited: bool

    @property
    def fails(self):
        return self.declines or self.stumbles >= MOST_TRIES

    @property
    def tries(self):
        return min(self.stumbles + 1, MOST_TRIES)


@dataclass(frozen=True)
class Leaf:
    name: str
    kind: str
    works: tuple[Work, ...]
    is_bare: bool  # its call is itself given to asyncio, with no coroutine around it

    @property
    def fails(self):
        return any(work.fails for work in self.works)

    @property
    def sure_to_end(self):
        return {self.name}


@dataclass(frozen=True)
class Join:
    name: str
    kind: str
    parts: tuple["Leaf | Join", ...]
    catches: bool

    @property
    def has_a_failure(self):
        return self.kind in _RAISING and any(part.fails for part in self.parts)

    @property
    def fails(self):
        return self.has_a_failure and not self.catches

    @property
    def sure_to_end(self):
        """Those whose outcomes the handler must see, unless this is cut off from outside."""
        names = {self.name}
        for part in () if self.kind == "task group" and self.has_a_failure else self.parts:
            if not (isinstance(part, Leaf) and part.is_bare):
                names |= part.sure_to_end
            if self.kind == "sequence" and part.fails:
                break
        return names


@dataclass(frozen=True)
class Program:
    episodes: tuple[Join, ...]  # a sleep follows each
    fails: bool

    def nodes(self):
        left = list(self.episodes)
        while left:
            yield (node := left.pop())
            left += getattr(node, "parts", ())


def make_program(random, compensated=0.25):
    trouble = random.choice([0, 0.1, 0.3])

    def work():
        return Work(
            is_async=random.random() < 0.6,
            takes=random.choice([0, 0, random.uniform(0, 0.004), random.uniform(0, 0.02)]),
            stumbles=random.randint(1, MOST_TRIES) if random.random() < trouble else 0,
            declines=random.random() < trouble,
            backoff=random.choice(["1ms", "1m"]),
            is_compensated=random.random() < compensated,
            is_limited=random.random() < 0.15,
        )

    def node(name, size, may_be_bare=False):
        """One with `size` calls. A join of a single part adds only depth."""
        if size == 1 and "." in name and random.random() < 0.7:
            [kind] = random.choices(list(_CALLS), _CALLS.values())
            count = {"step": 1, "transaction": 1, "parallel": random.randint(1, 3)}.get(kind, 0)
            works = tuple(work() for _ in range(count))
            return Leaf(name, kind, works, may_be_bare and random.random() < 0.4)
        kind = random.choice(_JOINS)
        cuts = sorted(random.sample(range(1, size), min(size - 1, random.randint(1, 3))))
        sizes = [end - start for start, end in zip([0, *cuts], [*cuts, size], strict=True)]
        parts = [node(f"{name}.{n}", it, kind != "sequence") for n, it in enumerate(sizes)]
        return Join(name, kind, tuple(parts), catches=random.random() < 0.4)

    episodes = [node(str(n), random.randint(2, 10)) for n in range(random.randint(1, 3))]
    return Program(tuple(episodes), fails=random.random() < 0.3)


class Performance:
    """One run of a program. It keeps what its handler saw, and which functions it called."""

    def __init__(self, ctx, program, limit):
        self.ctx, self._program, self._limit = ctx, program, limit
        self.seen, self.tries = [], []
        self.is_killed = False
        self._tasks = []  # which a failure may leave running

    async def perform(self):
        for episode in self._program.episodes:
            try:
                await self._run(episode)
            except* _FAILURES:
                pass
            while self._tasks:
                await asyncio.gather(self._tasks.pop(), return_exceptions=True)
            await self.ctx.sleep(self._key(f"after {episode.name}"), "1h")
        if self._program.fails:
            raise PermanentError("as the program says")
        return self._key("the end")

    def _key(self, name):
        return f"{name} {crc32(repr(self.seen).encode()):x}"

    def _see(self, name, outcome):
        # A run that has been given up cancels its calls, which a stray gather takes for values.
        if not (self.is_killed or self.ctx._run.outcome):
            self.seen.append((name, outcome))

    async def _run(self, node):
        try:
            value = await (self._call(node) if isinstance(node, Leaf) else self._join(node))
        except* _FAILURES:
            self._see(node.name, "failed")
            raise PermanentError(node.name) from None
        self._see(node.name, repr(value))
        return node.name

    def _start(self, node):
        return self._call(node) if isinstance(node, Leaf) and node.is_bare else self._run(node)

    async def _join(self, join):
        try:
            await self._await_parts(join)
        except* _FAILURES:
            if not join.catches:
                raise

    async def _await_parts(self, join):
        if join.kind == "sequence":
            for part in join.parts:
                await self._run(part)
            return
        if join.kind == "task group":
            async with asyncio.TaskGroup() as group:
                for part in join.parts:
                    group.create_task(self._start(part))
            return
        tasks = [asyncio.ensure_future(self._start(part)) for part in join.parts]
        self._tasks += tasks
        if join.kind.startswith("gather"):
            await asyncio.gather(*tasks, return_exceptions=join.kind == "gather all")
            return
        for each in asyncio.as_completed(tasks):
            try:
                self._see(f"next of {join.name}", repr(await each))
            except _FAILURES:
                self._see(f"next of {join.name}", "failed")
                if join.kind == "first failure":
                    raise

    def _call(self, leaf):
        ctx, key = self.ctx, self._key(leaf.name)
        match leaf.kind:
            case "step":
                [work] = leaf.works
                return ctx.step(key, self._function(work), key, work, **self._options(work))
            case "transaction":
                [work] = leaf.works
                post = self._post_async if work.is_async else self._post
                return ctx.transaction(key, post, key, work, **self._options(work))
            case "parallel":
                calls = [
                    Call(self._function(work), f"{key}/{n}", work, **self._options(work))
                    for n, work in enumerate(leaf.works)
                ]
                return ctx.parallel(key, calls, concurrency=2)
            case "invoke":
                return ctx.invoke(key, "child", key)
            case "emit":
                return ctx.emit(key, str(ctx.execution_id), key)
        return ctx.now(key)

    def _options(self, work):
        return {
            "retry": Retry(attempts=MOST_TRIES, delay=work.backoff, factor=1),
            "compensate": "undo" if work.is_compensated else None,
            "limit": self._limit if work.is_limited else None,
        }

    def _function(self, work):
        return self._work_async if work.is_async else self._work

    def _work(self, key, work):
        self._begin(key, work)
        time.sleep(work.takes)
        return self._end(key, work)

    async def _work_async(self, key, work):
        self._begin(key, work)
        await asyncio.sleep(work.takes)
        return self._end(key, work)

    def _post(self, session, key, work):
        session.execute(sa.insert(ENTRIES).values(execution_id=self.ctx.execution_id, key=key))
        return self._work(key, work)

    async def _post_async(self, session, key, work):
        entry = sa.insert(ENTRIES).values(execution_id=self.ctx.execution_id, key=key)
        await session.execute(entry)
        return await self._work_async(key, work)

    def _begin(self, key, work):
        self.tries.append((key, work, self.ctx.attempt, self.ctx.idempotency_key))

    def _end(self, key, work):
        if self.ctx.attempt <= work.stumbles:
            raise ConnectionError(key)
        if work.declines:
            raise PermanentError(key)
        return key
