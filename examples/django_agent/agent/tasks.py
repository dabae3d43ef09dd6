"""A conversation is an entity, and each message from the customer is one call to it."""

from contextlib import suppress
from dataclasses import dataclass, field

from durable import Context, EntityContext, Retry, WaitTimeout
from durable.integrations.django import app

from agent import llm, payments
from agent.models import Order

REMEMBERED = 100  # messages. The state is read and written whole, so it must not grow for ever.


@dataclass
class Conversation:
    messages: list[dict] = field(default_factory=list)


conversations = app.entity("conversation", Conversation)


@conversations.task(queue="agent")
def answer(ctx: EntityContext[Conversation], question: str) -> None:
    def remember(role: str, content: str) -> None:
        message = {"role": role, "content": content, "turn": str(ctx.execution_id)}
        ctx.state.messages = [*ctx.state.messages, message][-REMEMBERED:]

    def speak(key: str) -> llm.Reply:
        # Each token is published as it comes. A replay has the stored reply, and publishes nothing.
        reply = ctx.step(key, llm.complete, ctx.state.messages, ctx.publish)
        remember("assistant", reply.text)
        return reply

    remember("user", question)
    if (order_id := speak("reply").refund) is not None:
        remember("tool", ctx.invoke_and_wait("refund", refund, order_id))
        speak("outcome")


@app.task(queue="agent", retry=Retry(attempts=10, unless=(Order.DoesNotExist,)))
def refund(ctx: Context, order_id: int) -> str:
    """The model can only ask. A person decides, and the amount comes from the order."""
    try:
        ctx.transaction("ask", ask, order_id, compensate=withdraw)
    except Order.DoesNotExist:
        return f"There is no order {order_id} that can be refunded."
    with suppress(WaitTimeout):
        ctx.wait_for_event("decided", "refund.decided", match={"order": order_id}, timeout="15m")
    # The order's row has the last word, since a decision may come just as the time runs out.
    decision = ctx.transaction("close", close, order_id)
    if decision == "approved":
        ctx.step("pay", pay, ctx, order_id)
        ctx.transaction("paid", lambda _: Order.objects.filter(id=order_id).update(refund="paid"))
        return f"Order {order_id} has been refunded."
    if decision == "declined":
        return f"My colleague has declined to refund order {order_id}."
    return "Nobody is free to approve it. Please ask again later."


@app.task(queue="agent")
def withdraw(ctx: Context, order_id: int) -> None:
    ctx.transaction("close", close, order_id)


# A transaction's function is given a SQLAlchemy session first. Django's ORM has no need of it.
def ask(_, order_id: int) -> int:
    order = Order.objects.select_for_update().get(id=order_id, refund="none")
    order.refund = "asked"
    order.save()
    return order_id


def close(_, order_id: int) -> str:
    Order.objects.filter(id=order_id, refund="asked").update(refund="none")
    return Order.objects.get(id=order_id).refund


def pay(ctx: Context, order_id: int) -> None:
    payments.pay_back(Order.objects.get(id=order_id).cents, ctx.idempotency_key)
