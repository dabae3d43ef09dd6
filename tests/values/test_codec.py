"""The stored form, what changes between storing and loading, and what is refused."""

import json
import sys
import threading
from collections import Counter, defaultdict, namedtuple
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta, tzinfo
from decimal import Decimal
from enum import Enum, StrEnum
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Generic, NamedTuple, NotRequired, TypeVar
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import pydantic
import pytest
from dateutil.tz import gettz
from pydantic import AfterValidator, AliasPath, BaseModel, ConfigDict, Field, PrivateAttr
from typing_extensions import TypedDict

from durable import InvalidValue
from durable.values import matching
from durable.values.codec import MESSAGE, PLAIN, codec_for
from durable.values.encoding import tagged
from durable.values.encoding.renames import Source
from tests.values.generating import anatomy

T = TypeVar("T")
BERLIN = datetime(2027, 3, 27, 9, tzinfo=ZoneInfo("Europe/Berlin"))
UNANNOTATED = codec_for(Any)


class Size(StrEnum):
    LARGE = "L"


@dataclass
class Address:
    city: str


@dataclass
class Order:
    id: UUID
    total: Decimal
    due: datetime
    address: Address


ORDER = Order(UUID(int=7), Decimal("19.90"), BERLIN, Address("Köln"))
ORDER_JSON = {
    "id": "00000000-0000-0000-0000-000000000007",
    "total": "19.90",
    "due": "2027-03-27T09:00:00+01:00",
    "address": {"city": "Köln"},
}


class Point(NamedTuple):
    x: int
    y: int


@dataclass
class Box(Generic[T]):
    content: list[T]


class Page(BaseModel, Generic[T]):
    items: list[T]


class Tree(BaseModel):
    children: list["Tree"] = []


class Form(TypedDict):
    when: datetime
    note: NotRequired[str]


class Money:
    def __init__(self, cents):
        self.cents = cents

    def __eq__(self, other):
        return self.cents == other.cents

    def __repr__(self):
        return f"Money({self.cents})"


class Unusual(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True)
    price: Money
    link: pydantic.HttpUrl
    encoded: pydantic.Base64Str
    hidden: int = Field(0, exclude=True)
    when: datetime = BERLIN

    @pydantic.field_serializer("price")
    def _cents(self, price):
        return price.cents

    @pydantic.field_validator("price", mode="before")
    @classmethod
    def _money(cls, price):
        return Money(price) if isinstance(price, int) else price


class Strict(BaseModel):
    model_config = ConfigDict(strict=True)
    id: UUID
    pair: tuple[int, int]


@pydantic.dataclasses.dataclass
class Doubled:
    number: Annotated[int, AfterValidator(lambda number: number * 2)]


def reload(codec, value, *, classes=False):
    stored = codec.store(value, "it", classes=classes)
    loaded = codec.load(stored.text, classes=classes)
    assert (loaded.text, anatomy(loaded.value)) == (stored.text, anatomy(stored.value))
    return loaded.value


@pytest.mark.parametrize("classes", [False, True])
@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Box[Address], Box([Address("Oslo")])),
        (Page[Address], Page[Address](items=[Address("Oslo")])),
        (Tree, Tree(children=[Tree()])),
        (Form, {"when": BERLIN}),
        (Unusual, Unusual(price=5, link="https://example.com", encoded="aGk=", hidden=3)),
        (Strict, Strict(id=uuid4(), pair=(1, 2))),
        (Doubled, Doubled(2)),
        (Path, Path("/tmp")),
        (str | UUID, UUID(int=1)),
        (Address | dict[str, str], {"city": "Oslo"}),
        (Counter[str], Counter("aab")),
        (defaultdict[str, list[datetime]], defaultdict(list, a=[BERLIN])),
        (Iterable[int], [1, 2]),
        (dict[str, Any], {"$durable": {"stored_as": "Decimal", "wrapped": True}, "value": "1"}),
        (pydantic.JsonValue, {"a": [1, None]}),
    ],
)
def test_awkward_types_come_back(annotation, value, classes):
    assert anatomy(reload(codec_for(annotation), value, classes=classes)) == anatomy(value)


@pytest.mark.parametrize(
    ("annotation", "given", "valid"),
    [
        (Annotated[int, AfterValidator(lambda number: number + 1)], 1, 2),
        (Annotated[int, AfterValidator(str)], 1, "1"),
        (pydantic.Base64Str, "YUdrPQ==", "aGk="),
        (pydantic.Json[Any], '"[1]"', "[1]"),
        (Iterable[int], iter(["1"]), [1]),
        (Order, Order(str(ORDER.id), "19.90", BERLIN, {"city": "Köln"}), ORDER),
    ],
)
def test_what_validation_made_is_kept(annotation, given, valid):
    assert anatomy(reload(codec_for(annotation), given)) == anatomy(valid)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [(str, Size.LARGE), (tuple[int, int], Point(1, 2)), (Iterable[int], (1,)), (object, ORDER)],
)
def test_an_annotation_does_not_make_a_result_worse(annotation, value):
    assert anatomy(reload(codec_for(annotation), value, classes=True)) == anatomy(value)


def test_a_pydantic_dataclass_is_stored_by_its_aliases():
    @pydantic.dataclasses.dataclass
    class Price:
        cents: int = Field(alias="CENTS")

    assert json.loads(codec_for(Price).store(Price(CENTS=5), "it").text)["CENTS"] == 5


def test_a_typed_dict_that_has_a_config_is_validated_by_it():
    @pydantic.with_config(ConfigDict(str_to_upper=True))
    class Coupon(TypedDict):
        code: str

    assert reload(codec_for(Coupon), {"code": "tea"}) == {"code": "TEA"}


def test_a_zone_of_dateutil_comes_back_by_its_name():
    moment = datetime(2030, 7, 1, tzinfo=gettz("Europe/Berlin"))
    assert reload(codec_for(datetime), moment).tzinfo == ZoneInfo("Europe/Berlin")


def test_attributes_beside_the_fields_come_back():
    @dataclass
    class Basket:
        prices: list[int]

        def __post_init__(self):
            self.prices.append(1)
            self.token, self.lock = uuid4(), threading.Lock()

        @cached_property
        def client(self):
            return object()

    class Reply(BaseModel):
        _request: str = "none"
        _lock = PrivateAttr(default_factory=threading.Lock)

    basket, reply = Basket([5]), Reply()
    reply._request, _ = "req_1", basket.client
    again, answer = UNANNOTATED.load(
        UNANNOTATED.store([basket, reply], "it", classes=True).text, classes=True
    ).value

    assert (again.prices, again.token, again.lock.locked()) == ([5, 1], basket.token, False)
    assert (answer._request, answer._lock.locked()) == ("req_1", False)


class Seasonal(tzinfo):
    def utcoffset(self, moment):
        return moment and timedelta(hours=moment.month // 7)


@dataclass
class Rush(Order):
    pass


@pytest.mark.parametrize(
    ("annotation", "value", "message"),
    [
        (list[Order], [Rush(**vars(ORDER))], r"it at \[0\] is a Rush"),
        (dict[str, Any], {"to": Address("Oslo")}, r"it at \['to'\] is a Address"),
        (Any, ORDER, "it is a Order.*annotation"),
        (Address, Address(5), "city: Input should be a valid string"),
        (Box[Any], Box([Money(1)]), r"it at .content\[0\] is a Money"),
        (Page[pydantic.SecretStr], {"items": ["hunter2"]}, r"items\[0\] is a SecretStr"),
        (datetime, BERLIN.replace(tzinfo=Seasonal()), r"no name \(Seasonal\)"),
    ],
)
def test_a_payload_that_would_not_come_back_is_refused(annotation, value, message):
    with pytest.raises(InvalidValue, match=message):
        codec_for(annotation).store(value, "it")


def doubling(times, wrap=lambda half: [half, half]):
    value = [1]
    for _ in range(times):
        value = wrap(value)
    return value


@pytest.mark.parametrize(
    "store",
    [
        lambda value: PLAIN.store(value, "it"),
        lambda value: UNANNOTATED.store(Box(value), "it", classes=True),
        lambda value: MESSAGE.store(Page.model_construct(items=value), "it"),
        lambda value: codec_for(list[pydantic.JsonValue]).store(value, "it"),
        lambda value: matching.pattern("paid", {"order": value}),
        lambda value: tagged.pack({"order": value}),
    ],
)
def test_a_huge_value_is_refused_without_being_walked(store):
    """Walking the last three would take longer than any test may."""
    pairs = doubling(40, lambda half: {"a": half, "b": half})
    for value in ([1] * 10**7, doubling(22), doubling(60), [pairs], ["x" * 10**6] * 10**6):
        with pytest.raises((InvalidValue, tagged.Unstorable), match="16 MiB"):
            store(value)


def test_an_endless_iterable_is_refused():
    with pytest.raises(InvalidValue, match="16 MiB"):
        codec_for(Iterable[str]).store(iter(lambda: "x" * 1000, None), "it", classes=True)


@pytest.mark.parametrize("codec", [codec_for(Order), MESSAGE])
def test_the_fields_are_plain_json_beside_one_record(codec):
    text = codec.store(ORDER, "it").text
    document = json.loads(text)
    del document["$durable"]

    assert document == tagged.loads(text) == PLAIN.load(text).value == ORDER_JSON


def test_a_payload_that_its_annotation_explains_has_no_record():
    assert codec_for(list[Decimal]).store([Decimal("1.0")], "it").text == '["1.0"]'
    assert codec_for(Size).store("L", "it").text == '"L"'


def test_a_list_of_instances_has_one_note_for_them_all():
    assert UNANNOTATED.store([ORDER] * 9, "it", classes=True).text.count(":Order") == 1


def versioned(**fields):
    return pydantic.create_model("Versioned", **fields)


def test_only_added_and_retyped_fields_are_validated_and_dropped_ones_stay():
    once = Annotated[int, AfterValidator(lambda number: number + 1)]
    split = pydantic.field_validator("tags", mode="before")(lambda text: text.split())
    before = codec_for(versioned(n=(once, 0), id=(UUID, 0), tags=(str, ""), old=(datetime, 0)))
    after = codec_for(
        versioned(
            n=(once, 0),
            id=(str, ""),
            tags=(list[str], []),
            key=(UUID, Field(default_factory=uuid4)),
            __validators__={"split": split},
        )
    )
    text = before.store({"n": 1, "id": ORDER.id, "tags": "a b", "old": BERLIN}, "it").text

    revised, value = after.load(text)

    assert (value.n, value.id, value.tags) == (2, str(ORDER.id), ["a", "b"])
    assert value.model_fields_set == {"n", "id", "tags"}
    assert after.load(revised) == (revised, value)
    rolled_back = codec_for(versioned(old=(datetime, ...))).load(revised)
    assert (rolled_back.text, anatomy(rolled_back.value.old)) == (revised, anatomy(BERLIN))


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"zip": (str, ...)}, "zip: Field required"), ({"city": (int, 0)}, "city: .* integer")],
)
def test_a_value_that_no_longer_fits_says_why(fields, message):
    text = codec_for(Address).store(Address("Oslo"), "it").text
    with pytest.raises(InvalidValue, match=f"^is not a valid .*{message}"):
        codec_for(versioned(**fields)).load(text)


def test_a_dropped_field_is_still_unset_after_a_rollback():
    before = codec_for(versioned(email=(str | None, Field(None, alias="eMail"))))
    revised = codec_for(versioned(added=(int, 0))).load(before.store({}, "it").text).text

    assert before.load(revised).value.model_dump(exclude_unset=True) == {}


def test_a_field_keeps_its_value_when_its_alias_changes():
    before = codec_for(versioned(order=(int, Field(0, alias="orderId"))))
    text = before.store({"orderId": 7}, "it").text

    assert codec_for(versioned(order=(int, 0))).load(text).value.order == 7


def test_a_result_is_read_with_a_compensations_own_annotation():
    @dataclass
    class Refund:
        total: Decimal
        due: datetime
        key: UUID = field(default_factory=uuid4)

    text = UNANNOTATED.store(ORDER, "it", classes=True).text
    as_dict = UNANNOTATED.store({"total": "5", "due": BERLIN}, "it", classes=True).text

    assert codec_for(dict).load(text, classes=True) == (text, ORDER_JSON)
    for stored, total in ((text, "19.90"), (as_dict, "5")):
        revised, refund = codec_for(Refund).load(stored, classes=True, doubted=[Source.INSTANCE])
        assert anatomy(refund) == anatomy(Refund(Decimal(total), BERLIN, refund.key))
        assert codec_for(Refund).load(revised, classes=True) == (revised, refund)


def renamed(value, name):
    text = UNANNOTATED.store(value, "it", classes=True).text
    return text.replace(f"{__name__}:{type(value).__qualname__}", name)


def test_a_class_that_has_moved_is_found_by_annotation_or_by_its_name():
    assert codec_for(Order).load(renamed(ORDER, "gone:Old"), classes=True).value == ORDER
    for name in ("tests.gone:Rush", "__main__:Rush", "tests.gone:make.<locals>.Rush"):
        rush = Rush(**vars(ORDER))
        assert UNANNOTATED.load(renamed(rush, name), classes=True).value == rush


def test_a_lost_class_stops_a_replay_but_not_another_services_reading():
    text = renamed(ORDER, "gone:Old")

    assert PLAIN.load(text, classes=True).value == ORDER_JSON
    with pytest.raises(InvalidValue, match="holds a gone:Old"):
        UNANNOTATED.load(text, classes=True)


@pytest.mark.parametrize("name", ["pathlib:Path", "builtins:print", f"{__name__}:Money"])
def test_a_record_builds_no_other_kind_of_class(name):
    with pytest.raises(InvalidValue, match="cannot be found"):
        UNANNOTATED.load(renamed(Address("Oslo"), name), classes=True)


def test_a_module_is_imported_for_a_result_and_never_for_a_message(tmp_path, monkeypatch):
    (tmp_path / "lazy_sdk.py").write_text("import typing\nclass Reply(typing.NamedTuple): x: int")
    monkeypatch.syspath_prepend(tmp_path)
    text = renamed(Point(1, 2), "lazy_sdk:Reply")

    assert UNANNOTATED.accept(text, "it").value == UNANNOTATED.load(text).value == [1, 2]
    assert "lazy_sdk" not in sys.modules
    assert repr(UNANNOTATED.load(text, classes=True).value) == "Reply(x=1)"
    del sys.modules["lazy_sdk"]


def test_each_call_of_a_function_gets_its_own_local_class():
    def handler(text, inner=lambda: None):
        class Colour(Enum):
            RED = 1

        inner()
        text = text or UNANNOTATED.store(Colour.RED, "it", classes=True).text
        assert UNANNOTATED.load(text, classes=True).value is Colour.RED
        return text

    text = handler(None)
    handler(text, inner=lambda: handler(text))


def test_rows_that_a_driver_names_alike_come_back_in_any_process():
    rows = [namedtuple("Row", "a b")(1, BERLIN), namedtuple("Row", "a")(3)]
    text = UNANNOTATED.store(rows, "it", classes=True).text

    for stored in (text, text.replace(__name__, "another_driver")):
        assert repr(UNANNOTATED.load(stored, classes=True).value) == repr(rows)


class Patch(BaseModel):
    name: str | None = Field(None, validation_alias=AliasPath("user", "name"))
    email: str | None = None
    due: datetime | None = None
    key: UUID = Field(default_factory=uuid4)


@pytest.mark.parametrize(
    "value",
    [
        Patch(user={"name": "Ada"}, due=BERLIN),
        Strict(id=uuid4(), pair=(1, 2)),
        Unusual(price=5, link="https://example.com", encoded="aGk=", when=BERLIN),
        Page[Any](items=[Decimal(1), (2,)]),
        ORDER,
    ],
)
def test_a_message_reaches_a_receiver_that_knows_its_class(value):
    codec = codec_for(type(value))
    text, accepted = codec.accept(MESSAGE.store(value, "it").text, "it")

    assert anatomy(accepted) == anatomy(value)
    assert codec.load(text) == (text, accepted)


def test_a_receiver_with_no_annotation_keeps_the_types_under_any():
    text = MESSAGE.store(Page[Any](items=[Decimal(1), (2,)]), "it").text

    assert anatomy(UNANNOTATED.accept(text, "it").value) == anatomy({"items": [Decimal(1), (2,)]})


def test_a_message_is_validated_whatever_its_record_claims():
    text = UNANNOTATED.store(Address(5), "it", classes=True).text
    with pytest.raises(InvalidValue, match=r"^it is not a valid .*city"):
        codec_for(Address).accept(text, "it")


@pytest.mark.parametrize(
    ("annotation", "text"),
    [(int, " 7"), (Any, '{"a": 1.10}'), (dict[str, int], '{"a": 1}'), (list[Size], '[ "L" ]')],
)
def test_a_message_that_validation_leaves_alone_keeps_its_text(annotation, text):
    assert codec_for(annotation).accept(text, "it").text == text


@pytest.mark.parametrize(
    "text",
    ["[" * 5000 + "]" * 5000, '{"$durable": {"stored_as": 5}}', '{"$durable": {"stored_as": "x"}}'],
)
def test_unreadable_json_is_an_invalid_value(text):
    for codec in (PLAIN, codec_for(Address)):
        with pytest.raises(InvalidValue):
            codec.accept(text, "it")


def test_a_model_matches_as_its_json_does():
    payload = {"order": ORDER, "at": BERLIN.astimezone(UTC), "sizes": {2, 1}, "every": timedelta(1)}
    plain = PLAIN.store(payload | {"order": ORDER_JSON}, "it").text

    assert matching.tags_of("e", MESSAGE.store(payload, "it").text) == matching.tags_of("e", plain)
    assert matching.tags_of("e", MESSAGE.store(ORDER, "it").text) == matching.tags_of(
        "e", json.dumps(ORDER_JSON)
    )


@pytest.mark.parametrize(
    ("annotation", "value", "size"),
    [(bytes, b"\xff" * (13 << 20), "18,175,"), (Any, "é" * (3 << 20), "18,874,370")],
    ids=["bytes", "escapes"],
)
def test_a_value_that_grows_past_the_limit_as_json_is_told_so(annotation, value, size):
    with pytest.raises(InvalidValue, match=f"takes {size}.* bytes as JSON.* base64.* escape"):
        codec_for(annotation).store(value, "it")
