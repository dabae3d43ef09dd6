"""An entity's page, and what its calls show."""

from contextlib import closing
from dataclasses import dataclass, make_dataclass

from durable import Durable, Worker
from tests.support.billing import Billing


@dataclass
class Chat:
    turns: int = 0


def test_a_call_shows_its_output_and_leads_to_its_entity(app, operator, drain):
    chats = app.entity("chat", Chat)

    @chats.task
    def say(ctx, text):
        ctx.publish(f"<b>{text}")
        ctx.set_progress({"words": 1})
        if text == "wait":
            ctx.wait_for_event("approval", "approved")
        ctx.state.turns += 1

    _, waiting, _ = app.invoke_many(say, ["hi", "wait", "bye"], entity_id="a/b?c", deadline="1d")
    drain()

    call = operator.open(waiting)
    entity = operator.get(call.link("chat a/b?c"))

    for shown in ("Progress {'words': 1}", "handler '<b>wait'", "Deadline 20"):
        assert shown in call.text
    assert "'turns': 1" in entity.texts("pre")[0]
    assert entity.texts("td/span[@class='badge waiting']") == ["waiting"]
    assert "Line 2 open calls" in entity.text
    assert entity.text.partition("History")[2].count("chat.say") == 1
    assert len(operator.get("/executions", entity="chat", entity_id="a/b?c").rows) == 3
    assert operator.get("/entity", name="chat", id="nobody").status == 404


def test_a_call_is_retried_from_the_present_state(app, operator, drain):
    billing = Billing(app)
    renewal = app.invoke("plan.renew", entity_id="a")
    drain()
    assert operator.open(renewal).actions("Retry with the present state") == []
    app.invoke("plan.add_seat", entity_id="a")
    drain()
    billing.is_mended = True

    page = operator.open(renewal)
    assert page.actions("Retry execution") == []
    operator.post(*page.actions("Retry with the present state"))
    drain()

    assert (renewal.result(0), len(billing.charges)) == (None, 1)


def test_retrying_a_call_says_that_a_field_will_take_its_default(app, url, operator, drain):
    with closing(Durable(url)) as earlier:
        chats = earlier.entity("chat", make_dataclass("Chat", [("messages", int, 3)]))
        earlier.invoke(chats.task(lambda ctx: None, name="say"), entity_id="a")
        Worker(earlier).drain()
    say = app.entity("chat", Chat).task(lambda ctx: ctx.state.turns, name="say")
    call = app.invoke(say, entity_id="a")
    drain()

    page = operator.open(call)
    assert 'Was("messages")' in app.explain(call)
    assert "will take its default" in page.text
    operator.post(*page.actions("Retry execution"))
    drain()

    assert (call.result(0), app.get_state("chat", "a")) == (0, Chat(0))


def test_an_entity_shows_its_timers_and_the_schedules_do_not(app, operator, drain):
    @app.entity("chat", Chat).task
    def nudge(ctx):
        if not ctx.scheduled_for:
            ctx.schedule("<b>weekly", nudge, every="1w", jitter="5m")
            ctx.schedule("at once", nudge, delay=0)

    app.invoke(nudge, entity_id="a")
    drain()

    entity = operator.get("/entity", name="chat", id="a")
    assert "<b>weekly chat.nudge every 7 days, with up to 5m of jitter" in entity.text
    assert "Timer at once" in operator.open(app.list_executions()[0]).text
    assert "No schedules" in operator.get("/schedules").text
