"""A program that uses what release 0.2.0 added. That release ran it, and this one goes on.

Changing a handler here means writing the database anew.
"""

import threading
from dataclasses import dataclass, field

from pydantic import BaseModel, SecretStr

from durable import Call, Durable, PermanentError, Retry
from durable.testing import Clock, drain
from tests.support.barriers import eventually

SECRET_KEY = "c2F2ZWQgZGF0YWJhc2VzIGhvbGQgbm8gc2VjcmV0cyE="
HOURLY = Retry(delay="1h")
QUEUES = ["default", "refunds", "lost"]


@dataclass
class Account:
    paid: list[str] = field(default_factory=list)
    token: SecretStr | None = None


class Login(BaseModel):
    user: str
    token: SecretStr


class Provider:
    """Records each request with its idempotency key. While it is down, some fail and some hang."""

    def __init__(self, is_up):
        self.requests, self.is_up = [], is_up
        self.hung, self.released = threading.Semaphore(0), threading.Event()

    def send(self, ctx, what, trouble=None):
        self.requests.append((str(ctx.execution_id), what, ctx.idempotency_key))
        if self.is_up or trouble is None:
            return what
        if trouble == "hangs":
            self.hung.release()
            self.released.wait()
            return what
        raise {"times out": TimeoutError, "refuses": PermanentError}[trouble](what)


def build(url, provider):
    app = Durable(url, secret_keys=[SECRET_KEY])
    accounts = app.entity("account", Account)
    gateway = app.limit("gateway", concurrency=1)

    def send(ctx, key, trouble=None, **options):
        what = f"{ctx.meta['name']}: {key}"
        return ctx.step(key, provider.send, ctx, what, trouble, **options)

    @app.task(queue="refunds")
    def refund(ctx, charge: str):
        trouble = "refuses" if ctx.meta["name"] in ("owed", "dismissed") else None
        ctx.step("refund", provider.send, ctx, f"refund of {charge}", trouble)

    @app.task
    def order(ctx, trouble=None):
        send(ctx, "charge", trouble, compensate=refund, retry=HOURLY)
        ctx.sleep("nap", "1h")
        return send(ctx, "ship")

    @app.task
    def redone(ctx):
        send(ctx, "quote")
        return send(ctx, "book", "refuses")

    @app.task
    def branches(ctx, troubles: list):
        name = ctx.meta["name"]
        calls = [
            Call(provider.send, ctx, f"{name}: {n}", trouble, compensate=refund, retry=HOURLY)
            for n, trouble in enumerate(troubles)
        ]
        return len(ctx.parallel("legs", calls))

    @app.task
    def item(ctx, number: int) -> int:
        send(ctx, f"item {number}", "times out" if number else None, retry=HOURLY)
        return number

    @app.task
    def mapping(ctx):
        return ctx.map("items", item, range(5), concurrency=2)

    @app.task
    def collecting(ctx):
        children = ctx.invoke_many("items", item, [1, 0], cancel_with_parent=True)
        return [send(ctx, f"got {number}") for _, number in ctx.as_completed("each", children)]

    @app.task
    def parent(ctx, trouble=None):
        return ctx.invoke_and_wait("child", order, trouble)

    @accounts.task
    def pay(ctx, trouble=None):
        ctx.state.paid.append(send(ctx, "pay", trouble, retry=HOURLY))
        ctx.state.token = ctx.state.token or SecretStr("in the state")
        return len(ctx.state.paid)

    @app.task
    def limited(ctx, trouble=None):
        return send(ctx, "call", trouble, limit=gateway)

    @app.task
    def streaming(ctx):
        def write(word, trouble):
            ctx.publish(f"{word} from {ctx.progress or 0}")
            ctx.set_progress(1)
            return provider.send(ctx, f"streaming: {word}", trouble)

        ctx.step("first", write, "first", None)
        ctx.step("second", write, "second", "times out", retry=HOURLY)

    @app.task
    def tally(ctx, total: int = 0):
        amount = ctx.wait_for_event("next", "sale")
        if amount is None:
            return total
        send(ctx, f"book {amount}", "times out" if amount == 7 else None, retry=HOURLY)
        ctx.continue_as_new(total + amount)

    @app.task
    def blocked(ctx):
        send(ctx, "charge", compensate=refund)
        ctx.sleep("nap", "1s" if provider.is_up else 1)
        return send(ctx, "ship")

    @app.task
    def secretive(ctx, login: Login):
        session = ctx.step("log in", lambda: SecretStr("in a step"), returns=SecretStr)
        ctx.sleep("nap", "1h")
        return [login.token.get_secret_value(), session.get_secret_value()]

    @app.task(cron="@daily")
    def nightly(ctx):
        what = f"nightly: {ctx.scheduled_for:%H:%M}"
        ctx.step("run", provider.send, ctx, what, "times out", retry=HOURLY)

    @app.task
    def report(ctx, name: str):
        what = f"{name}: {ctx.scheduled_for:%H:%M}"
        ctx.step("run", provider.send, ctx, what, "times out", retry=HOURLY)

    @app.task(on_event="signed up")
    def welcome(ctx, name: str):
        ctx.step("greet", provider.send, ctx, f"welcome: {name}", "times out", retry=HOURLY)

    return app


def named(app):
    """The executions that were invoked from outside, by the name in their meta."""
    every = app.list_executions(limit=1000)
    return {each.meta["name"]: each for each in every if each.meta and not each.parent_id}


def go_on(app):
    """What operators and time do next, once the provider is up. It ends before the next tick."""
    saved = named(app)
    app.resume_queue("default")
    app.resume_queue("lost")
    app.retry(saved["redone"])
    app.retry(*app.list_executions(parent=saved["owed"]))
    app.cancel(saved["cancelled in backoff"])
    app.emit("sale", None, to=saved["tally"])
    eventually(lambda: drain(app, queues=QUEUES) or not app.list_executions(status="running"))
    for _ in range(2):
        Clock(app).advance("61m")
        drain(app, queues=QUEUES)
