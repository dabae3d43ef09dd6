"""A subscription is an entity. Its calls are short, and whatever takes days happens outside it."""

from calendar import monthrange
from dataclasses import dataclass
from datetime import datetime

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
    months_billed: int = 0
    credit: int = 0
    card: Card | None = None

    @property
    def renews_at(self) -> datetime | None:
        return add_months(self.started, self.months_billed) if self.plan else None


@dataclass
class Debt:
    invoice_id: int
    customer: str
    cents: int


subscriptions = durable.entity("subscription", Subscription)


@subscriptions.task(queue="billing")
def choose_plan(ctx: EntityContext[Subscription], plan: str) -> Subscription:
    """Subscribes, or changes the plan and bills the difference for the rest of the month."""
    sub, now = ctx.state, ctx.now("now")
    before, sub.plan = sub.plan, plan
    if before is None:
        sub.started, sub.months_billed = now, 0
        begin_month(ctx)
    else:
        month = sub.renews_at - add_months(sub.started, sub.months_billed - 1)
        share_left = max((sub.renews_at - now) / month, 0)
        bill(ctx, now, f"{before} to {plan}", round((PRICES[plan] - PRICES[before]) * share_left))
    return sub


@subscriptions.task(queue="billing")
def renew(ctx: EntityContext[Subscription], due: datetime) -> None:
    if due == ctx.state.renews_at:  # or this is the timer of a subscription that has ended
        begin_month(ctx)


@subscriptions.task(queue="billing")
def end(ctx: EntityContext[Subscription]) -> Subscription:
    ctx.state.plan = None
    return ctx.state


@subscriptions.task(queue="billing")
def save_card(ctx: EntityContext[Subscription], card: Card) -> None:
    """Its webhook may come before the customer subscribes, twice, or after a newer one."""
    if ctx.state.card is None or card.version > ctx.state.card.version:
        ctx.state.card = card


@durable.task(queue="billing", retry=Retry(attempts=20))
def collect(ctx: Context, debt: Debt) -> None:
    """This is a plain task, so that a plan change never waits in line behind days of dunning."""
    for number, pause in enumerate([*DUNNING, None], start=1):
        try:
            # A new step has a new idempotency key. With the old one, a provider may decline again.
            ctx.step(f"charge {number}", charge_card, ctx, debt)
        except payments.Declined:
            if pause:
                ctx.sleep(f"pause {number}", pause)
        else:
            return ctx.transaction("paid", close_invoice, debt.invoice_id, "paid")
    ctx.transaction("give up", close_invoice, debt.invoice_id, "unpaid")
    ctx.invoke("end", end, entity_id=debt.customer)


def begin_month(ctx: EntityContext[Subscription]) -> None:
    sub = ctx.state
    bill(ctx, sub.renews_at, sub.plan, PRICES[sub.plan])
    sub.months_billed += 1
    ctx.invoke("timer", renew, sub.renews_at, entity_id=ctx.entity_id, run_at=sub.renews_at)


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
    durable.invoke(collect, Debt(invoice.id, customer, invoice.cents))  # it commits with the step


def charge_card(ctx: Context, debt: Debt) -> str:
    # The call that opened the first invoice may not have saved the state yet.
    sub = durable.get_state(subscriptions, debt.customer) or Subscription()
    card = sub.card and sub.card.token
    return payments.charge(f"invoice {debt.invoice_id}", debt.cents, ctx.idempotency_key, card)


def close_invoice(session: Session, invoice_id: int, status: str) -> None:
    session.execute(update(Invoice).filter_by(id=invoice_id).values(status=status))


def add_months(moment: datetime, months: int) -> datetime:
    """From 31 January, one month leads to the end of February, and two to 31 March."""
    year, month = divmod(moment.year * 12 + moment.month - 1 + months, 12)
    last_day = monthrange(year, month + 1)[1]
    return moment.replace(year=year, month=month + 1, day=min(moment.day, last_day))
