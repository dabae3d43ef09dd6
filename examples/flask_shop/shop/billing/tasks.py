"""A subscription is an entity. Its calls are short, and whatever takes days happens outside it."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from dateutil.relativedelta import relativedelta
from sqlalchemy import update
from sqlalchemy.orm import Session

from durable import Context, EntityContext, Retry

from shop import payments
from shop.extensions import durable
from shop.models import Invoice

PRICES = {"basic": 900, "pro": 2900}  # cents a month
DUNNING = ["1d", "3d", "5d"]  # the pauses between tries of a declined card


@dataclass
class Card:
    token: str
    version: int  # the provider counts each customer's changes


@dataclass
class Subscription:
    plan: str | None = None
    started: datetime | None = None
    billed_from: datetime | None = None  # when the month that was billed last began
    credit: int = 0
    card: Card | None = None

    @property
    def renews_at(self) -> datetime | None:
        if not self.plan:
            return None
        months = round((self.billed_from - self.started) / timedelta(days=365.2425 / 12))
        return self.started + relativedelta(months=months + 1)


subscriptions = durable.entity("subscription", Subscription)


@subscriptions.task(queue="billing")
def choose_plan(ctx: EntityContext[Subscription], plan: str) -> Subscription:
    """Subscribes, or changes the plan and bills the difference for the rest of the month."""
    sub, now = ctx.state, ctx.now("now")
    before, sub.plan = sub.plan, plan
    if before is None:
        sub.started = now
        renew(ctx)
    else:
        month = sub.renews_at - sub.billed_from
        share_left = max((sub.renews_at - now) / month, 0)
        bill(ctx, now, f"{before} to {plan}", round((PRICES[plan] - PRICES[before]) * share_left))
    ctx.schedule("renewal", renew, every="1 month")  # if it is set already, its date stays
    return sub


@subscriptions.task(queue="billing")
def renew(ctx: EntityContext[Subscription]) -> None:
    sub = ctx.state
    sub.billed_from = ctx.scheduled_for or sub.started
    bill(ctx, sub.billed_from, sub.plan, PRICES[sub.plan])


@subscriptions.task(queue="billing")
def end(ctx: EntityContext[Subscription]) -> Subscription:
    ctx.state.plan = None
    ctx.unschedule("renewal")
    return ctx.state


@subscriptions.task(queue="billing")
def save_card(ctx: EntityContext[Subscription], token: str, version: int) -> None:
    """Its webhook may come before the customer subscribes, twice, or after a newer one."""
    if ctx.state.card is None or version > ctx.state.card.version:
        ctx.state.card = Card(token, version)


@durable.task(queue="billing", retry=Retry(attempts=20))
def collect(ctx: Context, invoice_id: int, customer: str, cents: int) -> None:
    """This is a plain task, so that a plan change never waits in line behind days of dunning."""
    for number, pause in enumerate([*DUNNING, None], start=1):
        try:
            # A new step has a new idempotency key. With the old one, a provider may decline again.
            ctx.step(f"charge {number}", charge_card, ctx, invoice_id, customer, cents)
        except payments.Declined:
            if pause:
                ctx.sleep(f"pause {number}", pause)
        else:
            return ctx.transaction("paid", close_invoice, invoice_id, "paid")
    ctx.transaction("give up", close_invoice, invoice_id, "unpaid")
    ctx.invoke("end", end, entity_id=customer)


def bill(ctx: EntityContext[Subscription], when: datetime, description: str, cents: int) -> None:
    """A negative amount becomes credit, which the next invoices use up."""
    owed = cents - ctx.state.credit
    ctx.state.credit = max(-owed, 0)
    if owed > 0:
        details = {"day": when.date(), "description": description, "cents": owed}
        ctx.transaction("invoice", open_invoice, ctx.entity_id, details)


def open_invoice(session: Session, customer: str, details: dict) -> None:
    session.add(invoice := Invoice(customer=customer, **details))
    session.flush()
    collect.invoke(invoice.id, customer, invoice.cents)  # it commits with the step


def charge_card(ctx: Context, invoice_id: int, customer: str, cents: int) -> str:
    # The call that opened the first invoice may not have saved the state yet.
    sub = durable.get_state(subscriptions, customer) or Subscription()
    card = sub.card and sub.card.token
    return payments.charge(f"invoice {invoice_id}", cents, ctx.idempotency_key, card)


def close_invoice(session: Session, invoice_id: int, status: str) -> None:
    session.execute(update(Invoice).filter_by(id=invoice_id).values(status=status))
