"""What must hold of an upgrade, besides the chaos run's checks. Each yields its violations."""

from collections import Counter, defaultdict
from typing import NamedTuple

from durable.models.settings import REVISION

LONGEST_CALL = 2.0  # seconds


class Call(NamedTuple):
    release: str
    name: str
    began: float
    ended: float
    failure: str | None

    @property
    def seconds(self):
        return self.ended - self.began


class Record(NamedTuple):
    calls: list[Call]
    migration: tuple[float, float]  # its start and its end
    owed: dict[str, float]  # the effects that callers asked for, and when
    effects: list[tuple[str, str]]  # those that took place, and the revision of the worker's code
    sales: dict[str, list[str]]  # the state of each release's till
    charges: list[tuple[str, str]]  # each try of the longest step: its release, and its key
    history: tuple[object, object]  # a digest from before the upgrade, and one from after it
    transfers_carried_over: int


def no_call_failed(record):
    yield from (str(call) for call in record.calls if call.failure)


def no_call_waited_long(record):
    for call in record.calls:
        if call.seconds > LONGEST_CALL:
            into = call.began - record.migration[0]
            yield f"{call.name} took {call.seconds:.1f} s, from {into:.1f} s into the migration"


def each_call_took_effect_once(record):
    counts = Counter(subject for subject, _ in record.effects if not subject.startswith("tick"))
    for subject in counts.keys() | record.owed.keys():
        if counts[subject] != (subject in record.owed):
            yield f'"{subject}" took effect {counts[subject]} times'


def entities_kept_their_calls_in_order(record):
    for release, sales in record.sales.items():
        sent = [subject for subject in record.owed if subject.startswith(f"{release} call_an")]
        if sales != sent:
            yield f"the {release} callers' till has {sales}, and was sent {sent}"


def each_tick_ran_once(record):
    ticks = Counter(int(it.split()[1]) for it, _ in record.effects if it.startswith("tick"))
    began, ended = map(int, record.migration)
    for second in range(min([began, *ticks]), max([ended, *ticks]) + 1):
        if ticks[second] != 1:
            yield f"the tick of {second} ran {ticks[second]} times"


def an_interrupted_step_kept_its_key(record):
    releases, keys = ({each[n] for each in record.charges} for n in range(2))
    if releases != {"old", "new"} or len(keys) != 1:
        yield f"its tries were {record.charges}"


def old_workers_claimed_nothing_afterwards(record):
    for subject, revision in record.effects:
        if revision != REVISION and record.owed.get(subject, 0) > record.migration[1]:
            yield f'a worker of revision {revision} ran "{subject}"'


def the_history_and_its_rates_are_unchanged(record):
    before, after = record.history
    if before != after:
        yield f"{before} became {after}"


def the_old_release_was_busy_throughout(record):
    """Or the rehearsal has proved nothing."""
    began, ended = record.migration
    phases = defaultdict(set)
    for call in record.calls:
        if call.release == "old":
            phases[call.name].add((call.began > began) + (call.began > ended))
    for name, seen in phases.items():
        if len(seen) < 3 and name not in ("retry", "emit", "stream", "cancel"):  # left to chance
            yield f"{name} was not called before, during and after the migration"
    if len({revision for _, revision in record.effects}) != 2:
        yield "the workers of only one release had any effect"
    if not record.transfers_carried_over:
        yield "no transfer was begun by the old release and ended by the new one"


CHECKS = [
    no_call_failed,
    no_call_waited_long,
    each_call_took_effect_once,
    entities_kept_their_calls_in_order,
    each_tick_ran_once,
    an_interrupted_step_kept_its_key,
    old_workers_claimed_nothing_afterwards,
    the_history_and_its_rates_are_unchanged,
    the_old_release_was_busy_throughout,
]


def check(record):
    return {each.__name__.replace("_", " "): list(each(record)) for each in CHECKS}
