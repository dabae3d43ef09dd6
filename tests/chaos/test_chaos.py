from copy import deepcopy
from types import SimpleNamespace

import pytest

from tests.chaos import bank, checker
from tests.chaos.citus import Citus
from tests.chaos.evidence import Evidence
from tests.chaos.run import CITUS_FAULTS, FAULTS, run
from tests.chaos.servers import Losses, Pair
from tests.citus import cluster


@pytest.mark.timeout(400)
def test_a_short_run_with_every_kind_of_fault_is_clean_and_tampering_shows(tmp_path):
    report = run(tmp_path, Pair(), seed=1, transfers=80, faults=len(FAULTS), workers=3)
    assert report.failed_checks == {}
    assert set(report.faults) == set(FAULTS)
    assert set(report.transfers) == {"completed", "failed", "cancelled"}

    assert report.counts["hung workers"] == 1

    assert list(TAMPERING) == checker.CHECKS
    for check in TAMPERING:
        _assert_notices(check, report.evidence)


@pytest.mark.slow
def test_without_the_fence_the_checker_finds_a_step_done_twice(tmp_path):
    # The first transfer has a run that outlasts its timeout, and commits after its retry has.
    report = run(tmp_path, Pair(), seed=2, transfers=10, faults=1, workers=2, fenced=False)
    assert any("2 times" in line for line in report.violations["transactions took effect once"])


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_asynchronous_failovers_lose_the_last_commits_and_nothing_else(tmp_path):
    pair = Pair(synchronous=False)
    report = run(tmp_path, pair, seed=1, transfers=150, faults=5, kinds={"failover": 1}, workers=3)
    assert report.failed_checks == {}

    # Held to what synchronous replication promises, the same run fails.
    evidence = _editable(report.evidence)
    evidence.losses = Losses()
    assert list(checker.every_invocation_ended(evidence))
    assert list(checker.no_recorded_step_ran_again(evidence))

    # What lies wholly in the database has no excuse, even if every commit might have been lost.
    everything = Losses([(0, float("inf"))])
    for check in _NEVER_EXCUSED:
        _assert_notices(check, report.evidence, losses=everything)


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_short_run_over_three_cells_is_clean(tmp_path):
    report = run(tmp_path, Pair(), seed=3, transfers=90, faults=len(FAULTS), workers=3, cells=3)
    assert report.failed_checks == {}
    assert {order.cell for order, _ in report.evidence.transfers} == {0, 1, 2}


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.skipif(not cluster.URL, reason=f"{cluster.VARIABLE} is not set")
def test_a_short_run_on_citus_with_a_moved_cell_is_clean(tmp_path):
    report = run(tmp_path, Citus(), seed=4, transfers=90, faults=12, kinds=CITUS_FAULTS, cells=2)
    assert (report.failed_checks, report.faults["moved cell"]) == ({}, 1)


def _assert_notices(check, sound, **changes):
    for way, tamper in enumerate(TAMPERING[check]):
        vars(evidence := _editable(sound)).update(changes)
        tamper(evidence)
        assert list(check(evidence)), f"{check.__name__} misses way {way}"


def _editable(evidence):
    copy = Evidence.__new__(Evidence)
    vars(copy).update(deepcopy(vars(evidence), {id(evidence.customer): evidence.customer}))
    copy.executions = {id_: _loose(row) for id_, row in copy.executions.items()}
    return copy


def _loose(row, **changes):
    return SimpleNamespace(**row._asdict() | changes)


def _transfer(evidence, status):
    return next(pair for pair in evidence.transfers if pair[1].status == status)


def _legs(evidence, status):
    return evidence.legs[_transfer(evidence, status)[0].number]


def _crowd(leg):
    return lambda e: e.ledger.extend([_loose(e.ledger[0], leg=leg, number=1)] * 3)


def _lose_a_transfer(evidence):
    evidence.executions.pop(_transfer(evidence, "failed")[1].id)


def _forget_a_step(evidence):
    del evidence.steps[str(_transfer(evidence, "completed")[1].id), "debit"]


def _amend(answer, legs):
    def tamper(evidence):
        order, row = next(pair for pair in evidence.transfers if pair[0].route == "amended")
        evidence.patches[row.id, 0], evidence.legs[order.number] = answer, legs

    return tamper


def _lose_nothing(evidence):
    evidence.losses, evidence.returned = Losses([(1, 2)]), []


def _run_again(kind):
    def tamper(evidence):
        execution_id, key, _, at = next(each for each in evidence.returned if kind in each[1])
        evidence.ran.append((execution_id, key, at + 1, at + 1))

    return tamper


def _tally(evidence):
    return next(iter(evidence.tallies.values()))


def _ticks(evidence):
    return next(iter(evidence.plans.values()))


def _swap_two_calls(evidence):
    """In the ledger too, so that only their sender's order is broken."""
    number = _tally(evidence)[0][0]
    for entry in _tally(evidence):
        entry[1] = {0: 1, 1: 0}.get(entry[1], entry[1]) if entry[0] == number else entry[1]
    swapped = {(number, "tally 0"): "tally 1", (number, "tally 1"): "tally 0"}
    evidence.ledger = [
        _loose(it, leg=swapped.get((it.number, it.leg), it.leg)) for it in evidence.ledger
    ]


def _repeat_an_item(reader):
    return lambda e: next(iter(e.streams[reader].values())).extend(["one", "one"])


def _outlive_a_deadline(evidence):
    _transfer(evidence, "completed")[1].task = "expire"


TAMPERING = {
    checker.every_invocation_ended: [_lose_a_transfer],
    checker.each_ended_as_it_should: [
        lambda e: setattr(_transfer(e, "completed")[1], "status", "failed")
    ],
    checker.money_is_conserved: [lambda e: e.balances.update({0: e.balances[0] + 1})],
    checker.transactions_took_effect_once: [
        lambda e: _legs(e, "completed").remove("credit"),
        lambda e: _legs(e, "completed").extend(["instalment 0"] * 2),
        _lose_a_transfer,
    ],
    checker.none_completed_with_a_step_missing: [
        lambda e: _legs(e, "completed").remove("receipt"),
        _forget_a_step,
    ],
    checker.no_recorded_step_ran_again: [
        _run_again("debit"),
        _run_again("split/"),
        _run_again("bid "),
    ],
    checker.replays_kept_the_order_of_outcomes: [
        lambda e: _legs(e, "completed").extend(["rank 0 for bid 1", "rank 1 for bid 1"]),
        lambda e: _legs(e, "completed").extend(["rank 0 for bid 1", "rank 0 for bid 2"]),
    ],
    checker.failures_were_undone_last_first: [lambda e: _legs(e, "failed").remove("undo debit")],
    checker.holds_stand_once_or_were_released: [
        lambda e: e.released.clear(),
        lambda e: e.released.extend((key, 1, 2) for *_, key in e.held),
        lambda e: e.held.append((*e.held[0][:2], "another key")),
    ],
    checker.deadlines_failed_and_undid: [
        _outlive_a_deadline,
        lambda e: _legs(e, "completed").append("fee"),
    ],
    checker.entities_took_each_call_once_and_in_order: [lambda e: _tally(e).pop(), _swap_two_calls],
    checker.timers_ticked_once_each_until_removed: [
        lambda e: _ticks(e).append(_ticks(e)[-1] + 1),
        lambda e: _ticks(e).__setitem__(1, _ticks(e)[0]),
    ],
    checker.streams_gave_each_item_once: [_repeat_an_item("live"), _repeat_an_item("later")],
    checker.new_steps_ran_only_where_their_guard_said: [
        _amend(False, ["levy 0", "bill 0"]),
        _amend(True, ["bill 0", "levy 0"]),
        _amend(True, ["bill 0"]),
    ],
    checker.only_failures_sent_dead_letters: [
        lambda e: _legs(e, "cancelled").append("dead letter")
    ],
    checker.limits_held: [*map(_crowd, ("audit", "clearing", "part 0", "tally 0"))],
    checker.the_rate_held_in_every_window: [
        lambda e: e.quotes.extend([(e.quotes[0][0], 1.0, 1.1)] * (bank.QUOTES + 1))
    ],
    checker.completed_work_was_removed: [
        lambda e: setattr(_transfer(e, "completed")[1], "task", "receipt")
    ],
    checker.no_deadlock: [lambda e: setattr(e, "deadlocks", 1)],
    checker.only_the_old_release_blocked_any: [
        lambda e: setattr(e, "worker_log", "'transfer' 1 is blocked: 'x'")
    ],
    checker.hung_workers_were_killed: [lambda e: setattr(e, "worker_log", "")],
    checker.no_worker_gave_up: [lambda e: e.surprises.append("worker 1 exited with status 1")],
    checker.asynchronous_failovers_lost_commits: [_lose_nothing],
}
_NEVER_EXCUSED = [
    checker.money_is_conserved,
    checker.transactions_took_effect_once,
    checker.none_completed_with_a_step_missing,
    checker.replays_kept_the_order_of_outcomes,
    checker.failures_were_undone_last_first,
    checker.entities_took_each_call_once_and_in_order,
    checker.timers_ticked_once_each_until_removed,
    checker.new_steps_ran_only_where_their_guard_said,
]
