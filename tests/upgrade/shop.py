"""One program, run by the release that wrote the saved database and then by this one.

It uses only what both have. Changing a handler here means writing the database anew.
"""

from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

from pydantic import BaseModel, Field

from durable import Durable, PermanentError, Retry, StepFailed


class Size(Enum):
    LARGE = "L"


@dataclass
class Line:
    size: Size
    price: Decimal


class Order(BaseModel):
    order_id: int = Field(alias="orderId")
    lines: list[Line]
    placed_at: datetime
    extra: Any = None


class Declined(PermanentError):
    def __init__(self, code, line):
        super().__init__(f"declined: {code}")
        self.code, self.line = code, line


class World:
    """What the steps have done, and whether the flaky ones work yet."""

    def __init__(self, is_up):
        self.calls, self.is_up = [], is_up
        self.hang = lambda: None

    def do(self, what, result=None):
        self.calls.append(what)
        return result

    def flaky(self, what, error):
        if not self.is_up:
            raise error
        return self.do(what, what)


def build(url, world):
    app = Durable(url)
    line = Line(Size.LARGE, Decimal("2.50"))

    @app.task(queue="refunds")
    def refund(ctx, charged: Line):
        ctx.step("refund", world.do, f"refund {charged.price}")

    @app.task
    def sleeping(ctx, order: Order):
        typed = ctx.step("typed", world.do, "typed", order.lines, returns=list[Line])
        plain = ctx.step("plain", world.do, "plain", {1: (UUID(int=7), b"\x00")})
        ctx.sleep("nap", "1h")
        return repr((order.order_id, order.placed_at.isoformat(), order.extra, typed, plain))

    @app.task
    def optional(ctx, limit: int | None = 100):
        return limit

    @app.task
    def caught(ctx):
        try:
            ctx.step("declined", world.flaky, "declined", Declined(51, line))
        except Declined as error:
            first = error.code, error.line
        try:
            ctx.step("broken", world.flaky, "broken", KeyError("card"), retry=Retry(attempts=1))
        except StepFailed as error:
            second = error.error_type
        ctx.sleep("nap", "1h")
        return repr((first, second))

    @app.task
    def backing_off(ctx):
        return ctx.step("call", world.flaky, "backed off", OSError(), retry=Retry(delay="1h"))

    @app.task
    def saga(ctx, ending):
        ctx.step("charge", world.do, "charge", line, returns=Line, compensate=refund)
        if ending == "fails":
            return ctx.step("ship", world.flaky, "ship", PermanentError("no stock"))
        if ending == "hangs":
            return ctx.step(
                "ship", lambda: world.hang() or world.do("ship after a crash", "shipped")
            )
        ctx.sleep("nap", "1h")
        return "kept"

    @app.task
    def child(ctx, nap) -> Line:
        ctx.sleep("nap", nap)
        return line

    @app.task
    def parent(ctx):
        first = ctx.invoke_and_wait("first", child, 0)
        both = ctx.invoke_many("both", child, [0, "1h"], cancel_with_parent=True)
        return [first, *ctx.wait_for_all("all", both)] == [line] * 3

    @app.task
    def listener(ctx):
        first = ctx.wait_for_event("first", "line", match={"size": "L"}, returns=Line)
        rest = [ctx.wait_for_event(f"next {n}", "line", match={"size": "L"}) for n in range(2)]
        return [str(first.price), *(str(each["price"]) for each in rest)]

    @app.task
    def racer(ctx):
        branches = {"yes": ctx.subscribe("yes", "approved"), "no": ctx.subscribe("no", "refused")}
        return ctx.wait_for_any("race", branches, timeout="1h").key

    @app.task(on_event="signed up")
    def welcome(ctx, name="stranger"):
        return name

    @app.task
    def misread(ctx):
        ctx.step("quote", world.do, "quote", "text")
        ctx.sleep("nap", "1s")
        return "read"

    return app
