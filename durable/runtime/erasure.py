"""`app.erase`: stopping a subject's executions, and removing them until nothing more is found."""

import logging
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from durable.db.notifier import ANYTHING
from durable.errors import (
    ExecutionBusy,
    ExecutionNotFound,
    InvalidValue,
    NotErasable,
    UsageError,
    WaitTimeout,
)
from durable.models import Role, Status
from durable.runtime.caller import Caller
from durable.runtime.entities import EntityType
from durable.runtime.replay.run import CURRENT_RUN
from durable.runtime.replay.transactions import OPEN_TRANSACTION
from durable.services.actions import cancel_many
from durable.services.erasure import keepers, remove
from durable.services.erasure.subjects import Subject, with_meta
from durable.services.erasure.survey import Member, Survey
from durable.services.scans import in_batches
from durable.sql.contention import pauses
from durable.values import names
from durable.values.display import counted
from durable.values.durations import Duration, duration, spell
from durable.values.names import EntityId, ExecutionRef

log = logging.getLogger("durable")


@dataclass
class Erased:
    """What `app.erase` removed, and what it had to leave.

    - `executions`, `steps`, `stream_items`, `events`, `entities` and `timers` count what has gone.
    - `open` is how many of those executions had not ended.
    - `kept_by` has the ids of other executions that hold an erased result or event, or that an
      erased one started for someone else.
    - `schedules` names those whose payload or `meta` may hold the same data.
    - `not_undone` names the task of each erased compensation that had not completed.
    - `states` has the name and id of each entity whose state an erased call may have written,
      or whose timers may hold the same data.
    - `kept_events` has the ids of the events that an erased execution emitted for someone else.
    """

    executions: int = 0
    steps: int = 0
    stream_items: int = 0
    events: int = 0
    entities: int = 0
    open: int = 0
    kept_by: list[UUID] = field(default_factory=list)
    schedules: list[str] = field(default_factory=list)
    not_undone: list[str] = field(default_factory=list)
    states: list[tuple[str, str]] = field(default_factory=list)
    kept_events: list[UUID] = field(default_factory=list)
    timers: int = 0


def subject_of(
    target: EntityType[Any] | ExecutionRef | None,
    entity_id: EntityId | None,
    meta: Mapping[str, Any] | None,
) -> Subject:
    if (target is None) == (meta is None) or (meta is not None and entity_id is not None):
        raise InvalidValue("erase takes one of: an execution, an entity and its id, or meta=")
    if target is None:
        return with_meta({} if meta is None else meta)
    if isinstance(target, Mapping):
        raise InvalidValue("give the fields by name: erase(meta={...})")
    if entity_id is None:
        if isinstance(target, EntityType):
            raise InvalidValue(f'say which {target.name} to erase: erase(entity, "its id")')
        return Subject(execution=names.execution_id(target))
    name: Any = target.name if isinstance(target, EntityType) else target
    return Subject(entity=(names.label(name, "an entity's name"), names.entity_id(entity_id)))


class Erasure:
    def __init__(self, app: Caller, subject: Subject) -> None:
        run = CURRENT_RUN.get(None)
        if run and not run.open_steps.current:
            raise UsageError("a replay would call app.erase again: call it inside a ctx.step")
        if OPEN_TRANSACTION.get() or (app.ambient and app.ambient.join()):
            raise UsageError(
                "app.erase commits as it goes, and cannot see what this transaction has written: "
                "call it outside atomic() or ctx.transaction"
            )
        self._caller = run and run.claim.id
        self._database = app.database
        self._begin = app.database.pool.transaction
        self._survey = Survey(self._begin, subject)
        self._erased = Erased()
        self._were_open: set[UUID] = set()

    def preview(self) -> Erased:
        """What `carry_out` would give, if nothing ran meanwhile."""
        survey = self._survey
        self._look(is_first=True)
        self._name_keepers()
        self._count(survey.trail)
        self._erased.entities, self._erased.open = int(survey.has_state), len(survey.open)
        self._erased.timers = survey.timers
        return self._erased

    def carry_out(self, force: bool, timeout: Duration) -> Erased:
        self._limit = duration(timeout, "timeout")
        self._give_up = time.monotonic() + self._limit.total_seconds()
        try:
            self._erase(force)
        except ExecutionBusy:
            raise ExecutionBusy(
                "another open transaction holds a row that is to be erased. Some may have gone "
                "already: erase again once that transaction has ended"
            ) from None
        finally:
            if owed := self._erased.not_undone:
                log.warning("erased compensations that had not completed: %r", owed)
        self._erased.open = len(self._were_open)
        return self._erased

    def _erase(self, force: bool) -> None:
        survey, rounds = self._survey, 0
        self._look(is_first=True)
        # Once even so: an open turn, or something to name, may be all that is left.
        while not (rounds and survey.is_empty):
            if survey.open:
                self._stop(force)
            else:
                if rounds > 2:
                    self._check_time("more of it kept arriving")
                rounds += 1
                self._erased.timers = max(self._erased.timers, survey.timers)
                with suppress(remove.Outdated):
                    remove.freeze(self._begin, survey)
                    remove.remove(self._begin, survey, self._count)
                    self._erased.entities |= survey.has_state
                self._name_keepers()  # afterwards, when nobody can take another copy
            self._look()

    def _look(self, *, is_first: bool = False) -> None:
        survey = self._survey
        survey.look_everywhere()
        if is_first and survey.is_empty and (missing := survey.subject.execution):
            raise ExecutionNotFound(missing)
        if self._caller in survey.members:
            raise UsageError(
                "this execution would erase itself: give it the id in its payload and not in its "
                "meta, and invoke it from outside what it erases"
            )

    def _stop(self, force: bool) -> None:
        """Returns when all that have been found have ended."""
        survey, pause = self._survey, pauses(0.02, 1)
        if not force:
            raise NotErasable(
                f"{_still_open(survey.open)}: erase once they have ended, or force it, which "
                "cancels them"
            )
        owed = {each.id for each in survey.members.values() if _is_not_undone(each)}
        while still_open := survey.open:
            self._spare_others()
            self._were_open.update(each.id for each in still_open if not self._undoes(each))
            for ids in in_batches([m.id for m in still_open if not self._undoes(m)], remove.BATCH):
                with self._begin() as conn:
                    cancel_many(conn, ids, remove.REASON)
            self._database.notifier.notify([ANYTHING])
            survey.look_at_executions()
            if survey.open:
                self._check_time(f"{_still_open(survey.open)}, and may need a worker")
                time.sleep(next(pause))
                survey.look_at_executions()
        for each in survey.members.values():
            if _is_not_undone(each) and each.id not in owed:
                raise NotErasable(
                    f'compensation "{each.task}" {each.id} did not complete, and is the only '
                    "record of what is owed. Retry it or undo its step by hand, then erase again"
                )

    def _spare_others(self) -> None:
        """A cancel takes its linked children with it, whoever's they are."""
        parents = {each.id for each in self._survey.open if not self._undoes(each)}
        for child in self._survey.others.values():
            if child.role == Role.LINKED and child.parent_id in parents and not child.ended_at:
                raise NotErasable(
                    f'forcing it would cancel "{child.task}" {child.id}, which is someone else\'s. '
                    f"Erase once that has ended, or cancel its parent {child.parent_id} yourself"
                )

    def _undoes(self, member: Member | None) -> bool:
        """It is a compensation or descends from one, so it is left to finish."""
        while member and member.role != Role.COMPENSATION:
            member = self._survey.members.get(member.parent_id) if member.parent_id else None
        return member is not None

    def _check_time(self, why: str) -> None:
        if time.monotonic() >= self._give_up:
            raise WaitTimeout(
                f"the erasure did not end within {spell(self._limit)}, as {why}. "
                "Erase again to finish it"
            )

    def _name_keepers(self) -> None:
        erased, begin, survey = self._erased, self._begin, self._survey
        kept_by = {*erased.kept_by, *keepers.executions_that_keep(begin, survey)}
        erased.kept_by = sorted(kept_by - survey.trail.keys())
        schedules = keepers.schedules_that_keep(begin, survey)
        erased.schedules = sorted({*erased.schedules, *(s.name for s in schedules if not s.entity)})
        timed = {(each.entity, each.entity_id) for each in schedules if each.entity}
        erased.states = sorted({*erased.states, *timed, *keepers.entities_that_keep(begin, survey)})
        erased.kept_events = sorted(survey.others_events)

    def _count(self, ids: Iterable[UUID]) -> None:
        erased, survey = self._erased, self._survey
        for id_ in ids:
            erased.events += id_ in survey.events
            if member := survey.members.get(id_):
                erased.executions += 1
                erased.steps += member.steps
                erased.stream_items += member.stream_items
                erased.not_undone += [member.task] if _is_not_undone(member) else []


def _is_not_undone(member: Member) -> bool:
    return member.role == Role.COMPENSATION and member.status in (Status.FAILED, Status.CANCELLED)


def _still_open(members: list[Member]) -> str:
    verb, first = "is" if len(members) == 1 else "are", members[0]
    return f'{counted(len(members), "execution")} {verb} open, such as "{first.task}" {first.id}'
