"""Storing the steps of a run that has several under way, one commit after another.

Each write names the run's last step, in case a failover has lost that. One step can vouch for all
before it only if they committed in a known order. So those that are ready commit together, as a
round, and the next round waits for that.
"""

from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING

from durable.runtime.promise import Slots
from durable.runtime.replay.door import BULKY
from durable.runtime.replay.driver import reply_to
from durable.services.steps.save import Saved, StepWrite, StepWrites

if TYPE_CHECKING:
    from durable.runtime.replay.run import Run

_MOST = 200  # writes in a round


@dataclass(eq=False, slots=True)
class _Member:
    write: StepWrite
    reply: Saved | None = None


class Rounds:
    def __init__(self) -> None:
        self._mutex = Slots(1)
        self._gathered: deque[_Member] = deque()
        self._most = _MOST

    async def save(self, run: "Run", write: StepWrite) -> Saved:
        member = _Member(write)
        try:
            if (busy := self._mutex.take(member)) is None:  # then it is a round by itself
                [write] = run.stamp([write])
                return _noted(run, write, await reply_to(write))
            self._gathered.append(member)
            await reply_to(busy)
            while member.reply is None:
                await self._commit(run, self._next_round())
            return member.reply
        finally:
            self._mutex.give_back(member)

    async def enter(self, owner: object) -> None:
        """For a step that commits in a transaction of its own. Call `leave` when it is noted."""
        if busy := self._mutex.take(owner):
            await reply_to(busy)

    def try_to_enter(self, owner: object, seconds: float) -> bool:
        return (busy := self._mutex.take(owner)) is None or busy.wait(seconds)

    def leave(self, owner: object) -> None:
        self._mutex.give_back(owner)

    def _next_round(self) -> list[_Member]:
        members = [self._gathered.popleft()]
        while self._gathered and len(members) < self._most:
            if not (_may_share(members[0].write) and _may_share(self._gathered[0].write)):
                break
            members.append(self._gathered.popleft())
        return members

    async def _commit(self, run: "Run", members: list[_Member]) -> None:
        writes = run.stamp([each.write for each in members])
        reply = await (reply_to(StepWrites(writes)) if writes[1:] else reply_to(writes[0]))
        replies = reply if isinstance(reply, list) else [reply] * len(writes)
        if not replies:  # the server has refused one of them, and only singly can we tell which
            self._most = 1
            self._gathered.extendleft(reversed(members))
        for member, write, saved in zip(members, writes, replies, strict=False):
            member.reply = _noted(run, write, saved)


def _noted(run: "Run", write: StepWrite, saved: Saved) -> Saved:
    run.guard.note_reply(saved)
    if saved.is_stored:
        run.journal.note_written(write.step)
    return saved


def _may_share(write: StepWrite) -> bool:
    # If a statement is sent twice, it tells for each execution, not each step, whether it was new.
    return not write.attached and write.weight <= BULKY
