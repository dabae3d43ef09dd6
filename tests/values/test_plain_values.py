"""A first run and every replay see the same values, and what cannot come back is refused."""

import math
import socket
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field, SecretStr

from durable import InvalidValue
from durable.values import names
from durable.values.codec import PLAIN, codec_for
from durable.values.matching import fingerprint, pattern, tags_of


class Aliased(BaseModel):
    order_id: int = Field(alias="orderId")


class Reading(BaseModel):
    value: float


class Login(BaseModel):
    password: SecretStr


class Envelope(BaseModel):
    content: Any


class Size(Enum):
    LARGE = "L"


@dataclass
class Line:
    size: Size
    price: Decimal


UNANNOTATED = [
    (1, "two", (3.0,)),
    {2: "b", 1: "a"},
    {"z": 1, "a": 2},
    {"$durable": "tuple", "value": [1]},
    datetime(2027, 11, 7, 1, 30, fold=1, tzinfo=ZoneInfo("America/New_York")),
    datetime(2027, 1, 1, 12),
    date(2027, 1, 1),
    time(12, 30, tzinfo=UTC),
    timedelta(days=-1, microseconds=1),
    Decimal("19.90"),
    UUID(int=7),
    b"\x00\xff",
    {1},
    1e16,
    -0.0,
    math.inf,
    2**70,
    None,
    "nul \x00 and a lone \ud800",
]
ANNOTATED = [
    (Aliased(orderId=7), Aliased),
    (Reading(value=math.nan), Reading),
    (Envelope(content={1: (Decimal("1.0"),)}), Envelope),
    (Line(Size.LARGE, Decimal("2.50")), Line),
    ({3: [date(2027, 1, 1)]}, dict[int, list[date]]),
]


def test_a_replay_sees_the_values_of_the_first_run(app, drain, clock):
    cases = [(value, None) for value in UNANNOTATED] + ANNOTATED
    runs, calls = [], []

    def give(value):
        calls.append(value)
        return value

    @app.task
    def workflow(ctx):
        runs.append([ctx.step(str(n), give, v, returns=t) for n, (v, t) in enumerate(cases)])
        ctx.sleep("nap", "1m")

    app.invoke(workflow)
    drain()
    clock.advance("1m")
    drain()

    # repr tells types, key order, the sign of zero and NaN, all of which == does not.
    assert [repr(run) for run in runs] == [repr([value for value, _ in cases])] * 2
    assert len(calls) == len(cases)


def test_annotations_type_the_payload_the_steps_and_the_result(app, drain):
    def price(line) -> Line:
        return {"size": line.size, "price": "3.00"}

    @app.task
    def workflow(ctx, line: Line) -> list[Line]:
        return [line, ctx.step("price", price, line)]

    handle = app.invoke(workflow, {"size": "L", "price": "2.50"})
    drain()

    assert handle.result(0) == [Line(Size.LARGE, Decimal(p)) for p in ("2.50", "3.00")]


@pytest.mark.parametrize(
    ("make", "returns"),
    [
        pytest.param(lambda sock: {"peer": [sock]}, None, id="a socket"),
        pytest.param(lambda sock: Login(password="hunter2"), Login, id="a secret"),
        pytest.param(lambda sock: "many", int, id="a wrong type"),
    ],
)
def test_a_result_that_cannot_come_back_fails_once_naming_the_step(
    app, drain, clock, make, returns
):
    calls = []

    def charge():
        calls.append(1)
        with socket.socket() as sock:
            return make(sock)

    @app.task
    def workflow(ctx):
        ctx.step("charge", charge, returns=returns)

    handle = app.invoke(workflow)
    drain()
    clock.advance("1d")
    drain()

    execution = app.get_execution(handle)
    assert (execution.status, calls) == ("failed", [1])
    assert 'step "charge"' in execution.error
    assert "hunter2" not in execution.error


def test_an_unstorable_task_result_fails_without_a_retry(app, drain):
    handle = app.invoke(app.task(lambda ctx: {"when": [object()]}, name="odd"))
    drain()

    execution = app.get_execution(handle)
    assert execution.status == "failed"
    assert "['when'][0]" in execution.error


def nested(depth):
    value = 0
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize("codec", [PLAIN, codec_for(list[Any])])
def test_values_past_a_limit_are_refused(codec):
    assert codec.store(nested(100), "it").value == nested(100)
    with pytest.raises(InvalidValue, match="100 levels"):
        codec.store(nested(101), "it")
    with pytest.raises(InvalidValue, match="16 MiB"):
        codec.store(["x" * 16 * 2**20], "it")
    loop = []
    loop.append(loop)
    with pytest.raises(InvalidValue, match="holds itself"):
        codec.store(loop, "it")


hashables = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False), st.text()),
    *(st.binary(), st.uuids(), st.decimals(allow_nan=False), st.dates(), st.timedeltas()),
    st.datetimes(timezones=st.sampled_from([None, UTC, ZoneInfo("Europe/Berlin")])),
    st.sampled_from(["$durable", "value", "tuple"]),
)
values = st.recursive(
    hashables,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(hashables, inner),
    max_leaves=12,
)


@given(values)
def test_any_plain_value_comes_back_as_itself(value):
    stored = PLAIN.store(value, "it")
    assert repr(stored.value) == repr(PLAIN.load(stored.text).value) == repr(value)


fields = st.dictionaries(
    st.sampled_from("abc"), st.sampled_from([1, 1.0, 2, "1", None, [1], {"x": 1}, "\x00"])
)


@given(payload=fields, match=fields)
def test_an_event_matches_exactly_when_the_fields_are_equal(payload, match):
    wanted = pattern("paid", match)
    tags = tags_of("paid", PLAIN.store(payload, "it").text)
    is_equal = all(name in payload and payload[name] == match[name] for name in match)

    assert (fingerprint("paid", wanted.shape, tags) == wanted.fingerprint) == is_equal
    assert (wanted.tags.items() <= tags.items()) == is_equal


def test_what_would_overflow_a_shared_statement_is_refused_at_the_call():
    with pytest.raises(InvalidValue, match="match on an id"):
        pattern("paid", dict.fromkeys(map(str, range(200))))
    with pytest.raises(InvalidValue, match="100 levels"):
        names.meta({"deep": nested(300)})
