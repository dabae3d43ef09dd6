"""Writing a value for a receiver that will validate it, and that may not have its classes."""

import json
from collections import deque
from contextlib import suppress
from enum import Enum
from typing import Any

from durable.values.encoding import hints
from durable.values.encoding.encode import Flat, Writer
from durable.values.encoding.shapes import ANY, Shape


class MessageWriter(Writer):
    def _instance(self, instance: Any, shape: Shape, depth: int) -> Flat:
        """What a class serializes in its own way, its validators expect to get in that form."""
        secrets = self._secrets
        data, note = super()._instance(instance, shape, depth)
        if self._secrets > secrets:  # its serializer may well reveal them
            return data, note
        if (adapter := hints.adapter_for(type(instance))) is None:
            return data, note
        with suppress(Exception):
            text = adapter.dump_json(instance, by_alias=True, round_trip=True, warnings="error")
            if (wire := json.loads(text)) == data or adapter.validate_json(text) != instance:
                return data, note
            plain, needs = self.write(wire, ANY, depth)
            if needs or type(wire) is not dict or type(note) is str or "root" in note:
                return plain, needs
            types = note.get("types", {})
            kept = {key: types[key] for key in types if key in wire and wire[key] == data[key]}
            return wire, note | {"types": kept}
        return data, note

    def _name(self, value: Any, shape: Shape) -> None:
        return None

    def _sequence(self, value: Any, shape: Shape, depth: int) -> Flat:
        return super()._sequence(list(value) if type(value) is deque else value, shape, depth)

    def _mapping(self, value: Any, shape: Shape, depth: int) -> Flat:
        return super()._mapping(dict(value), shape, depth)

    def _member(self, member: Enum, shape: Shape, depth: int) -> Flat:
        return self.write(member.value, ANY, depth)

    def _state(self, others: dict[str, Any], depth: int) -> tuple[Any, Any]:
        return None, None
