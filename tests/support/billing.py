"""An entity whose calls charge."""

from dataclasses import dataclass, field
from uuid import UUID, uuid4

from durable import PermanentError


@dataclass
class Plan:
    seats: int = 1
    paid: list[int] = field(default_factory=list)
    token: UUID = field(default_factory=uuid4)


class Billing:
    """A renewal that charges and then fails, until the mail server is mended."""

    def __init__(self, app):
        self.charges, self.is_mended = [], False
        plans = app.entity("plan", Plan)

        def charge(state):
            self.charges.append(state.token)
            return 10 * state.seats

        def mail():
            if not self.is_mended:
                raise PermanentError("no mail")

        @plans.task
        def renew(ctx, refund=None):
            ctx.state.paid.append(ctx.step("charge", charge, ctx.state, compensate=refund))
            ctx.step("receipt", mail)

        @plans.task
        def add_seat(ctx):
            ctx.state.seats += 1
