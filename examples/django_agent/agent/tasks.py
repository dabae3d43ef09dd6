"""A conversation is an entity, and each question from the customer is one call to it."""

from contextlib import suppress
from dataclasses import dataclass, field
from uuid import UUID

from django.conf import settings
from django.db.models import QuerySet
from openai import AsyncOpenAI
from pydantic_ai import Agent, ModelRequest, ModelResponse, RunContext, TextPart
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from durable import AsyncEntityContext, EntityContext, Retry, WaitTimeout
from durable.integrations.django import app
from durable.integrations.pydantic_ai import Durability, current_context

from agent import payments
from agent.models import Order

REMEMBERED = 50  # turns. The state is read and written whole, so it must not grow for ever.
APOLOGY = "Something went wrong. Please ask again."
OUTCOMES = {
    "paid": "Order {} has been refunded.",
    "declined": "My colleague has declined to refund order {}.",
    "none": "Nobody is free to approve it. Please ask again later.",
}

client = AsyncOpenAI(base_url=settings.MODEL_URL, api_key="none", max_retries=0)
model = OpenAIChatModel("mock", provider=OpenAIProvider(openai_client=client))
support = Agent(model, name="support", capabilities=[Durability()])


@dataclass
class Conversation:
    turns: list[dict] = field(default_factory=list)

    def remember(self, call_id: UUID, question: str, replies: list[str]) -> None:
        turn = {"id": str(call_id), "question": question, "replies": replies}
        self.turns = [*self.turns, turn][-REMEMBERED:]


conversations = app.entity("conversation", Conversation)


@conversations.task(queue="agent")
async def answer(ctx: AsyncEntityContext[Conversation], question: str) -> None:
    await ctx.transaction("begin", lambda _: question, compensate=wrap_up)
    history = []
    for turn in ctx.state.turns:
        history.append(ModelRequest.user_text_prompt(turn["question"]))
        history.append(ModelResponse([TextPart(" ".join(turn["replies"]))]))
    result = await support.run(question, message_history=history)
    replies = [it.text for it in result.new_messages() if it.kind == "response" and it.text]
    ctx.state.remember(ctx.execution_id, question, replies)


@conversations.task(queue="agent", retry=Retry(attempts=10))
def wrap_up(ctx: EntityContext[Conversation], question: str) -> str:
    """Has the last word in a turn that failed, timed out or was cancelled."""
    turn_id = app.get_execution(ctx.execution_id).parent_id
    reply = ctx.step("settle", settle, Order.objects.filter(turn_id=turn_id)) or APOLOGY
    ctx.state.remember(ctx.execution_id, question, [reply])
    return reply


@support.tool(durable=False)  # no step can wait, so it runs in the handler
async def ask_for_refund(run: RunContext, order_id: int) -> str:
    """Ask a colleague to refund an order."""
    ctx, call = current_context(), run.tool_call_id
    if not await ctx.transaction(f"ask {call}", ask, ctx.execution_id, order_id):
        return f"There is no order {order_id} that can be refunded."
    with suppress(WaitTimeout):
        await ctx.wait_for_event(call, "refund.decided", match={"order": order_id}, timeout="15m")
    order = Order.objects.filter(id=order_id, turn_id=ctx.execution_id)
    return await ctx.step(f"settle {call}", settle, order, retry=Retry(attempts=10))


# A transaction's function is given a SQLAlchemy session first. Django's ORM has no need of it.
def ask(_, turn_id: UUID, order_id: int) -> int:
    return Order.objects.filter(id=order_id, refund="none").update(refund="asked", turn_id=turn_id)


def settle(orders: QuerySet[Order]) -> str:
    """Pays what a person has approved, and withdraws what nobody has decided. Safe to repeat."""
    # The order's row has the last word, since a decision may come just as the time runs out.
    orders.filter(refund="asked").update(refund="none")
    for order in orders.filter(refund="approved"):
        payments.pay_back(order.cents, idempotency_key=f"refund {order.id}")
        orders.filter(id=order.id).update(refund="paid")
    return " ".join(OUTCOMES[order.refund].format(order.id) for order in orders.order_by("id"))
