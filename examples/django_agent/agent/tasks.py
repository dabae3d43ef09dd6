"""A conversation is an entity, and each question from the customer is one call to it."""

from contextlib import suppress
from dataclasses import dataclass, field

from django.conf import settings
from openai import AsyncOpenAI
from pydantic_ai import Agent, ModelRequest, ModelResponse, RunContext, TextPart
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from durable import AsyncEntityContext, Context, Retry, WaitTimeout
from durable.integrations.django import app
from durable.integrations.pydantic_ai import Durability, current_context

from agent import payments
from agent.models import Order

REMEMBERED = 50  # turns. The state is read and written whole, so it must not grow for ever.

client = AsyncOpenAI(base_url=settings.MODEL_URL, api_key="none", max_retries=0)
model = OpenAIChatModel("mock", provider=OpenAIProvider(openai_client=client))
support = Agent(model, name="support", capabilities=[Durability()])


@dataclass
class Conversation:
    turns: list[dict] = field(default_factory=list)


conversations = app.entity("conversation", Conversation)


@conversations.task(queue="agent")
async def answer(ctx: AsyncEntityContext[Conversation], question: str) -> None:
    history, replies = [], []
    for turn in ctx.state.turns:
        history.append(ModelRequest.user_text_prompt(turn["question"]))
        history.append(ModelResponse([TextPart(" ".join(turn["replies"]))]))
    try:
        result = await support.run(question, message_history=history, deps=replies)
        replies = [it.text for it in result.new_messages() if it.kind == "response" and it.text]
    except Exception:
        if not replies:
            raise
        ctx.logger.exception("The agent failed after a refund, so we give the outcome ourselves")
        ctx.publish(" ".join(replies))
    turn = {"id": str(ctx.execution_id), "question": question, "replies": replies}
    ctx.state.turns = [*ctx.state.turns, turn][-REMEMBERED:]


@support.tool(durable=False)  # no step can wait, so it runs in the handler
async def ask_for_refund(run: RunContext[list[str]], order_id: int) -> str:
    """Ask a colleague to refund an order."""
    key = f"refund {len(run.deps) + 1}"
    run.deps.append(await current_context().invoke_and_wait(key, refund, order_id))
    return run.deps[-1]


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
