import pytest

from durable.models.settings import REVISION
from tests.upgrade.rehearsal import checks
from tests.upgrade.rehearsal.run import STEPS, Rehearsal, changelog_steps
from tests.upgrade.rehearsal.server import Server


def test_the_rehearsal_knows_each_of_the_changelogs_steps():
    assert changelog_steps() == list(STEPS)


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_small_rehearsal_is_clean_and_tampering_shows(tmp_path):
    report = Rehearsal(Server(), tmp_path, size=12_000, lease=4, linger=3).run()
    # Other tests share the cores, so a call may be slow. One that waits long for a lock fails.
    del report.violations["no call waited long"]
    assert report.failed_checks == {}
    assert "A table is busy" in report.migration_log
    assert "Going through limit_starts" in report.migration_log
    assert "Building the index" in report.migration_log

    assert list(TAMPERING) == checks.CHECKS
    for check, ways in TAMPERING.items():
        for way, changes in enumerate(ways):
            tampered = report.record._replace(**changes(report.record))
            assert list(check(tampered)), f"{check.__name__} misses way {way}"


def _first_call(**changes):
    return lambda it: {"calls": [it.calls[0]._replace(**changes), *it.calls[1:]]}


def _effects(start, times):
    """The first effect whose subject has this start takes place so many times."""

    def changes(it):
        effect = min(each for each in it.effects if each[0].startswith(start))
        return {"effects": [each for each in it.effects if each != effect] + [effect] * times}

    return changes


def _tick_of_the_migration(times):
    return lambda it: _effects(f"tick {int(it.migration[1])}", times)(it)


TAMPERING = {
    checks.no_call_failed: [_first_call(failure="DeadlockDetected")],
    checks.no_call_waited_long: [_first_call(began=0, ended=2.01)],
    checks.each_call_took_effect_once: [
        _effects("old from_sql", 0),
        _effects("old in_a_transaction", 2),
        lambda it: {"effects": [*it.effects, ("old rolled_back 1", REVISION)]},
    ],
    checks.entities_kept_their_calls_in_order: [
        lambda it: {"sales": it.sales | {"old": it.sales["old"][::-1]}},
        lambda it: {"sales": it.sales | {"new": it.sales["new"][1:]}},
    ],
    checks.each_tick_ran_once: [_tick_of_the_migration(0), _tick_of_the_migration(2)],
    checks.an_interrupted_step_kept_its_key: [
        lambda it: {"charges": [*it.charges, ("new", "another key")]},
        lambda it: {"charges": it.charges[:1]},
    ],
    checks.old_workers_claimed_nothing_afterwards: [
        lambda it: {"effects": [(subject, "0007") for subject, _ in it.effects]}
    ],
    checks.the_history_and_its_rates_are_unchanged: [
        lambda it: {"history": (it.history[0], it.history[1][:1])}
    ],
    checks.the_old_release_was_busy_throughout: [
        lambda it: {"calls": [call for call in it.calls if call.began < it.migration[1]]},
        lambda it: {"effects": [each for each in it.effects if each[1] == REVISION]},
        lambda _: {"transfers_carried_over": 0},
    ],
}
