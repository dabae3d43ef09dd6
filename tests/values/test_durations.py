"""Durations as people write them, and the backoff that they shape."""

import math
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from durable import Retry
from durable.values.durations import duration, spell


@pytest.mark.parametrize(
    "text", ["90m", "1h30m", "1.5h", " 1 Hour, 30 MINUTES ", "1 hr and 30 min", "5400s"]
)
def test_spellings_of_one_duration_agree(text):
    assert duration(text, "delay") == timedelta(minutes=90)


@pytest.mark.parametrize(
    "value", [-1, math.inf, math.nan, True, None, "", "soon", "30", "-5s", "1:30", "1mo", "1,5h"]
)
def test_a_malformed_duration_is_refused_by_its_option(value):
    with pytest.raises(ValueError, match="delay="):
        duration(value, "delay")


def test_a_bare_number_needs_its_unit_unless_it_is_zero():
    assert duration(0, "keep") == timedelta(0)
    with pytest.raises(ValueError, match='write "7s" for seconds, or "7ms"'):
        duration(7, "keep")
    with pytest.raises(ValueError, match=r'write "0\.5s"'):
        duration(0.5, "timeout")


@given(st.integers(0, 10**12))
def test_a_spelled_duration_reads_back(milliseconds):
    length = timedelta(milliseconds=milliseconds)
    assert duration(spell(length), "it") == length


@pytest.mark.parametrize(("failures", "seconds"), [(1, 5), (3, 20), (1000, 3600), (10**6, 3600)])
def test_backoff_grows_to_its_cap_with_jitter(failures, seconds):
    delays = {Retry(attempts=10**7).backoff(failures).total_seconds() for _ in range(20)}
    assert len(delays) > 1
    assert all(0.75 * seconds <= delay <= seconds for delay in delays)
