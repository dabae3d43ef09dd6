import gc

import pytest

from durable.runtime.worker.collector import tuned_collector


@pytest.fixture(autouse=True)
def restored():
    before = gc.get_threshold()
    yield
    gc.set_threshold(*before)


def test_the_threshold_follows_the_runs_that_are_held_and_is_then_restored():
    gc.set_threshold(500)

    with tuned_collector() as tell_held:
        tell_held(1000)
        assert gc.get_threshold()[0] > 20_000
        tell_held(2)
        assert gc.get_threshold()[0] < 600
        tell_held(1000)

    assert (gc.get_threshold()[0], gc.get_freeze_count()) == (500, 0)


def test_a_collector_that_the_host_has_switched_off_stays_off():
    gc.set_threshold(0)

    with tuned_collector() as tell_held:
        tell_held(1000)
        assert gc.get_threshold()[0] == 0
