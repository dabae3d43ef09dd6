"""Generated classes and errors come back with their types, zones and set fields."""

import dataclasses
import json
import os
from typing import Any

import pytest

from durable import PermanentError
from durable.values.codec import codec_for
from durable.values.encoding import tagged
from durable.values.failures import dump_failure, load_failure
from durable.values.states import StateCodec
from tests.values.generating import Types, anatomy

SEEDS = range(int(os.environ.get("VALUE_SEEDS", 80)))


@pytest.mark.parametrize("role", ["payload", "annotated result", "unannotated result"])
def test_a_value_comes_back_as_it_was_without_being_validated_again(role):
    classes = role != "payload"
    for seed in SEEDS:
        types = Types(seed, loose=classes)
        hint, make = types.any()
        codec = codec_for(Any if role == "unannotated result" else hint)
        for value in (make(), make()):
            stored = codec.store(value, f"seed {seed}", classes=classes)
            validations = types.validations
            respelled = json.dumps(json.loads(stored.text), indent=1)
            loaded = codec.load(respelled, classes=classes)

            assert anatomy(stored.value) == anatomy(loaded.value) == anatomy(value), seed
            assert (loaded.text, types.validations) == (respelled, validations), seed
            shown = repr(tagged.loads(f"[{stored.text}]"))
            assert "Generated" not in shown, seed


def test_a_permanent_error_comes_back_as_it_was():
    for seed in SEEDS:
        types = Types(seed, loose=True)
        hints, make = types.fields(2, paths=False)
        if types.pick([True, False]):
            options = {option: types.pick([True, False]) for option in ("frozen", "slots")}
            cls = dataclasses.make_dataclass(
                types.name(), hints.items(), bases=(PermanentError,), **options
            )
            error = types.pick([cls(**make()), cls(*make().values())])
        else:
            error = type(types.name(), (PermanentError, ValueError), {})(*make().values())
            vars(error).update(make())

        assert anatomy(load_failure("k", dump_failure(error))) == anatomy(error), seed


def test_a_state_that_is_given_any_value_of_its_type_comes_back():
    for seed in SEEDS:
        hint, make = Types(seed, loose=False).any()
        cls = dataclasses.make_dataclass("State", [("it", hint, None)])
        codec, text = StateCodec(cls), None
        for state in (cls(make()), cls(make())):
            text = codec.open(text).store(state)
            found = codec.open(text)

            assert anatomy(found.found.value) == anatomy(state), seed
            assert found.found.text == text, seed
