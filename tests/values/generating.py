"""Random types with values of them, and a comparison that is stricter than `==`."""

import dataclasses
import itertools
import math
import operator
import random
from collections import OrderedDict, deque
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum, Flag, IntEnum, StrEnum
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic
from typing_extensions import TypedDict

ZONES = [None, UTC, timezone(timedelta(hours=-3.5)), ZoneInfo("Europe/Berlin"), ZoneInfo("UTC")]
TEXTS = ["", "a", "19.90", "$durable", "value", "stored_as", "é€😀", "nul \x00", "2027-01-01"]
_numbers = itertools.count()


def anatomy(value):
    """Equal for two values only if their types, zones, order and set fields are too."""
    kind = type(value)
    if isinstance(value, BaseException):
        slots = {name: getattr(value, name) for name in getattr(kind, "__slots__", ())}
        return kind, anatomy(value.args), anatomy(vars(value) | slots)
    if isinstance(value, pydantic.BaseModel):
        parts = (vars(value), value.__pydantic_extra__, value.__pydantic_private__)
        return kind, anatomy(parts), sorted(value.model_fields_set)
    if dataclasses.is_dataclass(value):
        return kind, [anatomy(getattr(value, field.name)) for field in dataclasses.fields(value)]
    if isinstance(value, dict):
        return kind, [(anatomy(key), anatomy(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | deque):
        return kind, [anatomy(item) for item in value]
    if isinstance(value, set | frozenset):
        return kind, sorted(repr(anatomy(item)) for item in value)
    if isinstance(value, datetime | time):
        return kind, value.isoformat(), getattr(value.tzinfo, "key", None), value.fold
    return kind, repr(value)


class Types:
    """Each method gives an annotation, and a function that makes a value of it.

    `loose` also puts instances where no annotation names their class, as only a result may.
    """

    def __init__(self, seed, *, loose):
        self.random, self.loose = random.Random(seed), loose
        self.pick = self.random.choice
        self.validations = 0

    def any(self, depth=3):
        kinds = [self.scalar, self.scalar, self.enum]
        if depth:
            kinds += [self.container, self.union, self.untyped, self.typed_dict]
            kinds += [self.dataclass, self.model, self.model, self.named_tuple, self.root]
        return self.pick(kinds)(depth - 1)

    def scalar(self, _=0):
        pick, number = self.pick, self.random.randrange
        return pick(
            [
                (int, lambda: pick([0, -7, 2**70])),
                (bool, lambda: pick([True, False])),
                (str, lambda: pick(TEXTS)),
                (Literal["a", 1], lambda: pick(["a", 1])),
                (float, lambda: pick([0.1, -0.0, 1e16, math.inf])),
                (Decimal, lambda: Decimal(pick(["19.90", "1E+3", "1.123456789012345678"]))),
                (UUID, lambda: UUID(int=number(2**128))),
                (bytes, lambda: pick([b"", b"text", b"\xff\x00"])),
                (date, lambda: date(2027, 1, 1) + timedelta(number(999))),
                (time, lambda: time(number(24), 0, 1, number(10**6), pick(ZONES))),
                (timedelta, lambda: timedelta(number(-999, 999), 1, number(10**6))),
                (
                    datetime,
                    lambda: datetime(2027, 10, 31, 2, 30, 0, 0, pick(ZONES), fold=number(2)),
                ),
            ]
        )

    def enum(self, _):
        base, members = self.pick(
            [
                (Enum, {"A": "a", "B": (1, 2), "C": Decimal("0.5")}),
                *[(kind, {"A": 1, "B": 2}) for kind in (IntEnum, Flag)],
                (StrEnum, {"A": "x", "B": "y"}),
            ]
        )
        cls = base(self.name(), members, module=__name__)
        return cls, lambda: cls.A | cls.B if base is Flag else self.pick(list(cls))

    def container(self, depth):
        (hint, make), (key_hint, key) = self.any(depth), self.pick([self.scalar, self.enum])(0)

        def some(make):
            return [make() for _ in range(self.random.randrange(4))]

        return self.pick(
            [
                (list[hint], lambda: some(make)),
                (deque[hint], lambda: deque(some(make))),
                (tuple[hint, ...], lambda: tuple(some(make))),
                (tuple[key_hint, hint], lambda: (key(), make())),
                (frozenset[key_hint], lambda: frozenset(some(key))),
                (dict[key_hint, hint], lambda: dict(some(lambda: (key(), make())))),
                (dict[str, hint], lambda: dict(some(lambda: (self.pick(TEXTS), make())))),
                (OrderedDict[str, hint], lambda: OrderedDict(z=make(), a=make())),
            ]
        )

    def union(self, depth):
        arms = [self.pick([self.model, self.dataclass])(depth), self.scalar(), (None, lambda: None)]
        arms.insert(0, self.model(depth))
        hint = operator.or_(arms[0][0] | arms[1][0], arms[2][0]) | None
        return hint, lambda: self.pick(arms)[1]()

    def untyped(self, depth):
        make = (self.any(depth) if self.loose else self.scalar())[1]
        return Any, lambda: self.pick([make(), {"$durable": {"stored_as": make()}}, (make(),)])

    def typed_dict(self, depth):
        hints, make = self.fields(depth, paths=False)
        return TypedDict(self.name(), hints), make

    def dataclass(self, depth):
        hints, make = self.fields(depth)
        options = {"frozen": self.pick([True, False]), "slots": self.pick([True, False])}
        namespace = {"__post_init__": self.count_call(), "__module__": __name__}
        cls = dataclasses.make_dataclass(self.name(), hints.items(), namespace=namespace, **options)
        return cls, lambda: cls(**make())

    def named_tuple(self, depth):
        hints, make = self.fields(depth)
        cls = NamedTuple(self.name(), list(hints.items()))
        return cls, lambda: cls(**make())

    def model(self, depth):
        hints, make = self.fields(depth)
        option = self.pick(["alias", "validation_alias", "serialization_alias", "title"])
        counted = pydantic.AfterValidator(self.count_call())
        fields = {
            name: (Annotated[hint, counted], pydantic.Field(None, **{option: name.upper()}))
            for name, hint in hints.items()
        }
        config = pydantic.ConfigDict(extra=self.pick(["allow", "ignore"]))
        cls = pydantic.create_model(self.name(), __config__=config, __module__=__name__, **fields)
        heir = type(self.name(), (cls,), {"__module__": __name__})
        spell = str.upper if option in ("alias", "validation_alias") else str

        def instance():
            given = {spell(name): part for name, part in make().items() if self.pick([0, 1, 1])}
            given |= self.pick([{}, {"$durable": 1}, {"more": Decimal(1)}])
            if self.loose and self.pick([0, 0, 1]):
                return cls.model_construct(**dict.fromkeys(given, (date.min, "unvalidated")))
            return self.pick([cls, heir] if self.loose else [cls]).model_construct(**given)

        return cls, instance

    def root(self, depth):
        hint, make = self.any(depth)
        cls = type(self.name(), (pydantic.RootModel[hint],), {"__module__": __name__})
        return cls, lambda: cls.model_construct(make())

    def fields(self, depth, *, paths=True):
        kinds = {name: self.any(depth) for name in ("value", "b", "a")[: self.pick([1, 2, 3])]}
        if paths and self.pick([0, 0, 1]):
            kinds["path"] = PurePosixPath, lambda: PurePosixPath("/a/b")
        hints = {name: hint for name, (hint, _) in kinds.items()}
        return hints, lambda: {name: make() for name, (_, make) in kinds.items()}

    def count_call(self):
        def count(value):
            self.validations += 1
            return value

        return count

    def name(self):
        return f"Generated{next(_numbers)}"
