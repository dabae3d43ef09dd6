"""Values in the forms that the first release wrote, with no record beside them."""

import json
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from enum import Enum
from typing import Annotated, Any
from uuid import UUID, uuid4

import pydantic
import pytest
from pydantic import BaseModel, Field

from durable import PermanentError
from durable.values import matching
from durable.values.codec import MESSAGE, codec_for
from durable.values.failures import load_failure
from tests.values.generating import anatomy


class Size(Enum):
    LARGE = "L"


@dataclass
class Line:
    size: Size
    price: Decimal


class Envelope(BaseModel):
    order_id: int = Field(alias="orderId")
    content: Any
    text: pydantic.Base64Str


class Reminder(BaseModel):
    at: pydantic.FutureDatetime
    days: list[pydantic.FutureDate]
    line: Line


PAST, LINE = datetime(2020, 1, 1, tzinfo=UTC), Line(Size.LARGE, Decimal("2.50"))
LINE_TEXT = '{"size":"L","price":"2.50"}'


@pytest.mark.parametrize("classes", [False, True])
@pytest.mark.parametrize(
    ("annotation", "text", "value"),
    [
        (Line, LINE_TEXT, LINE),
        (dict[int, list[date]], '{"3":["2027-01-01"]}', {3: [date(2027, 1, 1)]}),
        (tuple[int, bytes], '[1,"hi"]', (1, b"hi")),
        (pydantic.Base64Str, '"aGk="', "hi"),
        (
            Envelope,
            '{"orderId":7,"content":{"$durable":"tuple","value":[1]},"text":"aGk="}',
            Envelope(orderId=7, content=(1,), text="aGk="),
        ),
        (dict[str, Any], '{"$durable":{"a":1}}', {"$durable": {"a": 1}}),
        (pydantic.FutureDatetime, '"2020-01-01T00:00:00Z"', PAST),
        (
            Reminder,
            f'{{"at":"2020-01-01T00:00:00Z","days":["2020-01-01"],"line":{LINE_TEXT}}}',
            Reminder.model_construct(at=PAST, days=[PAST.date()], line=LINE),
        ),
    ],
)
def test_a_value_loads(annotation, text, value, classes):
    revised, loaded = codec_for(annotation).load(text, classes=classes)
    again = codec_for(annotation).load(revised, classes=classes)

    assert anatomy(loaded) == anatomy(again.value) == anatomy(value)
    assert again.text == revised


@dataclass
class Stop:
    city_name: str = ""


class Route(BaseModel, alias_generator=str.upper):
    stop: Stop


class Packed(BaseModel):
    value: int = 0

    @pydantic.model_serializer
    def pack(self):
        return {"v": self.value}

    @pydantic.model_validator(mode="before")
    @classmethod
    def unpack(cls, data):
        return {"value": data["v"]}


def test_keys_that_a_model_spells_in_its_own_way_are_no_renames():
    sent = MESSAGE.store(Packed(v=5), "it").text

    assert codec_for(Route).load('{"STOP":{"CITY_NAME":"Oslo"}}').value.stop == Stop("Oslo")
    assert codec_for(Packed).load('{"v":5}').value.value == 5
    assert codec_for(Packed).accept(sent, "it", is_addressed=True).value.value == 5


def test_a_value_is_parsed_once_and_keeps_the_fields_that_its_class_dropped():
    calls = []

    class Changed(BaseModel):
        price: Annotated[Decimal, pydantic.AfterValidator(lambda p: calls.append(p) or p)]
        key: UUID = Field(default_factory=uuid4)

    revised, value = codec_for(Changed).load(LINE_TEXT)

    assert (codec_for(Changed).load(revised).value, len(calls)) == (value, 1)
    assert codec_for(Line).load(revised).value == LINE


@dataclass(slots=True)
class Bounced(PermanentError):
    code: int


def test_a_failure_loads():
    stored = {"error": "Bounced: 51", "error_type": "shop.Bounced", "traceback": "..."}
    line = {"json": LINE_TEXT, "of": f"{__name__}:Line"}
    parts = {"class": "shop:Bounced", "args": [{"json": "51"}], "attributes": {"line": line}}

    error = load_failure("k", json.dumps(stored | parts))

    assert (type(error), error.code, error.line) == (Bounced, 51, LINE)


def test_an_event_hashes_as_it_did():
    payload = {"line": LINE, "at": PAST, "sizes": {Size.LARGE}, "id": UUID(int=7), "raw": b"a"}

    assert matching.tags_of("paid", MESSAGE.store(payload, "it").text) == {
        "831676c345ce9ebd": "1424fac1d9e4fd4224a25767ffcf86e7",
        "fe5951d76a4d8ede": "08c575f463a81e33b9d6c5723a12f977",
        "90f524854dcb9d66": "1b2bd17fa354d30eff73597197769941",
        "bc3f7568c7e31dd5": "c6eefb1702396898d355291566ffcce8",
        "666b7ecf9c54de30": "74cedd846a50ceb72995427c69918444",
    }
