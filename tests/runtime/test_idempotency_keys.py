"""An idempotency key names the work: a copy of the database gives it the same, and no other."""

import json
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from contextvars import copy_context
from uuid import UUID

import pytest
import sqlalchemy as sa
from cryptography.fernet import Fernet
from pydantic import SecretStr

from durable import Call, Durable, PermanentError, Retry, StepFailed
from durable.models import Execution, Step
from durable.testing import Clock
from durable.testing import drain as run_all
from durable.values.seeds import derived
from tests.support.barriers import PATIENCE, eventually

pytestmark = pytest.mark.both_drivers(slow=True)

SECRET_KEY = Fernet.generate_key().decode()


class Shop:
    """Each task notes its step's key, under what it was started for."""

    def __init__(self, url):
        self.app = app = Durable(url, secret_keys=[SECRET_KEY])
        self.keys = defaultdict(list)
        app.task(self.charge, name="charge")
        app.task(self.charge, name="on sale", on_event="sold")
        app.task(lambda ctx: self.charge(ctx, "cron"), name="daily", cron="0 3 * * *")
        app.task(self.order, name="order", dead_letter="charge")
        app.entity("till", dict).task(self.charge, name="ring")

    def charge(self, ctx, what):
        name = what if isinstance(what, str) else what["name"]
        ctx.step("charge", lambda: self.keys[name].append(ctx.idempotency_key))

    def order(self, ctx, name):
        def in_transaction(session):
            for _ in range(2):
                self.app.invoke("charge", "from a transaction")
                self.app.emit("sold", "sold in a transaction")

        ctx.sleep("until the copy", "1h")
        ctx.invoke("one", "charge", {"name": "child", "card": SecretStr("4242")})
        ctx.invoke("keyed", "charge", "keyed child", dedupe_key="k")
        ctx.invoke("call", "till.ring", "call", entity_id=7)
        ctx.invoke_many("many", "charge", ["twins", "twins"])
        ctx.invoke_and_wait("awaited", "charge", "awaited child")
        ctx.map("map", "charge", ["mapped", "mapped"], concurrency=1)
        ctx.emit("emit", "sold", "sold by a step")
        ctx.transaction("transaction", in_transaction)
        ctx.step("undone", str, "compensation", compensate="charge")
        raise PermanentError


@contextmanager
def shop_on(url):
    with closing((shop := Shop(url)).app):
        yield shop


@pytest.fixture
def copy_of(postgres):
    """Its database must have no connection left."""

    @contextmanager
    def copy_of(url):
        name = url.partition("?")[0].rpartition("/")[2]
        try:
            yield postgres.create_database(f"{name}_copy", name)
        finally:
            postgres.drop_database(f"{name}_copy")

    return copy_of


def keys_after_a_day(url):
    with shop_on(url) as shop:
        Clock(shop.app).advance("1d")
        run_all(shop.app)
        return {name: sorted(keys) for name, keys in shop.keys.items()}


def open_shop(url):
    with shop_on(url) as shop:
        shop.app.migrate()
        shop.app.invoke("order", "dead letter")
        shop.app.schedule("rent", "charge", "schedule", cron="0 4 * * *")
        run_all(shop.app)
        shop.app.emit("sold", "sold before the copy")


def test_a_copy_of_the_database_gives_all_that_it_starts_the_same_keys(empty_url, copy_of):
    open_shop(empty_url)
    with copy_of(empty_url) as copy:
        here, there = keys_after_a_day(empty_url), keys_after_a_day(copy)

    assert here == there
    every = [key for keys in here.values() for key in keys]
    assert len(set(every)) == len(every) == 18


def test_unrelated_databases_share_no_key(empty_url, copy_of):
    with copy_of(empty_url) as other:
        found = []
        for url in (empty_url, other):
            open_shop(url)
            found.append({key for keys in keys_after_a_day(url).values() for key in keys})
    assert (len(found[0]), found[0] & found[1]) == (18, set())


def test_other_work_in_the_same_place_gets_another_key(empty_url, copy_of):
    def build(url, amount):
        (app := Durable(url)).migrate()

        @app.task
        def charge(ctx, cents):
            ctx.step("charge", lambda: keys.append(ctx.idempotency_key))

        app.task(lambda ctx: ctx.invoke_and_wait("charge", charge, amount), name="order")
        return closing(app)

    keys = []
    with build(empty_url, 0) as app:
        app.invoke("order")
        app.invoke("charge", 0, dedupe_key="k")
    with copy_of(empty_url) as copy:
        for url, amount in [(empty_url, 100), (copy, 200)]:
            with build(url, amount) as app:
                app.invoke("charge", amount, dedupe_key="k", supersede=True)
                run_all(app)
    assert len(set(keys)) == 4


def test_what_is_meant_to_happen_again_gets_new_keys(url):
    with shop_on(url) as shop:
        app = shop.app

        @app.task(dead_letter="charge")
        def doomed(ctx, name):
            ctx.invoke_and_wait("pay", "charge", "child")
            raise PermanentError

        handle = app.invoke(doomed, "dead letter")
        app.schedule("rent", "charge", "by hand", cron="0 0 1 1 *")
        app.pause_schedule("rent")
        for from_step in (None, "pay", None):
            app.run_schedule("rent")
            run_all(app)
            app.retry(handle, from_step=from_step)

    distinct = {name: len(set(keys)) for name, keys in shop.keys.items() if name != "cron"}
    assert distinct == {"child": 2, "dead letter": 3, "by hand": 3}


def test_a_failed_branch_keeps_its_key_when_a_later_one_is_redone(app):
    keys = defaultdict(list)

    @app.task(retry=Retry(attempts=1))
    def job(ctx):
        def charge(who):
            keys[who].append(ctx.idempotency_key)
            return 1 / (who != "a" or len(keys[who]) > 2)

        ctx.parallel("all", {who: Call(charge, who) for who in "ab"})

    handle = app.invoke(job)
    run_all(app)
    for from_step in ("all/b", None):
        app.retry(handle, from_step=from_step)
        run_all(app)

    assert app.get_execution(handle).status == "completed"
    assert {who: (len(its), len(set(its))) for who, its in keys.items()} == {
        "a": (3, 1),
        "b": (2, 2),
    }


def on_a_thread(fn):
    """It lets no error out, as a bare thread does not."""
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(fn)
    return None if future.exception() else future.result()


def test_a_child_that_the_last_release_has_replaced_gets_new_keys(url, engine):
    """Its `retry` drops the step of a child that was undone, and counts nothing."""
    with shop_on(url) as shop:

        @shop.app.task
        def doomed(ctx):
            ctx.invoke_and_wait("pay", "charge", "child")
            raise PermanentError

        handle = shop.app.invoke(doomed)
        run_all(shop.app)
        shop.app.retry(handle)
        with engine.begin() as conn:
            conn.execute(sa.delete(Step).filter_by(key="pay"))
            conn.execute(sa.update(Execution).values(retries=0))
        run_all(shop.app)
    assert len(set(shop.keys["child"])) == 2


def test_a_seed_is_the_same_in_every_release():
    seed = derived(UUID(int=1), "pay", 0, None, payload='{"to": ["é", 1.5, null]}')

    assert str(seed) == "af46d906-314d-bb35-f8ea-523f2ff074a0"


def test_payloads_that_differ_only_in_who_gets_what_have_other_seeds():
    def seed(*cents):
        payouts = [{"to": who, "cents": each} for who, each in zip("ab", cents, strict=True)]
        return derived(UUID(int=1), payload=json.dumps(payouts))

    assert seed(100, 900) != seed(900, 100)


@pytest.mark.parametrize(
    "use",
    [
        lambda ctx: ctx.idempotency_key,
        lambda ctx: ctx.progress,
        lambda ctx: ctx.set_progress(1),
        lambda ctx: ctx.publish(1),
        lambda ctx: ctx.attempt,
    ],
)
def test_a_thread_that_a_branch_starts_is_never_taken_for_another_branchs(app, drain, use):
    both_are_open = threading.Barrier(2, timeout=PATIENCE)

    @app.task
    def job(ctx):
        def charge():
            both_are_open.wait()
            on_a_thread(lambda: use(ctx))
            both_are_open.wait()

        ctx.parallel("all", [charge, charge])

    handle = app.invoke(job)
    drain()

    execution = app.get_execution(handle)
    assert "cannot tell which step it belongs to" in execution.blocked_reason
    assert [step.key for step in execution.steps] == ["all"], "a branch lost its work"


def test_a_thread_gets_the_key_where_there_is_no_doubt(app):
    @app.task
    def job(ctx):
        def read():
            return ctx.idempotency_key

        def handed_on():
            context = copy_context()
            return read(), on_a_thread(lambda: context.run(read))

        lone = ctx.step("lone", lambda: (read(), on_a_thread(read)))
        return [lone, *ctx.parallel("all", [handed_on, handed_on])]

    handle = app.invoke(job)
    run_all(app)
    own, on_threads = zip(*handle.result(0), strict=True)
    assert (on_threads, len(set(own))) == (own, 3)


def test_a_thread_of_a_step_that_timed_out_does_not_get_the_next_steps_key(app, drain):
    next_is_open, has_read, keys = threading.Event(), threading.Event(), []

    @app.task(retry=Retry(attempts=1))
    def job(ctx):
        def slow():
            next_is_open.wait(PATIENCE)
            keys.append(on_a_thread(lambda: ctx.idempotency_key))
            has_read.set()

        with pytest.raises(StepFailed):
            ctx.step("card", slow, timeout="10ms")
        ctx.step("invoice", lambda: next_is_open.set() or has_read.wait(PATIENCE))

    app.invoke(job)
    drain()
    assert keys == [None]


def test_a_set_in_a_payload_gives_one_key_in_whatever_order_it_is_kept(empty_url, copy_of):
    keys = []
    for_each_copy = [{0, 8}, {8, 0}]
    assert list(for_each_copy[0]) != list(for_each_copy[1])

    def build(url, seats):
        (app := Durable(url)).migrate()
        app.task(lambda ctx, _: keys.append(ctx.step("key", lambda: ctx.idempotency_key)), name="a")
        app.task(lambda ctx: ctx.invoke_and_wait("book", "a", seats), name="order")
        return closing(app)

    with build(empty_url, None) as app:
        app.invoke("order")
    with copy_of(empty_url) as copy:
        for url, seats in zip((empty_url, copy), for_each_copy, strict=True):
            with build(url, seats) as app:
                run_all(app)
    assert keys == [keys[0]] * 2


def test_once_that_step_has_returned_a_thread_can_only_be_the_next_steps(app):
    @app.task(retry=Retry(attempts=1))
    def job(ctx):
        with pytest.raises(StepFailed):
            ctx.step("card", lambda: ctx.cancel_event.wait(PATIENCE), timeout="10ms")
        eventually(lambda: all(each.name != "durable-step" for each in threading.enumerate()))
        return ctx.step(
            "invoice", lambda: on_a_thread(lambda: ctx.idempotency_key) == ctx.idempotency_key
        )

    handle = app.invoke(job)
    run_all(app)
    assert handle.result(0) is True
