"""What must hold after a run. Each check yields a line for every violation that it finds.

After an asynchronous failover, a check excuses only what was committed while replication was cut.
Whatever lies wholly in the database gets no excuse.
"""

import re
from bisect import bisect
from collections import Counter, defaultdict

from durable.models import OPEN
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
    "subscribed": [f"renewal {n}" for n in range(bank.RENEWALS)],
    "amended": [f"bill {n}" for n in range(bank.MONTHS)],
    "mended": ["reserved", "mended", "paid"],
    "unhurried": [f"errand {n}" for n in range(bank.PARTS)],
    "auctioned": [f"rank {n}" for n in range(bank.BIDS)],
    "delegated": ["dispatch note", "delivery 0", "delivery 1"],
    "tallied by a coroutine": [f"tally {n}" for n in range(bank.TALLIES)],
    "quoted at once": ["clearing"],
}
_FEES = ["fee", "fee waived"]
_LEVIES = [f"levy {n}" for n in range(bank.MONTHS)]


def every_invocation_ended(evidence):
    for execution_id in evidence.lost_transfers:
        if not evidence.may_have_lost("order", execution_id):
            yield f"acknowledged execution {execution_id} does not exist"
    for row in evidence.executions.values():
        if row.status in OPEN:
            yield f"{row.task} {row.id} is still {row.status}"
        elif row.task in bank.TRANSFERS and row.id not in evidence.customer.transfers:
            yield f"transfer {row.id} was started beside the holder of its key"
        elif (
            row.task not in (*bank.TRANSFERS, "expire")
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
        retried = evidence.customer.retries.get(row.id, False)
        allowed = {"cancelled" if answer and not retried else natural}
        if None in (answer, retried) or evidence.may_have_lost("cancel", row.id):
            allowed = {"cancelled", natural}
        if row.status not in allowed:
            yield f"{order} is {row.status} ({row.error}). Cancelled: {answer}. Retried: {retried}"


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
    for execution_id in evidence.lost_transfers:
        if legs := evidence.legs[evidence.customer.transfers[execution_id].number]:
            yield f"transfer {execution_id} is lost, and has left the entries {legs}"
    for number, is_acknowledged in evidence.customer.receipts.items():
        is_owed = is_acknowledged and not evidence.may_have_lost("order", number)
        if is_owed and not evidence.legs[number]:
            yield f"receipt {number} was acknowledged, and never written"


def none_completed_with_a_step_missing(evidence):
    for order, row in evidence.transfers:
        legs = [leg.partition(" for ")[0] for leg in evidence.legs[order.number]]
        due = {"debit", "credit", "receipt", *_ROUTE_LEGS.get(order.route, ())}
        if row.status == "completed" and set(legs).difference(_FEES, _LEVIES) != due:
            yield f"{order} completed with the entries {legs}"
    completed = {str(row.id) for row in evidence.executions.values() if row.status == "completed"}
    # An earlier generation's steps are removed, and a lost levy may be replayed by the old release.
    completed -= {str(row.id) for row in evidence.executions.values() if row.task == "instalments"}
    for execution_id, key, *_ in evidence.returned:
        is_due = execution_id in completed and key not in _LEVIES
        if is_due and (execution_id, key) not in evidence.steps:
            yield f'{execution_id} completed without its step "{key}"'


def no_recorded_step_ran_again(evidence):
    recorded_at = dict(evidence.steps)
    for execution_id, key, asked_at, at in evidence.returned:
        if not evidence.losses.touch(asked_at, at):
            recorded_at[execution_id, key] = min(at, recorded_at.get((execution_id, key), at))
    for execution_id, key, asked_at, _ in evidence.ran:
        if asked_at > recorded_at.get((execution_id, key), asked_at):
            yield f'step "{key}" of {execution_id} ran after it had been recorded'


def replays_kept_the_order_of_outcomes(evidence):
    for number, legs in evidence.legs.items():
        booked = [leg.split(" for ") for leg in legs if leg.startswith("rank")]
        if any(len(set(column)) < len(booked) for column in zip(*booked, strict=True)):
            yield f"transfer {number} has booked a bid or a rank twice: {legs}"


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
    released = {key for key, *_ in evidence.released}
    # A failover may have lost the mark of a hold, or the cancel that had one released.
    unmarked = evidence.tried_before_a_loss()
    surely_released = {key for key, *span in evidence.released if not evidence.losses.touch(*span)}
    for (execution_id, step), its in keys.items():
        ending = status.get(execution_id, "lost")
        what = f'step "{step}" of {execution_id}, which is {ending},'
        if len(its) > 1:
            yield f"{what} had {len(its)} idempotency keys"
        if ending == "completed" or (execution_id, step) in shown:
            if its & surely_released:
                yield f"{what} was released"
        elif not its <= released and (execution_id, step) not in unmarked:
            yield f"{what} was never released"


def deadlines_failed_and_undid(evidence):
    for row in evidence.executions.values():
        if row.task == "expire" and row.status != "cancelled" and "Deadline" not in str(row.error):
            yield f"{row.task} {row.id} is {row.status}: {row.error}"
    for number, legs in evidence.legs.items():
        if (fees := [leg for leg in legs if leg in _FEES]) not in ([], _FEES):
            yield f"transfer {number} has the entries {fees}"


def entities_took_each_call_once_and_in_order(evidence):
    # The ledger's order is that in which the calls ran, and none of them is cancelled.
    branches = {order.number: (order.cell, order.branch) for order, _ in evidence.transfers}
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


def timers_ticked_once_each_until_removed(evidence):
    for number, ticks in evidence.plans.items():
        seconds = [round(tick - ticks[0], 3) for tick in ticks]
        booked = sum(leg.startswith("renewal") for leg in evidence.legs[number])
        if seconds != list(range(bank.RENEWALS)) or booked != bank.RENEWALS:
            yield f"the timer of transfer {number} ticked at {seconds}, with {booked} entries"


def streams_gave_each_item_once(evidence):
    for order, row in evidence.transfers:
        for reader, streams in evidence.streams.items() if order.route == "narrated" else ():
            told = streams.get(row.id)
            if reader == "live" and evidence.may_have_lost("follow", row.id):
                continue
            has_left_early = reader == "live" and row.id in evidence.customer.retries
            is_whole = row.status == "completed" and not has_left_early
            if told != (bank.STORY if is_whole else bank.STORY[: len(told or ())]):
                yield f"a {reader} reader of {order}, which is {row.status}, was shown {told}"


def new_steps_ran_only_where_their_guard_said(evidence):
    for order, row in evidence.transfers:
        legs = evidence.legs[order.number]
        for month, levy in enumerate(_LEVIES if order.route == "amended" else ()):
            answer, bill = evidence.patches.get((row.id, month)), f"bill {month}"
            if levy in legs and (not answer or bill in legs[: legs.index(levy)]):
                yield f"{order} has the entries {legs}, and guard {month} said {answer}"
            if answer and bill in legs and levy not in legs:
                yield f"{order} passed guard {month} without its step: {legs}"


def only_failures_sent_dead_letters(evidence):
    for order, row in evidence.transfers:
        if (letters := evidence.legs[order.number].count("dead letter")) != (
            row.status == "failed"
        ):
            yield f"{order} is {row.status}, and sent {letters} dead letters"


def limits_held(evidence):
    # An entry commits only if its run held the claim throughout, so these ran side by side.
    orders = {order.number: order for order in evidence.customer.transfers.values()}
    ids = {order.number: str(id_) for id_, order in evidence.customer.transfers.items()}
    unpermitted, changes = evidence.tried_before_a_loss(), defaultdict(list)
    for entry in evidence.ledger:
        if not (order := orders.get(entry.number)):
            continue
        if entry.leg == "audit":
            limit = "audits", bank.AUDITS_AT_ONCE
        elif entry.leg == "statement":
            limit = f"statements of {order.branch}", bank.STATEMENTS_AT_ONCE
        elif entry.leg == "clearing" and (ids[entry.number], "clearing") not in unpermitted:
            limit = "clearings", bank.CLEARINGS_AT_ONCE
        elif entry.leg.startswith("part"):
            limit = f"parts of transfer {entry.number}", bank.PARTS_AT_ONCE
        elif entry.leg.startswith("tally"):
            limit = f"calls to {order.branch}", 1
        else:
            continue
        changes[order.cell, *limit] += [(entry.began, 1), (entry.ended, -1)]
    for (cell, what, most), steps in changes.items():
        running = 0
        for at, change in sorted(steps):
            if (running := running + change) > most and change > 0:
                yield f"{running} {what} ran at once in cell {cell}, at {at}"


def the_rate_held_in_every_window(evidence):
    # Each permit was granted after its step was asked for, and before its function began.
    cells = {str(id_): order.cell for id_, order in evidence.customer.transfers.items()}
    quotes = sorted(
        (cells[id_], *span) for id_, *span in evidence.quotes if not evidence.losses.touch(*span)
    )
    for index, (cell, opens, _) in enumerate(quotes):
        closes = opens + bank.QUOTE_PERIOD
        asked = quotes[index : bisect(quotes, (cell, closes))]
        if (count := sum(began < closes for *_, began in asked)) > bank.QUOTES:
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


def only_the_old_release_blocked_any(evidence):
    # It meets a newer release's step, or a migration has stopped it from spending a shared rate.
    by_it = r'new step "bill \d" .* stored "levy|a permit .*"workers_need_a_newer_release'
    for line in evidence.worker_log.splitlines():
        if " is blocked: " in line and not re.search(by_it, line):
            yield line


def hung_workers_were_killed(evidence):
    killed = set(map(int, re.findall(r"worker (\d+) .*, and was killed", evidence.worker_log)))
    for (pid,) in evidence.hung:
        if pid not in killed:
            yield f"worker {pid} hung, and its supervisor did not kill it"


def no_worker_gave_up(evidence):
    yield from evidence.surprises


def asynchronous_failovers_lost_commits(evidence):
    """Or the run has proved nothing about them."""
    if evidence.losses and not (evidence.lost_transfers or evidence.lost_steps):
        yield f"{len(evidence.losses)} failovers lost no transfer and no step"


CHECKS = [
    every_invocation_ended,
    each_ended_as_it_should,
    money_is_conserved,
    transactions_took_effect_once,
    none_completed_with_a_step_missing,
    no_recorded_step_ran_again,
    replays_kept_the_order_of_outcomes,
    failures_were_undone_last_first,
    holds_stand_once_or_were_released,
    deadlines_failed_and_undid,
    entities_took_each_call_once_and_in_order,
    timers_ticked_once_each_until_removed,
    streams_gave_each_item_once,
    new_steps_ran_only_where_their_guard_said,
    only_failures_sent_dead_letters,
    limits_held,
    the_rate_held_in_every_window,
    completed_work_was_removed,
    no_deadlock,
    only_the_old_release_blocked_any,
    hung_workers_were_killed,
    no_worker_gave_up,
    asynchronous_failovers_lost_commits,
]


def check(evidence):
    """The violations that each check found, by its name."""
    return {each.__name__.replace("_", " "): list(each(evidence)) for each in CHECKS}
