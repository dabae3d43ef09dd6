"""Finding a key in a caller's dict that validation has ignored, as it ignores a misspelt one.

It follows pydantic's own schema, which has each alias and setting as validation applied it. So no
validator runs a second time.
"""

import dataclasses
from collections import deque
from collections.abc import Iterator, Mapping, ValuesView
from difflib import get_close_matches
from typing import Any, NamedTuple

from durable.values.encoding.scalars import Unstorable
from durable.values.encoding.validation import Fields

Schema = Mapping[str, Any]
Finding = Unstorable | None  # None says that this schema cannot be the one that took the value

_ATOMS = {str, int, float, bool, type(None)}
_SEQUENCES = (list, tuple, deque)
_CLASSES = ("model", "dataclass", "typed-dict", "named-tuple", "call")
_INNER = ("schema", "lax_schema", "json_schema", "arguments_schema")
_ABSENT = object()


class _Input(NamedTuple):
    """A field, as a caller may give it."""

    name: str
    paths: list[list[Any]]
    schema: Schema
    is_required: bool


class _Class(NamedTuple):
    inputs: list[_Input]
    keys: set[Any] | None  # None if it says what to do with the others
    is_rewritten: bool


class _Part(NamedTuple):
    given: Any
    made: Any  # what validation made of it, if that can be told
    place: str = ""
    is_rewritten: bool = False  # a user's validator got it first, and may have used any key

    def inner(self, given: Any, made: Any, step: Any) -> "_Part":
        return _Part(given, made, f"{self.place}[{step!r}]", self.is_rewritten)


class KeyCheck:
    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._definitions = {each["ref"]: each for each in schema.get("definitions", ())}
        self._classes: dict[int, _Class] = {}

    def unknown_key(self, given: Any, made: Any) -> Unstorable | None:
        """`made` is what validation made of `given`."""
        if type(given) in _ATOMS:
            return None
        return next(filter(None, self._find(self._schema, _Part(given, made))), None)

    def _unwrapped(self, schema: Schema, until: tuple[str, ...] = _CLASSES) -> tuple[Any, bool]:
        """The schema under its defaults and validators, and whether one of those runs first."""
        is_rewritten = False
        while schema["type"] not in until:
            if schema["type"] in ("function-before", "function-wrap"):
                is_rewritten |= not _is_pydantics(schema["function"]["function"])
            inner = self._definitions.get(schema.get("schema_ref")) or next(
                (schema[key] for key in _INNER if isinstance(schema.get(key), dict)), None
            )
            if inner is None:
                break
            schema = inner
        return schema, is_rewritten

    def _find(self, schema: Schema, part: _Part) -> Iterator[Finding]:
        schema, is_rewritten = self._unwrapped(schema)
        part = part._replace(is_rewritten=True) if is_rewritten else part
        given, made = part.given, part.made
        if "choices" in schema:
            yield from self._in_union(schema["choices"], part)
        elif schema.get("root_model"):
            yield from self._find(schema["schema"], part._replace(made=getattr(made, "root", None)))
        elif schema["type"] in _CLASSES:
            yield from self._in_class(schema, part)
        elif "values_schema" in schema and isinstance(given, Mapping):
            results = [*made.values()] if isinstance(made, Mapping) else []
            for n, (key, item) in enumerate(given.items()):
                if type(item) not in _ATOMS:
                    inner = part.inner(item, _at(results, [n]), key)
                    yield from self._find(schema["values_schema"], inner)
        elif (items := schema.get("items_schema")) and isinstance(given, (*_SEQUENCES, ValuesView)):
            each = items if isinstance(items, list) else [items]
            for n, item in enumerate(given):
                if type(item) not in _ATOMS:
                    inner = part.inner(item, _at(made, [n]), n)
                    yield from self._find(each[min(n, len(each) - 1)], inner)

    def _in_union(self, choices: Any, part: _Part) -> Iterator[Finding]:
        """Only the arm that took the value counts, as another's keys were ignored all the same."""
        listed = choices.values() if isinstance(choices, dict) else choices
        arms = [arm[0] if isinstance(arm, tuple) else arm for arm in listed]
        arms = [arm for arm in arms if isinstance(arm, dict)]  # a tag may name another tag
        likely = [arm for arm in arms if self._may_have_made(arm, part.made)]
        # A validator that sorts a list leaves `made` belonging to another item.
        for group in (likely, [arm for arm in arms if not any(arm is each for each in likely)]):
            unknown: list[Finding] = []
            for arm in group:
                found: list[Finding] = []
                for finding in self._find(arm, part):
                    found.append(finding)
                    if finding is None:
                        break
                if not found:
                    return
                unknown += found[:1] if found[-1] else []
            if unknown:
                yield unknown[0]
                return
        yield None

    def _may_have_made(self, arm: Schema, made: Any) -> bool:
        schema, _ = self._unwrapped(arm)
        if "choices" in schema or schema["type"] in ("function-plain", "chain"):
            return True
        if schema["type"] in ("dict", "typed-dict"):
            return isinstance(made, Mapping)
        if schema["type"] in _CLASSES:
            return type(made) is _class_of(schema)
        if schema["type"] == "any":
            return type(made) in (dict, list)
        is_mapping = "values_schema" in schema and isinstance(made, Mapping)
        return is_mapping or ("items_schema" in schema and isinstance(made, _SEQUENCES))

    def _in_class(self, schema: Schema, part: _Part) -> Iterator[Finding]:
        if (described := self._classes.get(id(schema))) is None:
            described = self._classes[id(schema)] = self._described(schema)
        inputs, keys, is_rewritten = described
        part = part._replace(is_rewritten=True) if is_rewritten else part
        given, made = part.given, part.made
        if isinstance(given, Mapping):
            items = [_given_for(field, given) for field in inputs]
            if not part.is_rewritten and not all(map(self._suits, inputs, items)):
                yield None
            # `Fields` was an instance of the sender's class, which may be newer or older than ours.
            if keys is not None and type(given) is not Fields and not keys.issuperset(given):
                absent = [f for f, item in zip(inputs, items, strict=True) if item is _ABSENT]
                for key in given:
                    if key not in keys:
                        yield from _unknown(key, _class_of(schema), absent, part)
        elif isinstance(given, _SEQUENCES):  # for a named tuple
            items = list(given)
        elif dataclasses.is_dataclass(given):  # nothing has validated what it holds
            items = [getattr(given, field.name, None) for field in inputs]
        else:
            return
        for field, item in zip(inputs, items, strict=False):
            if type(item) not in _ATOMS and item is not _ABSENT:
                inner = part.inner(item, _made_for(field, made), field.name)
                yield from self._find(field.schema, inner)

    def _suits(self, field: _Input, item: Any) -> bool:
        if item is _ABSENT:
            return not field.is_required
        schema, is_rewritten = self._unwrapped(field.schema)
        expected = () if is_rewritten else schema.get("expected", ())  # by a `Literal`
        return not expected or any(item in (it, getattr(it, "value", it)) for it in expected)

    def _described(self, schema: Schema) -> _Class:
        config = schema.get("config", {})
        body, is_rewritten = self._unwrapped(schema, until=("typed-dict",))
        fields = body.get("fields") or body.get("arguments_schema") or {}
        named = fields.items() if isinstance(fields, dict) else [(f["name"], f) for f in fields]
        inputs = [_input(name, field, config) for name, field in named]
        keys = {path[0] for field in inputs for path in field.paths}
        for computed in body.get("computed_fields", ()):  # which `model_dump` includes
            keys |= {computed["property_name"], computed.get("alias")}
        says = config.get("extra_fields_behavior") or body.get("extra_behavior") == "allow"
        says = says or "fields" not in body  # pydantic refuses them itself, or never sees them
        return _Class(
            inputs, None if says else keys, is_rewritten or schema.get("custom_init", False)
        )


def _input(name: str, field: Schema, config: Schema) -> _Input:
    alias = field.get("validation_alias") if config.get("validate_by_alias", True) else None
    paths = [[alias]] if isinstance(alias, str) else alias or []
    paths = paths if all(isinstance(path, list) for path in paths) else [paths]
    if not paths or config.get("validate_by_name", config.get("populate_by_name")):
        paths = [*paths, [name]]
    is_optional = field["schema"]["type"] == "default" or field.get("init") is False
    return _Input(name, paths, field["schema"], field.get("required", True) and not is_optional)


def _unknown(key: Any, cls: Any, absent: list[_Input], part: _Part) -> Iterator[Unstorable]:
    if part.is_rewritten:
        # Only a key that looks meant for a field, which was then left unset, is surely a mistake.
        filled = getattr(part.made, "__pydantic_fields_set__", None)
        if filled is None:
            filled = {f.name for f in absent if _made_for(f, part.made) == part.given[key]}
        absent = [field for field in absent if field.name not in filled]
    spellings = {str(s).lower(): f.paths[0][0] for f in absent for s in (f.name, f.paths[0][0])}
    near = get_close_matches(
        str(key)[:100].lower(), spellings, 1, 0.8 if part.is_rewritten else 0.6
    )
    if near or not part.is_rewritten:
        fix = f"Did you mean {spellings[near[0]]!r}? If not, remove it" if near else "Remove it"
        yield Unstorable(
            f"has the key {key!r:.100}, which {cls.__name__} does not take. {fix}, add the field, "
            'or give the class pydantic\'s extra="ignore"',
            part.place,
        )


def _class_of(schema: Schema) -> Any:
    return schema.get("cls") or schema.get("function") or dict


def _is_pydantics(function: Any) -> bool:
    module = getattr(getattr(function, "func", function), "__module__", None)
    return str(module).startswith("pydantic.")


def _given_for(field: _Input, given: Any) -> Any:
    for path in field.paths:
        if (item := _at(given, path)) is not _ABSENT:
            return item
    return _ABSENT


def _made_for(field: _Input, made: Any) -> Any:
    return made.get(field.name) if isinstance(made, Mapping) else getattr(made, field.name, None)


def _at(value: Any, path: list[Any]) -> Any:
    for step in path:
        if isinstance(value, Mapping):
            value = value.get(step, _ABSENT)
        elif (
            isinstance(value, _SEQUENCES) and type(step) is int and -len(value) <= step < len(value)
        ):
            value = value[step]
        else:
            return _ABSENT
    return value
