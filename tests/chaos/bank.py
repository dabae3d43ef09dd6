"""The workload: transfers between accounts, each of which takes one of several routes.

The ledger has no unique key, so a step that took effect twice shows as two rows.
"""

import asyncio
import ctypes
import gc
import os
import random
import signal
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from inspect import isawaitable

import sqlalchemy as sa

from durable import Call, Durable, ExecutionFailed, PermanentError, Retry, WaitTimeout

ACCOUNTS, OPENING_BALANCE, BRANCHES = 200, 1_000_000, 4
AUDITS_AT_ONCE, STATEMENTS_AT_ONCE = 2, 1
CLEARINGS_AT_ONCE, QUOTES, QUOTE_PERIOD = 1, 4, 0.25
PARTS, PARTS_AT_ONCE, INSTALMENTS, TALLIES, MONTHS = 5, 2, 3, 3, 3
RENEWALS, BIDS = 3, 4
OLD, NEW = 1, 2  # the releases of the code
QUEUES = ["default", "letters"]  # of every worker. Only a supervised one can be made to hang
TRANSFERS = ("transfer", "async transfer")  # the tasks
SLUGGISH = "sluggish"  # the key of the step that outlasts its timeout
STORY = ["begins", "one", "two", "three", "ends"]

# How often each route is taken, and how it ends unless it is cancelled.
ROUTES = {
    "overrun": (2, "completed"),  # its child outlasts the task's timeout, then tries to commit
    "amended": (4, "completed"),  # it spans a deploy, and the new release has more steps
    "direct": (10, "completed"),
    "screened": (25, "completed"),  # gathers children, which are removed as it ends
    "approved": (10, "completed"),  # waits for an event
    "unanswered": (5, "failed"),  # its wait times out
    "impatient": (5, "completed"),  # its child is cancelled by a timeout
    "declined": (5, "failed"),  # fails with two steps to compensate
    "flaky": (5, "completed"),  # a transaction writes, then raises
    "held": (5, "cancelled"),  # waits on a linked child until it is cancelled
    "audited": (10, "completed"),  # its child has a limit
    "reported": (10, "completed"),  # its child has a limit for each branch
    "split": (6, "completed"),  # branches take effect, and one is tried twice
    "split and declined": (4, "failed"),  # branches take effect, and one fails
    "sluggish": (2, "completed"),  # a step takes effect, then outlasts its timeout
    "mapped": (4, "completed"),  # its children run a few at a time
    "raced": (4, "completed"),  # it takes its children as they end
    "overdue": (3, "completed"),  # its child misses a deadline
    "in instalments": (4, "completed"),  # its child continues as new
    "quoted": (6, "completed"),  # its steps share a rate, and a concurrency
    "tallied": (6, "completed"),  # it sends calls to its branch's entity
    "subscribed": (4, "completed"),  # an entity's timer ticks, until its last tick removes it
    "narrated": (4, "completed"),  # it publishes, also in a step that is tried twice
    "mended": (3, "completed"),  # its child fails, until an operator retries it
    "unhurried": (4, "completed"),  # one run has several slow steps, for a failover to split
}
# These have an async handler, which debits and credits in async transactions.
ASYNC_ROUTES = {
    "gathered": (5, "completed"),  # steps that overlap take effect, and one is tried twice
    "gathered and declined": (4, "failed"),  # one of them fails, and cuts off its task group
    "auctioned": (6, "completed"),  # it books bids in the order in which they come
    "delegated": (4, "completed"),  # it starts async children, and one waits for its event
    "tallied by a coroutine": (4, "completed"),  # it sends calls to an async task of the entity
    "quoted at once": (3, "completed"),  # steps that overlap share a rate, and a concurrency
}
ROUTES |= ASYNC_ROUTES

metadata = sa.MetaData()
accounts = sa.Table(
    "accounts",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("balance", sa.BigInteger),
)
ledger = sa.Table(
    "ledger",
    metadata,
    sa.Column("number", sa.Integer, index=True),
    sa.Column("leg", sa.Text),
    sa.Column("account", sa.Integer),
    sa.Column("amount", sa.Integer),
    sa.Column("began", sa.Double),
    sa.Column("ended", sa.Double),
)
_RECORD = sa.insert(ledger)
_ADJUST = (
    sa.update(accounts)
    .where(accounts.c.id == sa.bindparam("account"))
    .values(balance=accounts.c.balance + sa.bindparam("amount"))
)


@dataclass(frozen=True)
class Transfer:
    number: int
    route: str
    source: int
    target: int
    amount: int
    cell: int
    screenings: int  # how many children it gathers, if its route is that one

    @property
    def task(self):
        return "async transfer" if self.route in ASYNC_ROUTES else "transfer"

    @property
    def branch(self):
        return f"branch-{self.source % BRANCHES}"


@dataclass
class Tally:
    entries: list[list[int]] = field(default_factory=list)  # a transfer's number, and which call


@dataclass
class Plan:
    ticks: list[float] = field(default_factory=list)


class Declined(PermanentError):
    pass


def open_accounts(engine):
    with engine.begin() as conn:
        metadata.create_all(conn)
        rows = [{"id": number, "balance": OPENING_BALANCE} for number in range(ACCOUNTS)]
        conn.execute(sa.insert(accounts), rows)


def post(session, number, leg, account=None, amount=0, takes=0):
    began = time.time()
    if amount:
        session.execute(_ADJUST, {"account": account, "amount": amount})
    time.sleep(takes)
    entry = {"number": number, "leg": leg, "account": account, "amount": amount}
    session.execute(_RECORD, entry | {"began": began, "ended": time.time()})
    return {"number": number, "leg": leg, "account": account, "amount": amount}


async def post_async(session, number, leg, account=None, amount=0, takes=0):
    began = time.time()
    if amount:
        await session.execute(_ADJUST, {"account": account, "amount": amount})
    await asyncio.sleep(takes)
    entry = {"number": number, "leg": leg, "account": account, "amount": amount}
    await session.execute(_RECORD, entry | {"began": began, "ended": time.time()})
    return entry


def has_entry(session, number, leg):
    return session.scalar(
        sa.select(sa.exists().where(ledger.c.number == number, ledger.c.leg == leg))
    )


def _hold_the_interpreter():
    """As a C function does that never returns."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    threading.Timer(0.1, gc.collect).start()  # without a GIL, this is what stops the other threads
    ctypes.PyDLL(None).sleep(600)


def build(url, journal, release=NEW):
    # As under an old snapshot. The rehearsal runs this on a durable that has no such module.
    if release == OLD and (floors := sys.modules.get("durable.runtime.worker.floors")):
        floors._WORTH = -1
    app = Durable(url)
    soon = Retry(attempts=100, delay="20ms", factor=1)

    quotes = app.limit("quotes", rate=(QUOTES, timedelta(seconds=QUOTE_PERIOD)))
    clearing = app.limit("clearing", concurrency=CLEARINGS_AT_ONCE)
    branches, plans = app.entity("branch", Tally), app.entity("plan", Plan)

    def noted(ctx, call, key, fn, *args, **options):
        """Make a step, and note when it was asked for, whether it ran, and when it returned."""
        asked_at, ran = time.time(), []

        def run(*given):
            journal.note("ran", ctx.execution_id, key, asked_at, time.time())
            ran.append(True)
            return fn(*given)

        result = call(key, run, *args, **options)
        if ran:
            journal.note("returned", ctx.execution_id, key, asked_at, time.time())
        return result

    def side_by_side(ctx, key, calls):
        """The same for branches. Each call is a function and its options."""
        asked_at, ran = time.time(), set()

        def run(fn, branch):
            journal.note("ran", ctx.execution_id, branch, asked_at, time.time())
            ran.add(branch)
            return fn(ctx, branch, asked_at)

        each = [Call(run, fn, f"{key}/{n}", **it) for n, (fn, it) in enumerate(calls)]
        ctx.parallel(key, each, concurrency=3)
        for branch in ran:
            journal.note("returned", ctx.execution_id, branch, asked_at, time.time())

    def hold(ctx, key, *_):
        """An effect outside the database, which its idempotency key keeps from being repeated."""
        journal.note("held", ctx.execution_id, key, ctx.idempotency_key)
        if key == SLUGGISH and ctx.attempt == 1:
            ctx.cancel_event.wait(5)
        return ctx.idempotency_key

    def stumble(ctx, *_):
        if ctx.attempt == 1:
            raise ConnectionError("the card network is away")

    def decline(ctx, *_):
        raise Declined

    def quote(ctx, key, asked_at):
        journal.note("quoted", ctx.execution_id, asked_at, time.time())
        if key.endswith("0"):
            stumble(ctx)

    def narrate(ctx):
        for word in STORY[1:-1]:
            ctx.publish(word)
            time.sleep(0.05)
            if word == "two":
                stumble(ctx)

    def book(ctx, number, leg, *details, **options):
        return noted(ctx, ctx.transaction, leg, post, number, leg, *details, **options)

    @app.task(retry=soon)
    def undo(ctx, entry):
        book(ctx, entry["number"], f"undo {entry['leg']}", entry["account"], -entry["amount"])

    @app.task(queue="letters", retry=soon)
    def mourn(ctx, order: Transfer):
        book(ctx, order.number, "dead letter")

    @app.task(retry=soon, remove_on_complete=0)
    def screen(ctx, question):
        return noted(ctx, ctx.step, "screen", lambda: question * 7)

    @app.task(retry=soon, remove_on_complete=0)
    def receipt(ctx, number):
        book(ctx, number, "receipt")

    @app.task(retry=soon)
    def linger(ctx):
        ctx.sleep("a day", "1d")

    @app.task(retry=soon, concurrency=AUDITS_AT_ONCE)
    def audit(ctx, number):
        book(ctx, number, "audit", None, 0, 0.005)

    @app.task(retry=soon, group_concurrency=STATEMENTS_AT_ONCE)
    def statement(ctx, number):
        book(ctx, number, "statement", None, 0, 0.005)

    @app.task(retry=soon, timeout="500ms")
    def dawdle(ctx, number):
        def post_late(session):
            give_up = time.monotonic() + 5
            while (
                is_first and time.monotonic() < give_up and not has_entry(session, number, "late")
            ):
                time.sleep(0.1)  # until the retry has overtaken this run
            post(session, number, "late")

        is_first = ctx.attempt == 1
        noted(ctx, ctx.transaction, "late", post_late)

    @app.task(retry=soon)
    def let_go(ctx, hold_key):
        asked_at = time.time()
        ctx.step("let go", lambda: journal.note("released", hold_key, asked_at, time.time()))

    @app.task(retry=soon)
    def part(ctx, number: int, nth: int):
        return book(ctx, number, f"part {nth}", None, 0, 0.005)["leg"]

    @app.task(retry=soon)
    def waive(ctx, entry):
        book(ctx, entry["number"], "fee waived")

    @app.task(retry=soon)
    def expire(ctx, number):
        book(ctx, number, "fee", compensate=waive)
        ctx.sleep("a day", "1d")

    @app.task(retry=soon)
    def instalments(ctx, number: int, paid: int = 0):
        book(ctx, number, f"instalment {paid}")
        if paid + 1 < INSTALMENTS:
            ctx.continue_as_new(instalments.bind(number, paid=paid + 1))

    @branches.task(retry=soon)
    def tally(ctx, number: int, nth: int):
        ctx.state.entries.append([number, nth])
        book(ctx, number, f"tally {nth}", None, 0, 0.005)
        ctx.sleep("keep the turn", "5ms")

    @plans.task(retry=soon)
    def subscribe(ctx):
        if len(ctx.state.ticks) < RENEWALS:
            ctx.schedule("renewal", renew, every="1s")

    @plans.task(retry=soon)
    def renew(ctx):
        book(ctx, int(ctx.entity_id), f"renewal {len(ctx.state.ticks)}")
        ctx.state.ticks.append(ctx.scheduled_for.timestamp())
        if len(ctx.state.ticks) == RENEWALS:
            ctx.sleep("let the next tick join the line", "1100ms")
            ctx.unschedule("renewal")

    @app.task(retry=soon)
    def payout(ctx, number):
        def pay(session):
            if not has_entry(session, number, "mended"):
                raise Declined(number)
            post(session, number, "paid")

        book(ctx, number, "reserved")
        noted(ctx, ctx.transaction, "paid", pay)

    @app.task(queue="supervised", retry=soon)
    def hang(ctx):
        def lock_an_account(session):
            session.execute(_ADJUST, {"account": 0, "amount": 0})
            with suppress(FileExistsError):
                journal.path.with_name(f"hung-{ctx.execution_id}").touch(exist_ok=False)
                journal.note("hung", os.getpid())
                _hold_the_interpreter()

        noted(ctx, ctx.transaction, "hang", lock_an_account)

    def bill(ctx, number):
        for month in range(MONTHS):
            if release == NEW and ctx.patched("levy"):
                book(ctx, number, f"levy {month}")
            book(ctx, number, f"bill {month}")
            if month:
                ctx.sleep(f"month {month}", "200ms")
            else:
                ctx.wait_for_event("approval", "approved", match={"number": number})

    def post_at_second_try(session, ctx, number):
        post(session, number, "second try")
        if ctx.attempt == 1:
            raise ConnectionError("the clearing house is away")

    def race(ctx):
        children = ctx.invoke_many("screen", screen, range(4), cancel_with_parent=True)
        answers = []
        for _, answer in ctx.as_completed("each", children):
            answers.append(ctx.step(f"answer {len(answers)}", int, answer))
            if answers[-1] != answer:
                raise PermanentError("a replay took the children in another order")
        if sorted(answers) != [0, 7, 14, 21]:
            raise PermanentError("a child's result went astray")

    def take_route(ctx, order):
        match order.route:
            case "screened":
                questions = [order.number + index for index in range(order.screenings)]
                children = ctx.invoke_many("screen", screen, questions, cancel_with_parent=True)
                if ctx.wait_for_all("screened", children) != [each * 7 for each in questions]:
                    raise PermanentError("a child's result went astray")
            case "approved":
                ctx.wait_for_event("approval", "approved", match={"number": order.number})
            case "unanswered":
                ctx.wait_for_event("answer", "answered", timeout="100ms")
            case "impatient":
                try:
                    ctx.invoke_and_wait("linger", linger, timeout="100ms")
                except WaitTimeout:
                    ctx.sleep("breathe", "20ms")
            case "declined":
                raise Declined(order.number)
            case "flaky":
                noted(ctx, ctx.transaction, "clear", post_at_second_try, ctx, order.number)
            case "held":
                ctx.invoke_and_wait("linger", linger)
            case "audited":
                ctx.invoke_and_wait("audit", audit, order.number)
            case "reported":
                ctx.invoke_and_wait("statement", statement, order.number, group=order.branch)
            case "overrun":
                ctx.invoke_and_wait("dawdle", dawdle, order.number)
            case "split" | "split and declined":
                holds = [(hold, {"compensate": let_go})] * 2
                odd_one = stumble if order.route == "split" else decline
                side_by_side(ctx, "split", [*holds, (odd_one, {}), *holds])
            case "sluggish":
                options = {"timeout": "300ms", "compensate": let_go}
                noted(ctx, ctx.step, SLUGGISH, hold, ctx, SLUGGISH, **options)
            case "mapped":
                parts = [part.bind(order.number, n) for n in range(PARTS)]
                legs = ctx.map("parts", parts, concurrency=PARTS_AT_ONCE)
                if legs != [f"part {n}" for n in range(PARTS)]:
                    raise PermanentError("a child's result went astray")
            case "raced":
                race(ctx)
            case "overdue":
                with suppress(ExecutionFailed):
                    ctx.invoke_and_wait("expire", expire, order.number, deadline="500ms")
            case "in instalments":
                ctx.invoke_and_wait("instalments", instalments.bind(order.number))
            case "quoted":
                side_by_side(ctx, "quotes", [(quote, {"limit": quotes})] * 3)
                book(ctx, order.number, "clearing", None, 0, 0.02, limit=clearing)
            case "tallied":
                calls = [tally.bind(order.number, n) for n in range(TALLIES)]
                sent = ctx.invoke_many("tally", tally, calls, entity_id=order.branch)
                ctx.wait_for_all("tallied", sent)
            case "subscribed":
                twice = ctx.invoke_many("subscribe", subscribe, [None] * 2, entity_id=order.number)
                ctx.wait_for_all("subscribed", twice)
            case "narrated":
                ctx.publish(STORY[0])
                noted(ctx, ctx.step, "narrate", narrate, ctx)
                ctx.publish(STORY[-1])
                ctx.sleep("breathe", "20ms")
            case "amended":
                bill(ctx, order.number)
            case "mended":
                ctx.invoke("payout", payout, order.number)
            case "unhurried":
                for n in range(PARTS):
                    book(ctx, order.number, f"errand {n}")
                    time.sleep(0.1)

    @app.task(retry=soon, dead_letter=mourn)
    def transfer(ctx, order: Transfer):
        book(ctx, order.number, "debit", order.source, -order.amount, compensate=undo)
        book(ctx, order.number, "credit", order.target, order.amount, compensate=undo)
        take_route(ctx, order)
        ctx.invoke("receipt", receipt, order.number)

    async def noted_async(ctx, call, key, fn, *args, **options):
        asked_at, ran = time.time(), []

        async def run(*given):
            journal.note("ran", ctx.execution_id, key, asked_at, time.time())
            ran.append(True)
            return await result if isawaitable(result := fn(*given)) else result

        result = await call(key, run, *args, **options)
        if ran:
            journal.note("returned", ctx.execution_id, key, asked_at, time.time())
        return result

    def book_async(ctx, number, leg, *details, **options):
        return noted_async(ctx, ctx.transaction, leg, post_async, number, leg, *details, **options)

    async def after_a_while(fn, *args):
        await asyncio.sleep(random.uniform(0, 0.1))
        return fn(*args)

    def overlap(ctx, key, fn, **options):
        return noted_async(ctx, ctx.step, key, after_a_while, fn, ctx, key, time.time(), **options)

    @app.task(retry=soon)
    async def courier(ctx, number: int, nth: int):
        if nth:
            await ctx.wait_for_event("go", "dispatched", match={"number": number})
        return (await book_async(ctx, number, f"delivery {nth}"))["leg"]

    @branches.task(retry=soon)
    async def tally_async(ctx, number: int, nth: int):
        async def enter():
            await ctx.step("look", asyncio.sleep, 0.002)
            ctx.state.entries.append([number, nth])

        await asyncio.gather(book_async(ctx, number, f"tally {nth}", None, 0, 0.005), enter())
        await ctx.sleep("keep the turn", "5ms")

    async def auction(ctx, number):
        """A replay in another order would book a bid twice, under two ranks."""
        bids = [overlap(ctx, f"bid {n}", lambda _, key, __: key) for n in range(BIDS)]
        for rank, bid in enumerate(asyncio.as_completed(bids)):
            await book_async(ctx, number, f"rank {rank} for {await bid}")
        await ctx.sleep("breathe", "20ms")

    async def delegate(ctx, number):
        # Linked, or a cancel just before the emit would leave one waiting for ever.
        children = await asyncio.gather(
            *(
                ctx.invoke(f"courier {n}", courier.bind(number, n), cancel_with_parent=True)
                for n in range(2)
            )
        )
        await asyncio.gather(
            ctx.emit("dispatch", "dispatched", {"number": number}, to=children[1]),
            book_async(ctx, number, "dispatch note"),
        )
        if await ctx.wait_for_all("delivered", children) != ["delivery 0", "delivery 1"]:
            raise PermanentError("a child's result went astray")

    async def take_async_route(ctx, order):
        def holds():
            return [overlap(ctx, f"hold {n}", hold, compensate=let_go) for n in range(3)]

        match order.route:
            case "gathered":
                await asyncio.gather(*holds(), overlap(ctx, "stumble", stumble))
            case "gathered and declined":
                async with asyncio.TaskGroup() as group:
                    for each in (*holds(), overlap(ctx, "decline", decline)):
                        group.create_task(each)
            case "auctioned":
                await auction(ctx, order.number)
            case "delegated":
                await delegate(ctx, order.number)
            case "tallied by a coroutine":
                calls = [tally_async.bind(order.number, n) for n in range(TALLIES)]
                sent = await ctx.invoke_many("tally", tally_async, calls, entity_id=order.branch)
                await ctx.wait_for_all("tallied", sent)
            case "quoted at once":
                await asyncio.gather(
                    *(overlap(ctx, f"quote {n}", quote, limit=quotes) for n in range(3)),
                    book_async(ctx, order.number, "clearing", None, 0, 0.02, limit=clearing),
                )

    @app.task(name="async transfer", retry=soon, dead_letter=mourn)
    async def transfer_async(ctx, order: Transfer):
        await book_async(ctx, order.number, "debit", order.source, -order.amount, compensate=undo)
        await book_async(ctx, order.number, "credit", order.target, order.amount, compensate=undo)
        await take_async_route(ctx, order)
        await ctx.invoke("receipt", receipt, order.number)

    return app


def build_unfenced(url, journal, release=NEW):
    """Any claim may save a step, even over a gap in its history. The checker must object."""
    from durable.services.executions import fence
    from durable.services.steps import save
    from durable.services.workers import rescue

    fence.owns = lambda row, claim: row.c.id == claim.c.id
    fence.has_its_steps = lambda claim: sa.true()
    rescue.end_holders = lambda conn, locks: None
    save._SAVE = save._save()
    return build(url, journal, release)
