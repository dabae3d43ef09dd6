"""Taking apart and putting together dataclasses, models, named tuples and TypedDicts, running none
of their validators unless asked to."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator
from types import MemberDescriptorType
from typing import Annotated, Any, NamedTuple

from pydantic import AliasChoices, AliasPath, BaseModel, RootModel
from pydantic.dataclasses import rebuild_dataclass
from pydantic.fields import FieldInfo
from pydantic_core import PydanticUndefined, SchemaValidator, core_schema

from durable.values.encoding import hints
from durable.values.encoding.shapes import Shape, shape_of, union, unqualified
from durable.values.encoding.tagged import TAG, Unstorable
from durable.values.lazy import cached_property

_MISSING = object()


class Field(NamedTuple):
    name: str
    key: str  # in the stored JSON
    inputs: tuple[tuple[Any, ...], ...]  # the paths at which validation looks for it
    hint: Any
    shape: Shape
    default: Callable[[], Any] | None = None

    def put(self, data: dict[Any, Any], value: Any) -> None:
        """Where validation looks for it."""
        *outer, last = self.inputs[0]
        for step in outer:
            data = data.setdefault(step, {})
        data[last] = value

    def fitting(self, value: Any) -> Any:
        """Validation, for a type that pydantic cannot describe."""
        if not self.shape.fits(value):
            raise ValueError(f"it is a {type(value).__qualname__}")
        return value


def _field(name: str, hint: Any, default: Callable[[], Any] | None = None) -> Field:
    return Field(name, name, ((name,),), hint, shape_of(hint), default)


def _pydantic_field(name: str, info: FieldInfo) -> Field:
    hint: Any = Annotated[info.annotation, *info.metadata] if info.metadata else info.annotation
    alias = info.validation_alias or info.alias or name
    choices = alias.choices if isinstance(alias, AliasChoices) else [alias]
    inputs = tuple(tuple(c.path) if isinstance(c, AliasPath) else (c,) for c in choices)
    default = None if info.default is PydanticUndefined else info.get_default
    key = info.serialization_alias or info.alias or name
    return Field(name, key, inputs, hint, shape_of(hint), default)


def _dataclass_field(field: dataclasses.Field[Any], hint: Any) -> Field:
    if isinstance(info := field.default, FieldInfo):
        hint = Annotated[hint, *info.metadata] if info.metadata else hint
        default = functools.partial(info.get_default, call_default_factory=True)
        return _field(field.name, hint, None if info.is_required() else default)
    if field.default is not dataclasses.MISSING:
        return _field(field.name, hint, lambda: field.default)
    factory = field.default_factory
    return _field(field.name, hint, None if factory is dataclasses.MISSING else factory)


def attributes(instance: Any) -> dict[str, Any]:
    """What it holds in its `__dict__` and its slots, without what it merely caches."""
    cls: Any = type(instance)
    slots, cached = _slots_and_caches(cls)
    held = object.__getattribute__(instance, "__dict__") if cls.__dictoffset__ else {}
    found = {name: part for name, part in held.items() if name not in cached}
    for name, slot in slots.items():
        try:
            found[name] = slot.__get__(instance)
        except AttributeError:
            continue
    return found


def assign(instance: Any, parts: dict[str, Any]) -> None:
    """The reverse of `attributes`. It passes by `frozen`, properties and `__setattr__`."""
    cls: Any = type(instance)
    slots, _ = _slots_and_caches(cls)
    if not slots and cls.__dictoffset__:
        object.__getattribute__(instance, "__dict__").update(parts)
        return
    for name, part in parts.items():
        if name in slots:
            slots[name].__set__(instance, part)
        elif cls.__dictoffset__:
            object.__getattribute__(instance, "__dict__")[name] = part


@functools.lru_cache(maxsize=1024)
def _slots_and_caches(cls: type) -> tuple[dict[str, Any], set[str]]:
    members = {name: part for base in reversed(cls.__mro__) for name, part in vars(base).items()}
    slots = {
        name: part
        for name, part in members.items()
        if isinstance(part, MemberDescriptorType) and not name.startswith("__")
    }
    cached = {name for name, part in members.items() if type(part).__name__ == "cached_property"}
    return slots, cached | {"__orig_class__"}


class Layout:
    def __init__(self, cls: Any, arguments: tuple[Any, ...]) -> None:
        self.cls = cls
        self.is_model = BaseModel in cls.__mro__
        self.is_root = RootModel in cls.__mro__
        self.is_tuple = issubclass(cls, tuple)
        self.is_dict = hasattr(cls, "__required_keys__")
        self.validates_itself = self.is_model or "__pydantic_validator__" in vars(cls)
        self.config = (
            cls.model_config if self.is_model else vars(cls).get("__pydantic_config__") or {}
        )
        self.takes_extras = self.is_model and self.config.get("extra") == "allow"
        own = cls.__pydantic_decorators__ if self.validates_itself else None
        self.has_model_serializer = bool(own and own.model_serializers)
        self.has_model_validators = bool(own and own.model_validators)
        self._has_validators = own and (
            own.model_validators or own.field_validators or own.validators
        )
        fields = list(self._fields(arguments))
        if len({TAG, *(field.key for field in fields)}) <= len(fields):
            fields = [field._replace(key=field.name) for field in fields]
        self.fields = {field.name: field for field in fields}
        self._order = [*self.fields]
        self.by_key = {path[0]: f for f in fields for path in f.inputs if len(path) == 1}
        self.by_key |= self.fields | {field.key: field for field in fields}
        self.known = {*self.by_key, *(path[0] for field in fields for path in field.inputs)}
        self.by_old_name = {old: field for field in fields for old in field.shape.was if old}
        self.old_names = {f.key: [*filter(None, f.shape.was)] for f in fields if any(f.shape.was)}
        if taken := self.by_old_name.keys() & self.fields.keys():
            raise Unstorable(
                f'has a field that says Was("{min(taken)}"), though {cls.__name__} still has a '
                "field of that name. Remove one of the two"
            )
        self._validators: dict[tuple[frozenset[str], ...], SchemaValidator] = {}

    @cached_property
    def has_rules(self) -> bool:
        """Whether validation may refuse a field that has the right types."""
        is_bare = all(field.shape.is_bare for field in self.fields.values())
        return bool(self._has_validators or self.config.keys() - {"extra", "frozen"} or not is_bare)

    def _fields(self, arguments: tuple[Any, ...]) -> Iterator[Field]:
        cls = self.cls
        if self.is_model:
            if not cls.__pydantic_complete__:
                cls.model_rebuild(raise_errors=False)
            yield from (_pydantic_field(name, info) for name, info in cls.model_fields.items())
            return
        known = hints.of_class(cls, arguments)
        if self.is_dict:
            yield from (_field(name, unqualified(hint)) for name, hint in known.items())
            return
        if self.is_tuple:
            defaults = getattr(cls, "_field_defaults", {})
            for name in cls._fields:
                default = functools.partial(defaults.get, name) if name in defaults else None
                yield _field(name, known.get(name, Any), default)
            return
        if self.validates_itself and not cls.__pydantic_complete__:
            rebuild_dataclass(cls, raise_errors=False)
        for field in dataclasses.fields(cls):
            if self.validates_itself and not arguments:
                yield _pydantic_field(field.name, cls.__pydantic_fields__[field.name])
            else:
                yield _dataclass_field(field, known.get(field.name, Any))

    def take_apart(self, instance: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """Its fields by name, and its other attributes."""
        if self.is_dict:
            others = dict(instance)
            return {name: others.pop(name) for name in self.fields if name in others}, others
        others = attributes(instance)
        if self.is_tuple:
            return dict(zip(self.fields, instance, strict=True)), others
        if self.is_model:
            others |= getattr(instance, "__pydantic_private__", None) or {}
        fields = {}
        for name in self.fields:
            part = others.pop(name, _MISSING)
            if part is _MISSING and not self.is_model:
                part = getattr(instance, name, _MISSING)  # a default, or behind a descriptor
            if part is not _MISSING:
                fields[name] = part
        return fields, others

    def build(
        self,
        fields: dict[str, Any],
        others: dict[str, Any],
        extras: dict[str, Any] | None = None,
        unset: Collection[str] = (),
    ) -> Any:
        cls = self.cls
        if self.is_tuple:
            instance = tuple.__new__(cls, [fields[name] for name in self.fields])
            assign(instance, others)
            return instance
        instance = cls.__new__(cls) if issubclass(cls, Exception) else object.__new__(cls)
        if self.is_model:
            private = self._private(others)
            others = {name: part for name, part in others.items() if name not in (private or ())}
            put = functools.partial(object.__setattr__, instance)
            put("__pydantic_fields_set__", {*fields, *(extras or ())}.difference(unset))
            if not self.is_root:
                put("__pydantic_extra__", (extras or {}) if self.takes_extras else None)
            if not self.is_root or private is not None:
                put("__pydantic_private__", private)
        if [*fields] != self._order:
            fields = {name: fields[name] for name in self._order if name in fields}
        assign(instance, fields | others)
        return instance

    def _private(self, others: dict[str, Any]) -> dict[str, Any] | None:
        if not self.cls.__pydantic_post_init__:
            return None
        private = {}
        for name, declared in self.cls.__private_attributes__.items():
            if name in others:
                private[name] = others[name]
            elif declared.default_factory is not None:
                private[name] = declared.default_factory()
            elif (default := declared.get_default()) is not PydanticUndefined:
                private[name] = default
        return private

    def validate(
        self, fields: dict[str, Any], names: Collection[str], *, strict: bool | None = None
    ) -> dict[str, Any]:
        """Validate only the named fields, giving those that are absent their defaults."""
        key = frozenset(names), frozenset(fields)
        if (validator := self._validators.get(key)) is None:
            validator = self._validators[key] = self._validator(*key)
        valid: dict[str, Any] = validator.validate_python(fields, strict=strict)[0]
        return valid

    def _validator(self, names: frozenset[str], given: frozenset[str]) -> SchemaValidator:
        definitions: dict[str, Any] = {}
        own, config = _own_schemas(self.cls, definitions) if self.validates_itself else ({}, None)
        schemas = {}
        for name, field in self.fields.items():
            schema: Any = core_schema.any_schema()
            if name in names and name in own:
                schema = own[name]
            elif name in names:
                if adapter := hints.adapter_for(field.hint):
                    schema = _without_definitions(adapter.core_schema, definitions)
                else:
                    schema = core_schema.no_info_plain_validator_function(field.fitting)
                if field.default:
                    schema = core_schema.with_default_schema(schema, default_factory=field.default)
            elif name not in given:
                continue
            # The others pass through, so that a validator finds them in `info.data`.
            schemas[name] = core_schema.model_field(schema)
        whole = core_schema.model_fields_schema(schemas, extra_behavior="ignore")
        return SchemaValidator(
            core_schema.definitions_schema(whole, [*definitions.values()]), config
        )


def _without_definitions(schema: Any, definitions: dict[str, Any]) -> Any:
    schema = dict(schema)
    if schema["type"] == "definitions":
        definitions |= {definition["ref"]: definition for definition in schema["definitions"]}
        return schema["schema"]
    return schema


def _own_schemas(cls: type, definitions: dict[str, Any]) -> tuple[dict[str, Any], Any]:
    """The schema of each field of a pydantic class, which includes its `@field_validator`s."""
    if (adapter := hints.adapter_for(cls)) is None:
        return {}, None
    schema, config = _without_definitions(adapter.core_schema, definitions), None
    while schema and schema["type"] not in ("model-fields", "dataclass-args"):
        config = schema.get("config", config)
        if schema.get("root_model"):
            return {"root": schema["schema"]}, config
        schema = definitions.get(schema.get("schema_ref")) or schema.get("schema")
    fields = schema["fields"] if schema else {}
    named = fields.items() if isinstance(fields, dict) else [(f["name"], f) for f in fields]
    return {name: field["schema"] for name, field in named}, config


_generic_layout = hints.cached_by_annotation(lambda alias: Layout(alias.__origin__, alias.__args__))
_layout = functools.lru_cache(maxsize=1024)(lambda cls: Layout(cls, ()))


def layout_of(cls: type, shape: Shape | None = None) -> Layout:
    """`shape` may give the arguments of a generic class."""
    for option in shape.classes if shape else ():
        if option.cls is cls and option.arguments:
            return _generic_layout(option.bare)
    return _layout(cls)


@functools.lru_cache(maxsize=2048)
def layouts_of(shape: Shape) -> list[Layout]:
    """Of each class with fields that it names."""
    named = (option for option in shape.options if option.has_fields)
    return [_generic_layout(it.bare) if it.arguments else _layout(it.cls) for it in named]


@functools.lru_cache(maxsize=2048)
def with_roots(shape: Shape) -> Shape:
    """For plain data, in which a root model is just its root."""
    roots = [layout.fields["root"].shape for layout in layouts_of(shape) if layout.is_root]
    return union([shape, *roots])


def layout_for(data: dict[Any, Any], shape: Shape) -> Layout | None:
    """The class that a dict stands for, unless it is meant as a dict."""
    layouts = [layout for layout in layouts_of(shape) if not layout.is_root]
    if layouts and any(o.cls and not o.has_fields and o.fits(data) for o in shape.options):
        return None

    def likeness(layout: Layout) -> tuple[int, ...]:
        found = {key: layout.by_key.get(key) or layout.by_old_name.get(key) for key in data}
        fits = [(field.shape, field.shape.fits(data[key])) for key, field in found.items() if field]
        is_tagged_so = all(it or not all(o.literals for o in its.options) for its, it in fits)
        return is_tagged_so, len(fits), sum(it for _, it in fits), -len(layout.fields)

    return layouts[0] if len(layouts) == 1 else max(layouts, key=likeness, default=None)
