"""An app built from a `Source`, whose handlers compare all that they read with what was written."""

import dataclasses
from inspect import Parameter, Signature
from itertools import count
from typing import Annotated

import pydantic

from durable import Durable, PermanentError, Was

NAP = "1h"
DECLINED = "declined"


class Books:
    """What has been written, by each field's identity. They outlast every release."""

    def __init__(self):
        self.values, self.states, self.losses = {}, {}, []
        self.serials, self.reads = count(1), 0
        self.is_open = True  # not while `check` tries code that may never be deployed

    def compare(self, what, written, fields, value):
        for field in fields if self.is_open else ():
            if field.identity in written:
                self.reads += 1
                if float(read := getattr(value, field.name)) != written[field.identity]:
                    self.losses.append(f"{what} has {field.name}={read!r}, not {written}")


def _make_class(name, fields, is_pydantic):
    members = {"serial": (int, 0)}
    for field in fields:
        hint = Annotated[field.type, *map(Was, field.was)] if field.was else field.type
        members[field.name] = (hint, field.type(0) if field.has_default else ...)
    if is_pydantic:
        return pydantic.create_model(name, **members)
    listed = [
        (key, hint) if default is ... else (key, hint, default)
        for key, (hint, default) in members.items()
    ]
    return dataclasses.make_dataclass(name, listed, kw_only=True)


class Release:
    def __init__(self, engine, source, books):
        self.app, self.source, self._books = Durable(engine), source, books
        self._classes = {
            name: _make_class(name, fields, source.is_pydantic)
            for name, fields in source.classes.items()
        }
        self.tasks = {}
        for part in source.tasks:
            if part != "deposit":
                self._declare(part, self.app)
        if source.entity:
            wallets = self.app.entity(source.entity, self._classes["Wallet"])
            if "deposit" in source.tasks:
                self._declare("deposit", wallets)

    def _declare(self, part, on):
        task, body = self.source.tasks[part], getattr(self, f"_{part}", lambda ctx: None)
        takes = "Receipt" if part == "refund" else "Order"

        def handler(ctx, payload=None):
            if payload is not None:
                self._read(takes, payload)
            elif task.parameter and ctx.meta.get("payload for") == part and self._books.is_open:
                self._books.losses.append(f"{part} was given no payload")
            return body(ctx)

        parameters = [Parameter("ctx", Parameter.POSITIONAL_OR_KEYWORD)]
        if task.parameter:
            default = None if task.is_optional else Parameter.empty
            parameters.append(Parameter(task.parameter, parameters[0].kind, default=default))
            handler.__annotations__[task.parameter] = self._classes[takes]
        if part == "quote":
            handler.__annotations__["return"] = self._classes["Price"]
        handler.__signature__ = Signature(parameters)
        self.tasks[part] = on.task(handler, name=task.name, queue=task.queue)

    def payload(self, part):
        """As the arguments that follow the task."""
        return [self._make("Order")] if self.source.tasks[part].parameter else []

    def _make(self, name):
        serial, fields = next(self._books.serials), self.source.classes[name]
        written = self._books.values[serial] = {it.identity: serial + it.identity for it in fields}
        given = {it.name: it.type(written[it.identity]) for it in fields}
        return self._classes[name](serial=serial, **given)

    def _read(self, name, value):
        self._books.compare(
            name, self._books.values[value.serial], self.source.classes[name], value
        )

    def read_states(self):
        for wallet, written in self._books.states.items():
            state = self.source.entity and self.app.get_state(self.source.entity, wallet)
            assert state, f"wallet {wallet} has been forgotten"
            self._books.compare(f"wallet {wallet}", written, self.source.classes["Wallet"], state)

    def _order(self, ctx):
        receipt, refund = self._classes["Receipt"], self.tasks.get("refund")
        charge = ctx.step("charge", self._make, "Receipt", returns=receipt, compensate=refund)
        self._read("Receipt", charge)
        ctx.sleep("nap", NAP)
        if quote := self.tasks.get("quote"):
            payloads = [next(iter(self.payload("quote")), None) for _ in range(3)]
            for result in ctx.map("quotes", quote, payloads, concurrency=1):
                self._read("Price", result)
        if ctx.meta.get(DECLINED):
            raise PermanentError(DECLINED)

    def _quote(self, ctx):
        ctx.sleep("nap", NAP)
        return self._make("Price")

    def _deposit(self, ctx):
        if ctx.meta.get("slow"):
            ctx.sleep("nap", NAP)
        written, fields = (
            self._books.states.setdefault(ctx.entity_id, {}),
            self.source.classes["Wallet"],
        )
        self._books.compare(f"wallet {ctx.entity_id}", written, fields, ctx.state)
        for field in fields:
            written[field.identity] = next(self._books.serials)
            setattr(ctx.state, field.name, field.type(written[field.identity]))
