from contextlib import suppress
from dataclasses import dataclass
from itertools import count

import pytest
import sqlalchemy as sa

from durable import (
    Erased,
    ExecutionBusy,
    ExecutionFailed,
    ExecutionNotFound,
    InvalidValue,
    Invocation,
    NotErasable,
    NotRetryable,
    PermanentError,
    WaitTimeout,
    services,
)
from durable.services import scans
from durable.services.erasure import remove
from durable.services.executions.fence import Verdict
from durable.sql.contention import PATIENCE, retry_while_busy
from tests.support.catalogue import every_row, tables_with
from tests.support.interleaving import every_interleaving
from tests.support.invariants import broken_invariants

OF_THE_CODE = {"tasks", "workers", "leases", "triggers", "declarations", "event_retentions"}
OF_THE_CODE |= {"lease_counters"}


def data(engine):
    return {(table, row) for table, row in every_row(engine) if table not in OF_THE_CODE}


@dataclass
class Cart:
    owner: str = ""


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(scans, "STRETCH", 7)
    monkeypatch.setattr(remove, "BATCH", 2)


@pytest.fixture
def shop(app):
    """Its one workflow spreads a name as far as it can, and then fails."""

    @app.task
    def echo(ctx, name):
        return name

    @app.task
    def sleeper(ctx, name):
        ctx.sleep("long", "9d")

    @app.task(remove_on_complete="0s")
    def go_between(ctx, name):
        ctx.invoke("grandchild", echo, name)

    @app.task(on_event="joined")
    def welcome(ctx, event):
        ctx.emit("tell", "welcomed", event, dedupe_key=str(ctx.execution_id))

    @app.task(dead_letter=echo)
    def join(ctx, name):
        ctx.publish(name)
        ctx.step("note", lambda: ctx.set_progress(name))
        ctx.step("charge", lambda: name, compensate=echo)
        ctx.emit("tell", "joined", {"name": name})
        ctx.step("tell again", lambda: app.emit("noted", name, dedupe_key=name))
        ctx.wait_for_event("hello", "hello")
        ctx.invoke("throttled", echo, name, throttle="1d", dedupe_key=name)
        ctx.invoke_and_wait("between", go_between, name)
        with suppress(WaitTimeout):
            ctx.map("each", sleeper, [name] * 3, concurrency=1, timeout="0s")
        raise PermanentError(f"no room for {name}")

    def start(name, **options):
        handle = app.invoke(join, name, dedupe_key=name, group=name, **options)
        app.emit("hello", name, to=handle)
        return handle

    return start


@pytest.mark.parametrize("by_meta", [True, False])
def test_no_table_keeps_a_trace_and_a_neighbour_is_whole(
    app, engine, drain, shop, small_batches, by_meta
):
    shop("bob", meta={"user": 8})
    drain()
    neighbours = data(engine)
    ada = shop("ada!", meta={"user": 7})
    if by_meta:
        app.emit("joined", {"name": "ada!"}, meta={"user": "7", "more": 1})
    drain()
    assert tables_with(engine, "ada!") >= {
        *("executions", "steps", "events", "stream_items", "throttles", "map_items"),
    }
    added = [table for table, _ in data(engine) - neighbours]

    erased = app.erase(meta={"user": 7}) if by_meta else app.erase(ada)

    assert data(engine) == neighbours
    assert erased == Erased(
        *map(added.count, ("executions", "steps", "stream_items", "events")),
    )
    assert shop("ada!").created
    with pytest.raises(ExecutionNotFound):
        app.erase(ada)


def test_after_a_crash_at_any_commit_no_retry_runs_and_a_second_call_finishes(
    app, engine, drain, shop, small_batches, monkeypatch
):
    before = data(engine)
    ada = shop("ada!")
    drain()
    commit = remove._commit

    # Each try gets a commit further than the last, and finds only what the database still has.
    for allowed in count(1):
        left = iter(range(allowed))

        def crashing(*arguments, left=left):
            if next(left, None) is None:
                raise KeyboardInterrupt
            commit(*arguments)

        monkeypatch.setattr(remove, "_commit", crashing)
        try:
            app.erase(ada)
            break
        except KeyboardInterrupt:
            with pytest.raises((NotRetryable, ExecutionNotFound), match=r"superseded|not exist"):
                app.retry(ada)

    assert allowed > 5
    assert data(engine) - before <= {("queues", "(default,f)")}


def test_a_retry_that_comes_first_wins_and_keeps_its_tree(app, engine, drain, monkeypatch):
    @app.task
    def child(ctx, name):
        return name

    @app.task
    def parent(ctx, name):
        ctx.invoke_and_wait("child", child, name)
        raise PermanentError

    handle = app.invoke(parent, "ada!")
    drain()
    freeze = remove.freeze

    def retry_first(*arguments):
        app.retry(handle)
        freeze(*arguments)

    monkeypatch.setattr(remove, "freeze", retry_first)
    with pytest.raises(NotErasable, match=f'1 execution is open, such as "parent" {handle.id}'):
        app.erase(handle)
    assert len(app.list_executions()) == 2

    monkeypatch.setattr(remove, "freeze", freeze)
    app.cancel(handle)
    with engine.begin() as conn:  # and one that has not committed is never waited for for long
        app.retry(handle, session=conn)
        monkeypatch.setattr(remove, "retry_while_busy", impatiently)
        with pytest.raises(ExecutionBusy, match="erase again"):
            app.erase(handle)
    assert len(app.list_executions()) == 2


@pytest.mark.slow
def test_a_retry_at_any_point_has_the_whole_tree_or_is_refused(app, engine, puppeteer, monkeypatch):
    monkeypatch.setattr(remove, "BATCH", 1)

    def set_up():
        parent = puppeteer.running()
        child = parent.running_child()
        puppeteer.settle(child.completion())
        puppeteer.settle(parent.failure())
        retried = []

        def erase():
            with suppress(NotErasable):
                app.erase(parent.id)

        def retry():
            try:
                with suppress(NotRetryable, ExecutionNotFound), engine.begin() as conn:
                    services.retry(conn.execution_options(**{PATIENCE: 0}), parent.id)
                    retried.append(True)
            except ExecutionBusy:
                return Verdict.BUSY

        def check():
            left = {each.id for each in app.list_executions()} & {parent.id, child.id}
            assert len(left) == (2 if retried else 0)
            outcomes.add(bool(retried))

        return [erase], [retry], check

    outcomes = set()
    every_interleaving(engine, set_up, both_orders=False)
    assert outcomes == {True, False}


def impatiently(conn, attempt):
    return retry_while_busy(conn.execution_options(**{PATIENCE: 0}), attempt)


def test_outsiders_go_on_and_those_that_keep_a_result_are_named(app, engine, drain, clock):
    @app.task
    def lookup(ctx, name):
        ctx.sleep("wait", "1h" if name == "bob" else "0s")
        ctx.emit("tell", "found", name)
        return f"{name}\0"

    @app.task
    def everyone(ctx):
        people = [Invocation("ada!", meta={"user": 7}), "bob"]
        return ctx.wait_for_all("all", ctx.invoke_many("each", lookup, people))

    @app.task
    def reader(ctx, how):
        [ada] = app.list_executions(meta={"user": 7})
        if how == "event":
            ctx.wait_for_event("one", "found")
        else:
            ctx.wait_for_result("one", ada) if how == "one" else ctx.wait_for_all("all", [ada])

    parent, listener = app.invoke(everyone), app.invoke(reader, "event", delay="1m")
    readers = [listener, *app.invoke_many(reader, ["one", "all"], delay="1m")]
    drain()
    clock.advance("1m")
    drain()
    app.schedule("digest-7", lookup, "x", cron="0 0 1 1 *")
    app.schedule("digest", "other", {"user": 7}, cron="0 0 1 1 *")
    assert "subscriptions" in tables_with(engine, "ada!")

    erased = app.erase(meta={"user": 7})

    assert (erased.executions, erased.events) == (1, 1)
    keepers = sorted(each.id for each in (parent, *readers))
    assert (erased.kept_by, erased.schedules) == (keepers, ["digest"])
    assert tables_with(engine, "ada!") == {"steps", "subscriptions"}
    assert tables_with(engine, listener.id) == {"executions", "steps"}
    with engine.connect() as conn:
        assert broken_invariants(conn) == {}
    clock.advance("1h")
    drain()
    assert parent.result() == ["ada!\0", "bob\0"]


def test_a_map_that_has_yet_to_start_the_person_is_named(app, drain):
    @app.task
    def mail(ctx, name):
        ctx.sleep("long", "1d")

    @app.task
    def mailing(ctx):
        ctx.map("all", mail, ["bob", Invocation("ada\0", meta={"user": 7})], concurrency=1)

    handle = app.invoke(mailing)
    drain()

    assert app.erase(meta={"user": 7}) == Erased(kept_by=[handle.id])


def test_force_cancels_and_lets_compensations_finish(app, engine, drain, start_worker):
    refunds = []
    crm = app.limit("crm", rate=(1, "1d"))

    @app.task
    def refund(ctx, charge):
        refunds.append(ctx.invoke_and_wait("bank", bank, charge))

    @app.task
    def bank(ctx, charge):
        return charge

    @app.task
    def order(ctx, name):
        ctx.step("charge", lambda: name, compensate=refund, limit=crm.per(name))
        ctx.step("again", lambda: name, limit=crm.per(name))

    @app.task
    def waiter(ctx, target):
        ctx.wait_for_result("it", target)

    handle = app.invoke(order, "ada!", meta={"user": 7})
    outsider = app.invoke(waiter, str(handle))
    drain()
    before = data(engine)
    assert "limits" in tables_with(engine, "ada!")
    with pytest.raises(NotErasable, match="force"):
        app.erase(meta={"user": 7})
    assert data(engine) == before
    with pytest.raises(WaitTimeout, match=r'"refund".*may need a worker'):
        app.erase(meta={"user": 7}, force=True, timeout="0s")

    start_worker()
    erased = app.erase(meta={"user": 7}, force=True)

    assert (refunds, erased.executions, erased.kept_by) == (["ada!"], 3, [])
    assert tables_with(engine, "ada!") == set()
    with pytest.raises(ExecutionFailed, match="Cancelled: erased"):
        outsider.result("20s")


def test_force_waits_for_a_running_step_and_stops_at_a_failed_refund(
    app, engine, start_worker, gate, threads, caplog
):
    @app.task
    def refund(ctx, charge):
        raise PermanentError("the bank said no")

    @app.task
    def order(ctx, name):
        def charge():
            gate.pass_through()
            assert ctx.cancel_event.wait(20)
            return name

        ctx.step("charge", charge, compensate=refund)

    handle = app.invoke(order, "ada!")
    start_worker()
    gate.await_arrival()
    erasing = threads.submit(app.erase, handle, force=True)
    gate.open()

    with pytest.raises(NotErasable, match=r'compensation "refund" .* did not complete'):
        erasing.result()
    assert app.erase(handle).not_undone == ["refund"]
    assert "erased compensations that had not completed" in caplog.text
    assert tables_with(engine, "ada!") == set()


def test_an_entity_loses_its_state_its_calls_and_its_line(app, engine, drain):
    carts = app.entity("cart", Cart)

    @carts.task(remove_on_complete="0s")
    def claim(ctx, owner):
        ctx.state.owner = owner

    @carts.task
    def hold(ctx):
        ctx.sleep("long", "1d")
        return ctx.state.owner

    app.invoke(claim, "bob", entity_id="cart-ada!2", throttle="1d")
    drain()
    neighbours = data(engine)
    app.invoke(claim, "ada!", entity_id="cart-ada!", throttle="1d")
    app.invoke_many(hold, [None] * 3, entity_id="cart-ada!")
    drain()
    with pytest.raises(NotErasable, match="3 executions are open"):
        app.erase(carts, "cart-ada!")

    erased = app.erase(carts, "cart-ada!", force=True)

    assert erased == Erased(executions=3, steps=1, entities=1, open=3)
    assert data(engine) == neighbours
    app.invoke(claim, "new", entity_id="cart-ada!", throttle="1d")
    drain()
    assert app.get_state(carts, "cart-ada!") == Cart("new")


def test_a_call_that_arrives_meanwhile_keeps_the_state_that_it_found(app, drain, monkeypatch):
    carts = app.entity("cart", Cart)

    @carts.task
    def claim(ctx, owner):
        ctx.state.owner = owner

    app.invoke(claim, "ada!", entity_id=7)
    drain()
    remove_all = remove.remove

    def call_meanwhile(*arguments):
        app.invoke(claim, "late", entity_id=7)
        remove_all(*arguments)

    monkeypatch.setattr(remove, "remove", call_meanwhile)
    with pytest.raises(NotErasable):
        app.erase("cart", 7)
    assert app.get_state(carts, 7) == Cart("ada!")


def test_an_event_that_awaits_its_trigger_goes_with_its_firing(app, engine, drain):
    @app.task(on_event="joined")
    def welcome(ctx, name):
        pass

    drain()
    event = app.emit("joined", "ada!", meta={"user": 7})
    with engine.begin() as conn:
        firing = "INSERT INTO durable.firings VALUES ('gone', :id, '{}')"
        conn.execute(sa.text(firing), {"id": event})

    assert app.erase(meta={"user": 7}) == Erased(events=1)
    assert tables_with(engine, event, "ada!") == set()


def test_a_workflow_may_erase_in_a_step_but_not_itself(app, drain):
    @app.task
    def forget(ctx, how):
        if how == "body":
            return app.erase(meta={"user": 7})
        if how == "transaction":
            return ctx.transaction("erase", lambda session: app.erase(meta={"user": 7}))
        return ctx.step("erase", lambda: app.erase(meta={"user": how}, force=True))

    app.cancel(app.invoke("unknown", meta={"user": 7}))
    mistakes = {
        "inside a ctx.step": app.invoke(forget, "body"),
        "outside atomic": app.invoke(forget, "transaction"),
        "erase itself": app.invoke(forget, 8, meta={"user": 8}),
    }
    right = app.invoke(forget, 7)
    drain()

    assert right.result() == Erased(executions=1)
    for message, handle in mistakes.items():
        assert message in app.get_execution(handle).error


def test_a_careless_call_erases_nothing(app):
    carts = app.entity("cart", Cart)
    app.cancel(handle := app.invoke("task", meta={"user": None, "tags": [1], "org": {"id": 1}}))
    for arguments, options, message in [
        ((), {}, "takes one of"),
        ((), {"meta": {}}, "empty meta"),
        ((), {"meta": {"user": None}}, "names nobody"),
        ((), {"meta": {"user": " "}}, "names nobody"),
        (({"user": 7},), {}, "meta="),
        ((handle,), {"meta": {"user": 7}}, "takes one of"),
        ((carts,), {}, "which cart"),
        ((carts, None), {}, "which cart"),
        (("cart",), {}, "not an execution"),
    ]:
        with pytest.raises(InvalidValue, match=message):
            app.erase(*arguments, **options)
    for meta in ({"tags": []}, {"org": {}}, {"tags": [1], "user": "' OR true --"}):
        assert app.erase(meta=meta) == Erased()
    assert app.erase(meta={"org": {"id": 1}}) == Erased(executions=1)


@pytest.fixture
def carts(app):
    return app.entity("cart", Cart)


@pytest.mark.parametrize("by", ["meta", "execution", "entity"])
def test_what_one_person_started_for_another_stays_and_is_named(
    app, engine, drain, clock, carts, by
):
    bobs = {"meta": {"user": "bob"}}

    @carts.task
    def remind(ctx, owner):
        ctx.state.owner = owner

    @app.task(on_event="gifted")
    def thank(ctx, name):
        ctx.sleep("later", "1h")

    @app.task
    def refund(ctx, name):
        pass

    @app.task(dead_letter=refund)
    def deliver(ctx, name):
        ctx.step("charge", lambda: name, compensate=refund)
        ctx.emit("tell", "delayed", name)
        raise PermanentError

    @carts.task
    def give(ctx, name):
        ctx.invoke("timer", remind, "bob", entity_id="bob", delay="1h", **bobs)
        ctx.invoke("parcel", deliver, "bob", throttle="1d", dedupe_key="bob", **bobs)
        ctx.emit("tell", "gifted", "bob", **bobs)
        ctx.invoke("receipt", refund, name, meta={"more": 1})

    ann = app.invoke(give, "ann!", entity_id="ann", meta={"user": "ann"})
    drain()
    theirs = {each.task: each.id for each in app.list_executions(**bobs)}
    before = {row for row in data(engine) if row[0] != "steps" and '""bob""' in row[1]}
    subject = {"meta": (), "execution": (ann,), "entity": (carts, "ann")}[by]

    erased = app.erase(*subject, meta=None if subject else {"user": "ann"}, force=True)

    assert (erased.executions, erased.events, erased.open) == (2, 0, 0)
    assert erased.kept_by == sorted(theirs[task] for task in ("cart.remind", "deliver", "thank"))
    with engine.connect() as conn:
        gifted = conn.scalars(sa.text("SELECT id FROM durable.events WHERE name = 'gifted'")).all()
    assert erased.kept_events == gifted != []
    assert tables_with(engine, "ann!") == set()
    assert before <= data(engine)
    clock.advance("1h")
    drain()
    assert app.get_state(carts, "bob") == Cart("bob")


def test_a_call_to_another_persons_entity_stays_though_the_first_has_no_meta(app, drain, carts):
    teams = app.entity("team", Cart)

    @teams.task
    def tell(ctx):
        pass

    @carts.task
    def give(ctx, to=None):
        if to:
            ctx.invoke("same kind", give, entity_id=to, delay="1h")
            ctx.invoke("own meta", tell, entity_id="his", delay="1h", meta={"user": to})
            ctx.invoke("hers", tell, entity_id="hers", delay="1h")

    app.invoke(give, "bob", entity_id="ann")
    drain()

    erased = app.erase(carts, "ann", force=True)

    left = app.list_executions()
    assert {(each.entity_id, each.status) for each in left} == {
        ("bob", "pending"),
        ("his", "pending"),
    }
    assert erased.kept_by == sorted(each.id for each in left)


def test_force_does_not_cancel_another_persons_linked_child(app, drain):
    @app.task
    def credit(ctx):
        ctx.sleep("clearing", "1h")

    @app.task
    def transfer(ctx):
        ctx.invoke_and_wait("credit", credit, meta={"user": "bob"})

    handle = app.invoke(transfer, meta={"user": "ann"})
    drain()
    [bobs] = app.list_executions(task="credit")

    with pytest.raises(NotErasable, match=f'would cancel "credit" {bobs.id}'):
        app.erase(meta={"user": "ann"}, force=True)

    assert [each.status for each in app.list_executions()] == ["waiting"] * 2
    app.cancel(handle)
    assert app.erase(meta={"user": "ann"}).kept_by == [bobs.id]


def test_the_states_that_erased_calls_wrote_are_named(app, drain, carts):
    @carts.task
    def claim(ctx, owner):
        ctx.state.owner = owner
        if ctx.entity_id == "failed":
            raise PermanentError

    @carts.task(remove_on_complete="0s")
    def claim_unrecorded(ctx, owner):
        ctx.state.owner = owner

    @app.task
    def shop(ctx):
        ctx.invoke("claim", claim_unrecorded, "ann!", entity_id="pruned")

    for cart in ("own", "shared", "failed"):
        app.invoke(claim, "ann!", entity_id=cart, meta={"user": "ann"})
    for cart in ("shared", "bobs"):
        app.invoke(claim, "bob", entity_id=cart, meta={"user": "bob"})
    app.invoke(shop, meta={"user": "ann"})
    drain()
    assert app.list_executions(entity_id="pruned") == []

    states = app.erase(meta={"user": "ann"}).states

    assert states == [("cart", "own"), ("cart", "pruned"), ("cart", "shared")]
    assert app.erase(*states[0]) == Erased(entities=1)


def test_the_removal_of_a_state_is_on_disk_before_erase_returns(app, engine, drain, carts):
    @carts.task
    def claim(ctx):
        ctx.state.owner = "ada"

    app.invoke(claim, entity_id="ada")
    drain()
    with engine.begin() as conn:
        conn.exec_driver_sql("""
            CREATE FUNCTION durable.insist() RETURNS trigger LANGUAGE plpgsql AS $$
            BEGIN
                ASSERT current_setting('synchronous_commit') = 'on', 'a crash could undo this';
                RETURN OLD;
            END $$
        """)
        conn.exec_driver_sql("""
            CREATE TRIGGER insist BEFORE DELETE ON durable.entities
            FOR EACH ROW EXECUTE FUNCTION durable.insist()
        """)

    assert app.erase(carts, "ada").entities == 1
