"""The kinds of write that commit in batches. Each says how, and the `Writer` does the rest.

A new kind is a class here, a type in `replay/door.py`, and a row in the writer's table.
"""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, ClassVar, Generic, TypeVar, cast
from uuid import UUID

from durable.db.pool import Pool, Timeouts
from durable.models import Status, StepKind
from durable.runtime.replay.door import StepOrCheck
from durable.runtime.replay.outbox import Outbox
from durable.runtime.worker.containment import block_claim
from durable.runtime.worker.lookahead import Lookahead
from durable.services.executions.fence import Verdict
from durable.services.executions.finish import Ending
from durable.services.limits.floors import HolderFloors
from durable.services.permits.grant import Ask, Decision, GiveBack, decide
from durable.services.runs.outcomes import Continue, Outcome, Stop, Suspend, as_stop
from durable.services.runs.settle import settle, settle_standalone
from durable.services.steps.output import store_output
from durable.services.steps.save import Saved, StepWrite, StepWrites
from durable.services.steps.wait import Answer, Wait, evaluate_waits

W = TypeVar("W")
R = TypeVar("R")


class WriteKind(Generic[W, R]):
    gone: ClassVar[Any] = Verdict.GONE  # the reply to a run whose claim is no longer its own
    busy: ClassVar[Any] = Verdict.BUSY

    def __init__(self, pool: Pool, made_work: Callable[[], object]) -> None:
        self._pool, self._made_work = pool, made_work

    def commit(self, writes: list[W], poll: float, timeouts: Timeouts | None) -> Sequence[R]:
        """A reply for each, which is `busy` if its row was. It may keep locks for `poll` seconds.

        A batch whose reply was lost is sent again, so committing twice must do no harm.
        """
        raise NotImplementedError

    def set_aside(self, write: W, error: Exception) -> R:
        """For a write that the server refuses even alone. `busy` has it tried again."""
        raise NotImplementedError

    def weight(self, write: W) -> int:
        """The characters of its values, which bound a batch."""
        return 0

    def needs_patience(self, write: W) -> bool:
        """It may have to lock a whole tree, which is seldom idle all at once."""
        return False

    def _block(
        self, claim: tuple[UUID, int], what: str, error: Exception, *, had_effect: bool = False
    ) -> R:
        """This takes the claim away, so the handler unwinds as it does after a takeover."""
        is_blocked = block_claim(self._pool, claim, what, error, had_effect=had_effect)
        reply: R = self.gone if is_blocked else self.busy
        return reply


class Steps(WriteKind[StepOrCheck | StepWrites, Saved | list[Saved]]):
    gone, busy = Saved(Verdict.GONE, None), Saved(Verdict.BUSY, None)

    def __init__(self, pool: Pool, made_work: Callable[[], object], lookahead: Lookahead) -> None:
        super().__init__(pool, made_work)
        self._lookahead = lookahead

    def commit(
        self, writes: list[StepOrCheck | StepWrites], poll: float, timeouts: Timeouts | None
    ) -> list[Saved | list[Saved]]:
        flat = [
            it for each in writes for it in (each.writes if type(each) is StepWrites else [each])
        ]
        saved = iter(self._save(cast(list[StepOrCheck], flat), timeouts))
        replies: list[Saved | list[Saved]] = []
        for write in writes:
            first = next(saved)
            reply = (
                [first, *islice(saved, len(write.writes) - 1)]
                if type(write) is StepWrites
                else first
            )
            replies.append(self.busy if first.verdict is Verdict.BUSY else reply)
        return replies

    def _save(self, writes: list[StepOrCheck], timeouts: Timeouts | None) -> Sequence[Saved]:
        if not (timeouts or any(isinstance(it, StepWrite) and it.attached for it in writes)):
            return self._lookahead.save_steps(self._pool, writes)  # one statement
        with self._pool.transaction(timeouts) as conn:
            replies = self._lookahead.save_steps(conn, writes)
        self._made_work()
        return replies

    def set_aside(self, write: StepOrCheck | StepWrites, error: Exception) -> Saved | list[Saved]:
        if isinstance(write, StepWrites):
            return []  # its sender tries them one by one
        if not isinstance(write, StepWrite):
            return self._block(write.fence[:2], "checking its claim", error)
        what, had_effect = f'saving step "{write.step["key"]}"', write.step["kind"] == StepKind.STEP
        return self._block(write.fence[:2], what, error, had_effect=had_effect)

    def weight(self, write: StepOrCheck | StepWrites) -> int:
        if isinstance(write, StepWrites):
            return sum(each.weight for each in write.writes)
        return write.weight if isinstance(write, StepWrite) else 0


class Waits(WriteKind[Wait, Answer]):
    def commit(self, writes: list[Wait], poll: float, timeouts: Timeouts | None) -> list[Answer]:
        with self._pool.transaction(timeouts) as conn:
            return evaluate_waits(conn, writes, poll)

    def set_aside(self, write: Wait, error: Exception) -> Answer:
        return self._block(write.fence[:2], f'deciding wait "{write.key}"', error)

    def needs_patience(self, write: Wait) -> bool:
        return bool(write.linked_child or write.mapped)  # which it cancels if it times out


class Outputs(WriteKind[Outbox, Verdict]):
    def commit(self, writes: list[Outbox], poll: float, timeouts: Timeouts | None) -> list[Verdict]:
        taken = {outbox: outbox.take() for outbox in set(writes)}
        with self._pool.transaction(timeouts) as conn:
            verdicts = dict(zip(taken, store_output(conn, list(taken.values())), strict=True))
        for outbox, verdict in verdicts.items():
            if verdict is not Verdict.BUSY:
                outbox.discard(taken[outbox])
        return [verdicts[each] for each in writes]

    def set_aside(self, write: Outbox, error: Exception) -> Verdict:
        what = "saving its stream or its progress"
        return self._block(write.take().fence[:2], what, error, had_effect=True)

    def weight(self, write: Outbox) -> int:
        return write.weight


class Permits(WriteKind[Ask | GiveBack, Decision | Verdict]):
    def __init__(self, pool: Pool, made_work: Callable[[], object]) -> None:
        super().__init__(pool, made_work)
        self._floors = HolderFloors()

    def commit(
        self, writes: list[Ask | GiveBack], poll: float, timeouts: Timeouts | None
    ) -> list[Decision | Verdict]:
        with self._pool.transaction(timeouts) as conn:
            answers, has_woken = decide(conn, writes, self._floors)
        if has_woken or Decision.WAIT in answers:  # a chore must learn when to look again
            self._made_work()
        return answers

    def set_aside(self, write: Ask | GiveBack, error: Exception) -> Decision | Verdict:
        if isinstance(write, GiveBack):
            return Verdict.OK  # it lapses with its claim
        return self._block(write.fence[:2], f'taking a permit of limit "{write.limit.name}"', error)


class Outcomes(WriteKind[Outcome, Verdict]):
    """How runs came out. `on_settled` hears of them, and whether they may have made work."""

    def __init__(self, pool: Pool, on_settled: Callable[[list[Outcome], bool], None]) -> None:
        self._pool, self._on_settled = pool, on_settled
        self._last_stood_alone = False

    def commit(
        self, writes: list[Outcome], poll: float, timeouts: Timeouts | None
    ) -> list[Verdict]:
        verdicts, may_have_made_work = [Verdict.OK] * len(writes), False
        left: Sequence[int] = range(len(writes))
        if self._last_stood_alone and not timeouts:  # so these may well need no transaction either
            left, may_have_made_work = settle_standalone(self._pool, writes)
        if left or not writes:  # an empty batch is a probe
            with self._pool.transaction(timeouts) as conn:
                rest = settle(conn, [writes[n] for n in left], poll)
            may_have_made_work |= rest.may_have_made_work
            self._last_stood_alone = rest.stood_alone
            for n, verdict in zip(left, rest.verdicts, strict=True):
                verdicts[n] = verdict
        done = [each for each, it in zip(writes, verdicts, strict=True) if it is not Verdict.BUSY]
        self._on_settled(done, may_have_made_work)
        return verdicts

    def set_aside(self, write: Outcome, error: Exception) -> Verdict:
        assert write.token is not None
        claim, what = (write.id, write.token), "saving how its run ended"
        had_effect = isinstance(write, Ending) or bool(as_stop(write.transition).failure)
        if (reply := self._block(claim, what, error, had_effect=had_effect)) is not self.busy:
            self._on_settled([write], True)
        return reply

    def weight(self, write: Outcome) -> int:
        if isinstance(write, Ending):
            return len(write.result) if write.result else 0
        if isinstance(write.transition, Suspend) and write.transition.write:
            return write.transition.write.weight
        if isinstance(write.transition, Continue):
            return len(write.transition.payload or "")
        return 0

    def needs_patience(self, write: Outcome) -> bool:
        if isinstance(write, Ending):
            return write.status != Status.COMPLETED
        return isinstance(write.transition, Stop)
