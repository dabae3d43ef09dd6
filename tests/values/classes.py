"""Each kind of class that has fields, made from a name and from `field=(hint, default)`."""

import typing
from copy import copy
from dataclasses import field, make_dataclass

import pydantic
from typing_extensions import TypedDict


def as_dataclass(name, **fields):
    made = [
        (key, hint, field(default_factory=lambda d=d: copy(d))) for key, (hint, d) in fields.items()
    ]
    return make_dataclass(name, made)


def as_model(name, **fields):
    return pydantic.create_model(name, **fields)


def as_open_model(name, **fields):
    return pydantic.create_model(name, __config__={"extra": "allow"}, **fields)


def as_typed_dict(name, **fields):
    return TypedDict(name, {key: hint for key, (hint, _) in fields.items()}, total=False)


def as_standard_typed_dict(name, **fields):
    """Before Python 3.12, pydantic cannot describe this one."""
    return typing.TypedDict(name, {key: hint for key, (hint, _) in fields.items()}, total=False)


KINDS = [as_dataclass, as_model, as_typed_dict, as_standard_typed_dict]


def get(value, name):
    return value.get(name) if isinstance(value, dict) else getattr(value, name)


def put(value, name, part):
    value.update({name: part}) if isinstance(value, dict) else setattr(value, name, part)
