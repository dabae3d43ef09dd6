"""What must hold after a run. Each check yields a line for every violation that it finds."""

import re
from bisect import bisect
from collections import Counter, defaultdict
from functools import cached_property

import sqlalchemy as sa

from durable.models import OPEN, Entity, Execution, Step, Subscription
from tests.chaos import bank

_ROUTE_LEGS = {
    "flaky": ["second try"],
    "audited": ["audit"],
    "reported": ["statement"],
    "overrun": ["late"],
    "mapped": [f"part {n}" for n in range(bank.PARTS)],
    "in instalments": [f"instalment {n}" for n in range(bank.INSTALMENTS)],
    "quoted": ["clearing"],
    "tallied": [f"tally {n}" for n in range(bank.TALLIES)],
}
_FEES = ["fee", "fee waived"]


class Evidence:
    """Everything that a run left behind."""

    def __init__(self, conn, customer, journal, server_log, worker_log):
        e = Execution
        columns = sa.select(e.id, e.task, e.status, e.error, e.parent_id, e.origin)
        self.executions = {row.id: row for row in conn.execute(columns)}
        self.steps = {
            (str(execution_id), key): ended_at.timestamp()
            for execution_id, key, ended_at in conn.execute(
                sa.select(Step.execution_id, Step.key, Step.ended_at).where(
                    Step.kind == "step", Step.ended_at.is_not(None)
                )
            )
        }
        self.subscriptions = conn.scalars(sa.select(Subscription.execution_id)).all()
        self.balances = dict(conn.execute(sa.select(bank.accounts)).all())
        self.ledger = conn.execute(sa.select(bank.ledger).order_by("ended")).all()
        self.customer = customer
        self.ran, self.returned = journal.read("ran"), journal.read("returned")
        self.held, self.quotes = journal.read("held"), journal.read("quoted")
        self.released = {key for (key,) in journal.read("released")}
        tallies = conn.execute(sa.select(Entity.id, Entity.state))
        self.tallies = {branch: state["entries"] for branch, state in tallies}
        self.streams = {"later": customer.read_streams_again(), "live": dict(customer.heard)}
        self.worker_log = worker_log
        # The log, because a crash resets pg_stat_database.
        self.deadlocks = server_log.count("deadlock detected")

    @cached_property
    def legs(self):
        """Each transfer's ledger entries, in order."""
        legs = defaultdict(list)
        for entry in self.ledger:
            legs[entry.number].append(entry.leg)
        return legs

    @property
    def transfers(self):
        """Each acknowledged transfer that is stored, with its execution."""
        pairs = self.customer.transfers.items()
        return [(order, self.executions[id_]) for id_, order in pairs if id_ in self.executions]

    @property
    def execution_count(self):
        """Those that are stored, and those that were removed after running a step."""
        return len({*map(str, self.executions), *(entry[0] for entry in self.ran)})


def every_invocation_ended(evidence):
    for execution_id in evidence.customer.transfers.keys() - evidence.executions.keys():
        yield f"acknowledged execution {execution_id} does not exist"
    for row in evidence.executions.values():
        if row.status in OPEN:
            yield f"{row.task} {row.id} is still {row.status}"
        elif row.task == "transfer" and row.id not in evidence.customer.transfers:
            yield f"transfer {row.id} was started beside the holder of its key"
        elif (
            row.task not in ("transfer", "expire")
            and row.status == "failed"
            and not _is_left_in_doubt(row)
        ):
            yield f"{row.task} {row.id} failed: {row.error}"
    for execution_id in evidence.subscriptions:
        yield f"execution {execution_id} left a subscription"


def _is_left_in_doubt(row):
    """The last try of the step with a timeout may time out too, which leaves it to an operator."""
    origin = row.origin or {}
    return origin.get("compensates") == bank.SLUGGISH and "lacks" in origin


def each_ended_as_it_should(evidence):
    for order, row in evidence.transfers:
        natural = bank.ROUTES[order.route][1]
        answer = evidence.customer.cancels.get(row.id, False)
        allowed = {True: {"cancelled"}, False: {natural}, None: {"cancelled", natural}}[answer]
        if row.status not in allowed:
            yield f"{order} is {row.status} ({row.error}), and its cancel returned {answer}"


def money_is_conserved(evidence):
    if excess := sum(evidence.balances.values()) - bank.ACCOUNTS * bank.OPENING_BALANCE:
        yield f"the bank's total is off by {excess}"
    expected = dict.fromkeys(evidence.balances, bank.OPENING_BALANCE)
    for order, row in evidence.transfers:
        if row.status == "completed":
            expected[order.source] -= order.amount
            expected[order.target] += order.amount
    for account, balance in evidence.balances.items():
        if balance != expected[account]:
            yield f"account {account} holds {balance}, not {expected[account]}"


def transactions_took_effect_once(evidence):
    for number, legs in evidence.legs.items():
        for leg, count in Counter(legs).items():
            if count > 1:
                yield f'"{leg}" of transfer {number} took effect {count} times'
    for order, row in evidence.transfers:
        legs = evidence.legs[order.number]
        for leg in ("debit", "credit"):
            if (leg in legs) != ((str(row.id), leg) in evidence.steps):
                yield f'"{leg}" of {order} is in the ledger or among its steps, but not both'
        due = {"debit", "credit", "receipt", *_ROUTE_LEGS.get(order.route, ())}
        if row.status == "completed" and set(legs).difference(_FEES) != due:
            yield f"{order} completed with the entries {legs}"
    for number, is_acknowledged in evidence.customer.receipts.items():
        if is_acknowledged and not evidence.legs[number]:
            yield f"receipt {number} was acknowledged, and never written"


def no_recorded_step_ran_again(evidence):
    recorded_at = dict(evidence.steps)
    for execution_id, key, at in evidence.returned:
        recorded_at[execution_id, key] = min(at, recorded_at.get((execution_id, key), at))
    for execution_id, key, asked_at in evidence.ran:
        if asked_at > recorded_at.get((execution_id, key), asked_at):
            yield f'step "{key}" of {execution_id} ran after it had been recorded'


def failures_were_undone_last_first(evidence):
    for order, row in evidence.transfers:
        legs = evidence.legs[order.number]
        undone = [leg for leg in legs if leg.startswith("undo")]
        due = [f"undo {leg}" for leg in reversed(legs) if leg in ("debit", "credit")]
        if undone != ([] if row.status == "completed" else due):
            yield f"{order} is {row.status}, with the entries {legs}"


def holds_stand_once_or_were_released(evidence):
    keys = defaultdict(set)
    for execution_id, step, key in evidence.held:
        keys[execution_id, step].add(key)
    rows = evidence.executions.values()
    status = {str(row.id): row.status for row in rows}
    shown = {(str(row.parent_id), bank.SLUGGISH) for row in rows if _is_left_in_doubt(row)}
    for (execution_id, step), its in keys.items():
        what = f'step "{step}" of {execution_id}, which is {status[execution_id]},'
        if len(its) > 1:
            yield f"{what} had {len(its)} idempotency keys"
        is_owed = status[execution_id] != "completed" and (execution_id, step) not in shown
        if (is_released := its <= evidence.released) != is_owed:
            yield f"{what} was {'' if is_released else 'never '}released"


def deadlines_failed_and_undid(evidence):
    for row in evidence.executions.values():
        if row.task == "expire" and row.status != "cancelled" and "Deadline" not in str(row.error):
            yield f"{row.task} {row.id} is {row.status}: {row.error}"
    for number, legs in evidence.legs.items():
        if (fees := [leg for leg in legs if leg in _FEES]) not in ([], _FEES):
            yield f"transfer {number} has the entries {fees}"


def entities_took_each_call_once_and_in_order(evidence):
    # The ledger's order is that in which the calls ran, and none of them is cancelled.
    branches = {order.number: order.branch for order, _ in evidence.transfers}
    ran = defaultdict(list)
    for entry in evidence.ledger:
        if entry.leg.startswith("tally"):
            ran[branches.get(entry.number)].append([entry.number, int(entry.leg.split()[1])])
    for branch in ran.keys() | evidence.tallies.keys():
        if (state := evidence.tallies.get(branch, [])) != ran[branch]:
            yield f"{branch} has {len(state)} entries, unlike the {len(ran[branch])} calls that ran"
        sent = defaultdict(list)
        for number, nth in state:
            sent[number].append(nth)
        for number, calls in sent.items():
            if calls != list(range(bank.TALLIES)):
                yield f"{branch} took the calls of transfer {number} as {calls}"


def streams_gave_each_item_once(evidence):
    for order, row in evidence.transfers:
        for reader, streams in evidence.streams.items() if order.route == "narrated" else ():
            told = streams.get(row.id)
            due = bank.STORY if row.status == "completed" else bank.STORY[: len(told or ())]
            if told != due:
                yield f"a {reader} reader of {order}, which is {row.status}, was shown {told}"


def only_failures_sent_dead_letters(evidence):
    for order, row in evidence.transfers:
        if (letters := evidence.legs[order.number].count("dead letter")) != (
            row.status == "failed"
        ):
            yield f"{order} is {row.status}, and sent {letters} dead letters"


def limits_held(evidence):
    # An entry commits only if its run held the claim throughout, so these ran side by side.
    branches = {order.number: order.branch for order, _ in evidence.transfers}
    changes = defaultdict(list)
    for entry in evidence.ledger:
        if entry.leg == "audit":
            limit = "audits", bank.AUDITS_AT_ONCE
        elif entry.leg == "statement":
            limit = f"statements of {branches.get(entry.number)}", bank.STATEMENTS_AT_ONCE
        elif entry.leg == "clearing":
            limit = "clearings", bank.CLEARINGS_AT_ONCE
        elif entry.leg.startswith("part"):
            limit = f"parts of transfer {entry.number}", bank.PARTS_AT_ONCE
        elif entry.leg.startswith("tally"):
            limit = f"calls to {branches.get(entry.number)}", 1
        else:
            continue
        changes[limit] += [(entry.began, 1), (entry.ended, -1)]
    for (what, most), steps in changes.items():
        running = 0
        for at, change in sorted(steps):
            if (running := running + change) > most and change > 0:
                yield f"{running} {what} ran at once, at {at}"


def the_rate_held_in_every_window(evidence):
    # Each permit was granted after its step was asked for, and before its function began.
    quotes = sorted(evidence.quotes)
    for index, (opens, _) in enumerate(quotes):
        closes = opens + bank.QUOTE_PERIOD
        asked = quotes[index : bisect(quotes, (closes,))]
        if (count := sum(began < closes for _, began in asked)) > bank.QUOTES:
            yield f"{count} quotes began within {bank.QUOTE_PERIOD} s of {opens}"


def completed_work_was_removed(evidence):
    for row in evidence.executions.values():
        if is_awaiting_removal(row):
            yield f"{row.task} {row.id} is still stored"


def is_awaiting_removal(row):
    return row.task in ("screen", "receipt") and row.status == "completed"


def no_deadlock(evidence):
    if evidence.deadlocks:
        yield f"the server logged {evidence.deadlocks} deadlocks"


def none_was_blocked(evidence):
    yield from re.findall(r".* is blocked: .*", evidence.worker_log)


CHECKS = [
    every_invocation_ended,
    each_ended_as_it_should,
    money_is_conserved,
    transactions_took_effect_once,
    no_recorded_step_ran_again,
    failures_were_undone_last_first,
    holds_stand_once_or_were_released,
    deadlines_failed_and_undid,
    entities_took_each_call_once_and_in_order,
    streams_gave_each_item_once,
    only_failures_sent_dead_letters,
    limits_held,
    the_rate_held_in_every_window,
    completed_work_was_removed,
    no_deadlock,
    none_was_blocked,
]


def check(evidence):
    """The violations that each check found, by its name."""
    return {each.__name__.replace("_", " "): list(each(evidence)) for each in CHECKS}
