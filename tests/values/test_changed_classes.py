"""Deploys and rollbacks that add, drop and rename the fields of what is stored."""

from collections import Counter, defaultdict
from contextlib import ExitStack, closing
from copy import deepcopy
from dataclasses import dataclass, make_dataclass, replace
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Annotated, Any, NamedTuple
from uuid import UUID

import pydantic
import pytest
import sqlalchemy as sa
from cryptography.fernet import Fernet
from pydantic import AfterValidator, BaseModel, Field, SecretStr

from durable import ConfigurationError, Durable, InvalidValue, PermanentError, Was, Worker
from durable.runtime.replay.app_calls import digest_of
from durable.values.codec import codec_for
from durable.values.failures import dump_failure, load_failure
from tests.values.classes import (
    KINDS,
    as_dataclass,
    as_model,
    as_open_model,
    as_typed_dict,
    get,
    put,
)

KEY = Fernet.generate_key()


@pytest.fixture
def release(url):
    with ExitStack() as apps:
        yield lambda: apps.enter_context(closing(Durable(url, secret_keys=KEY)))


class Wallets:
    """A release that has one entity, whose one task does whatever the test says."""

    def __init__(self, app, cls):
        self.app, self.entity = app, app.entity("wallet", cls)
        self.task = self.entity.task(lambda ctx: self.handler(ctx), name="call")

    def call(self, handler=lambda ctx: None):
        self.handler = handler
        handle = self.app.invoke(self.task, entity_id="w")
        Worker(self.app).drain()
        return self.app.get_execution(handle)

    def set(self, **fields):
        return self.call(lambda ctx: [put(ctx.state, *each) for each in fields.items()] and None)

    def become(self, state):
        return self.call(lambda ctx: setattr(ctx, "state", state))

    @property
    def state(self):
        return self.app.get_state(self.entity, "w")


@pytest.fixture
def wallets(release):
    return lambda cls: Wallets(release(), cls)


def stored_state(engine):
    with engine.connect() as conn:
        return conn.scalar(sa.text("SELECT state::text FROM durable.entities"))


def store_state(engine, text):
    with engine.begin() as conn:
        conn.execute(sa.text("UPDATE durable.entities SET state = CAST(:it AS json)"), {"it": text})


@pytest.mark.parametrize("kind", KINDS)
def test_a_rollback_keeps_what_the_newer_release_added_at_any_depth(wallets, engine, kind):
    def classes(**added):
        card = kind("Card", last=(str, ""), **added)
        fields = {"main": (card | None, None), "cards": (dict[int, card], {})}
        return kind("Wallet", plan=(str, ""), **fields, **added), card

    (wallet, card), credit = classes(), {"credit": (Decimal, Decimal(0))}
    newer_wallet, newer_card = classes(**credit, token=(SecretStr | None, None))
    older, newer = wallets(wallet), wallets(newer_wallet)
    cards = {7: newer_card(last="7", credit=Decimal(7)), 8: newer_card(credit=Decimal(8))}
    main = newer_card(credit=Decimal(1), token=SecretStr("hunter2"))
    newer.set(credit=Decimal(500), main=main, cards=cards)

    assert older.app.check() == []
    older.call()
    older.set(plan="pro")
    older.become(wallet(plan="max", main=card(last="1"), cards={9: card(), 7: card(last="77")}))

    state = newer.state
    assert (get(state, "plan"), get(state, "credit")) == ("max", Decimal(500))
    assert get(state, "main") == newer_card(last="1", credit=1, token=SecretStr("hunter2"))
    assert get(state, "cards") == {9: newer_card(), 7: newer_card(last="77", credit=Decimal(7))}
    assert "hunter2" not in stored_state(engine)
    older.become(None)
    assert newer.state is None


@pytest.mark.parametrize("kind", [as_dataclass, as_typed_dict])
def test_an_object_that_moves_takes_its_unknown_fields_along(wallets, kind):
    def classes(**added):
        item = kind("Item", n=(int, 0), **added)
        return kind("Cart", items=(list[item], []), saved=(item | None, None)), item

    (cart, item), (newer_cart, newer_item) = classes(), classes(note=(str, ""))
    newer = wallets(newer_cart)
    newer.set(items=[newer_item(n=n, note=f"note {n}") for n in range(3)])

    def shuffle(ctx):
        items = get(ctx.state, "items")
        put(ctx.state, "saved", items.pop(0))
        items.reverse()
        items.insert(0, item(n=9))

    wallets(cart).call(shuffle)

    assert [get(each, "note") or "" for each in get(newer.state, "items")] == [
        "",
        "note 2",
        "note 1",
    ]
    assert get(newer.state, "saved") == newer_item(n=0, note="note 0")


def test_unknown_fields_outlast_a_replay_and_need_no_class(wallets, engine, clock):
    def newer_state():
        bonus = as_dataclass("Bonus", points=(int, 0))
        extras = as_typed_dict("Extras", bonus=(bonus, None))
        return as_dataclass("Wallet", bonus=(bonus | None, None), extras=(extras, {})), bonus

    wallet, bonus = newer_state()
    newer = wallets(wallet)
    newer.set(bonus=bonus(5), extras={"bonus": bonus(6)})
    store_state(engine, stored_state(engine).replace("Bonus", "Gone"))  # no such class is found
    older = wallets(as_dataclass("Wallet", seats=(int, 1), extras=(as_typed_dict("Extras"), {})))

    def slowly(ctx):
        ctx.step("charge", lambda: None)
        ctx.sleep("nap", "1d")
        ctx.state = replace(ctx.state, seats=2, extras={})

    older.call(slowly)
    clock.advance("2d")
    Worker(older.app).drain()

    assert older.state.seats == 2
    assert newer.state == wallet(bonus(5), {"bonus": bonus(6)})


def test_a_key_that_the_handler_removes_from_a_typed_dict_stays_removed(wallets):
    wallets(as_typed_dict("Wallet", email=(str, ""))).set(email="ada@example.com")
    later = wallets(as_typed_dict("Wallet", seats=(int, 0)))

    later.call(lambda ctx: ctx.state.pop("email"))

    assert later.state == {}


@pytest.mark.parametrize("kind", [as_dataclass, as_open_model, as_typed_dict])
def test_a_rename_in_a_state_blocks_until_it_is_declared_and_so_does_its_rollback(
    wallets, engine, kind
):
    first = wallets(kind("Wallet", amount=(int, 0)))
    first.set(amount=500)
    careless = wallets(kind("Wallet", cents=(int, 0)))
    [problem] = careless.app.check()
    blocked = careless.call(lambda ctx: pytest.fail("it ran"))

    for reason in (problem.reason, blocked.blocked_reason):
        assert 'holds "amount" where Wallet now has "cents"' in reason
        assert 'Was("amount")' in reason
    with pytest.raises(InvalidValue, match=r"Was\(None\)"):
        _ = careless.state

    mended = wallets(kind("Wallet", cents=(Annotated[int, Was("amount")], 0)))
    assert (mended.app.check(), get(mended.state, "cents")) == ([], 500)
    mended.call(lambda ctx: put(ctx.state, "cents", get(ctx.state, "cents") + 1))
    assert (get(mended.state, "cents"), '"amount":' in stored_state(engine)) == (502, False)
    assert 'Was("cents")' in first.call().blocked_reason


def test_a_rollback_past_a_rename_never_takes_the_default(wallets):
    first = wallets(as_dataclass("Wallet", limit=(int | None, 10)))
    renamed = Annotated[Decimal | None, Was("limit")]
    second = wallets(as_dataclass("Wallet", cap=(renamed, Decimal(10))))

    second.set(cap=None)
    assert first.state.limit is None
    first.set(limit=7)
    assert second.state.cap == 7

    second.set(cap=Decimal("0.5"))  # which no int could hold
    blocked = first.call()
    assert 'holds "cap"' in blocked.blocked_reason

    first.handler = lambda ctx: setattr(ctx.state, "limit", 3)
    first.app.retry(blocked.id)
    Worker(first.app).drain()
    assert 'holds "limit"' in second.app.check()[0].reason  # each release has its own figure now


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ((int | None, None), int),
        ((str, "text"), int),
        ((int, 5), Annotated[int, Was(None)]),
        ((int, 5), Annotated[int, Was(None)] | None),
    ],
)
def test_a_field_is_new_if_the_dropped_one_is_null_or_unfit_or_it_says_so(kind, old, new):
    before = kind("Order", old=old)
    text = codec_for(before).store(before(old=old[1]), "it", classes=True).text

    value = codec_for(kind("Order", new=(new, 1))).load(text, classes=True).value

    assert get(value, "new") in (1, None)


@pytest.mark.parametrize("kind", [as_dataclass, as_typed_dict])
def test_a_field_that_was_unknown_at_the_last_write_is_no_rename(wallets, kind):
    wallets(kind("Wallet", amount=(int, 0))).set(amount=500)
    wallets(kind("Wallet")).call()

    later = wallets(kind("Wallet", seats=(int, 0)))

    assert (later.app.check(), later.set(seats=2).status) == ([], "completed")
    assert get(wallets(kind("Wallet", amount=(int, 0))).state, "amount") == 500


def shop(app, order, source, seen):
    """A workflow that gets an order from `source`, sleeps, and then charges it."""
    name = next(iter(order.__annotations__))

    @app.task
    def quote(ctx) -> order:
        return order(**{name: 500})

    def obtain(ctx):
        match source:
            case "step":
                return ctx.step("it", lambda: order(**{name: 500}), returns=order)
            case "child":
                return ctx.invoke_and_wait("it", quote)
            case "map":
                return ctx.map("it", quote, [None], concurrency=1)[0]
            case "event":
                return ctx.wait_for_event("it", "ordered", returns=order)

    def pay(ctx, given=None):
        found = obtain(ctx) or given[0]
        ctx.sleep("nap", "1d")
        ctx.step("charge", seen.append, get(found, name))

    pay.__annotations__["given"] = list[order]
    app.task(pay)
    return app


@pytest.mark.parametrize(
    ("kind", "source"),
    [
        *((as_dataclass, source) for source in ("payload", "step", "child", "map", "event")),
        *((as_typed_dict, source) for source in ("payload", "step", "event")),
    ],
)
def test_a_rename_blocks_an_execution_until_it_is_declared(release, clock, kind, source):
    seen, order = [], kind("Order", amount=(int, 0))
    first = shop(release(), order, source, seen)
    handle = first.invoke("pay", [order(amount=500)] if source == "payload" else [])
    first.emit("ordered", {"amount": 500}, to=handle)
    Worker(first).drain()
    clock.advance("2d")

    careless = shop(release(), kind("Order", cents=(int, 0)), source, seen)
    [problem] = careless.check()
    Worker(careless).drain()
    assert 'Was("amount")' in problem.reason
    assert (careless.get_execution(handle).blocked_reason, seen) == (problem.reason, [])

    mended = shop(release(), kind("Order", cents=(Annotated[int, Was("amount")], 0)), source, seen)
    assert mended.check() == []
    Worker(mended).drain()
    assert seen == [500]


def test_a_retry_accepts_the_defaults_that_it_was_shown_and_no_others(release, clock):
    seen = []

    def deploy(**fields):
        app, reply = release(), as_model("Reply", **fields)

        @app.task
        def ask(ctx):
            replies = [ctx.step(f"ask {n}", reply) for n in range(3)]
            for nap in ("first", "second"):
                ctx.sleep(nap, "1d")
                ctx.step(f"after {nap}", seen.append, [each.model_dump() for each in replies])

        clock.advance("2d")
        Worker(app).drain()
        return app

    app = deploy(tokens=(int, 5), model=(str, "m"))
    handle = app.invoke("ask")
    Worker(app).drain()
    app = deploy(cached=(int, 0), model=(str, "m"))
    assert "retry the execution" in app.get_execution(handle).blocked_reason

    app.retry(handle.id)
    assert app.check() == []
    Worker(app).drain()
    assert seen == [[{"cached": 0, "model": "m"}] * 3]

    app = deploy(cached=(int, 0), engine=(str, ""))
    assert 'holds "model"' in app.get_execution(handle).blocked_reason


@dataclass
class Charge:
    id: str
    amount: int


@dataclass
class Refund:
    amount: int
    reason: str = "cancelled"


def test_a_compensation_may_take_a_part_of_a_result_but_not_a_renamed_one(release, clock):
    refunded = []

    def deploy(cls):
        app = release()

        @app.task
        def refund(ctx, charge: cls):
            refunded.append(charge)

        @app.task
        def pay(ctx, result: str):
            made = {"class": Charge("ch_1", 5), "dict": {"id": "ch_1", "amount": 5}}
            local = as_dataclass("Receipt", total=(int, 5))
            ctx.step("charge", lambda: made.get(result) or local(), compensate=refund)
            raise PermanentError

        return app

    app = deploy(Refund)
    app.invoke_many("pay", ["class", "dict"])
    Worker(app).drain()
    assert refunded == [Refund(5)] * 2

    app = deploy(as_dataclass("Receipt", cents=(int, 0)))
    app.invoke("pay", "renamed")
    Worker(app).drain()
    [blocked] = app.list_executions(status="pending")
    assert ('holds "total"' in blocked.blocked_reason, len(refunded)) == (True, 2)


def test_a_caller_without_the_task_may_still_send_the_old_name(release):
    seen, caller = [], release()
    old = as_dataclass("Order", amount=(Decimal, 0))

    def deploy(hint):
        app, order = release(), as_dataclass("Order", total=(hint, Decimal(0)))

        @app.task
        def pay(ctx, order: order):
            seen.append(order.total)

        Worker(app).drain()

    handle = caller.invoke("pay", old(Decimal(1)))
    deploy(Decimal)
    assert 'Was("amount")' in caller.get_execution(handle).blocked_reason

    with caller.database.engine.begin() as conn:
        exact = '{"amount": 1.123456789012345678}'
        conn.execute(sa.text("SELECT durable.invoke('pay', :it)"), {"it": exact})
    deploy(Annotated[Decimal, Was("amount")])
    assert sorted(seen) == [1, Decimal("1.123456789012345678")]


@pytest.mark.slow
def test_an_undeclared_key_of_a_typed_dict_blocks_nothing(release, clock, engine):
    app, reply = release(), as_typed_dict("Reply", id=(str, ""), note=(str, ""))

    @app.task
    def ask(ctx):
        sent = ctx.wait_for_event("event", "replied", returns=list[reply])
        made = ctx.step("ask", lambda: {"id": "a", "more": "b"}, returns=reply)
        ctx.sleep("nap", "1d")
        return [made, *sent]

    current, older = app.invoke_many(ask, [None, None])
    app.emit("replied", [{"more": "c"}])
    Worker(app).drain()
    with engine.begin() as conn:  # as release 0.2.0 stored them
        conn.execute(
            sa.text("UPDATE durable.executions SET payload_lenient = true WHERE id = :id"),
            {"id": older.id},
        )
        conn.execute(
            sa.text(
                "UPDATE durable.steps SET result = CAST(:it AS json) "
                "WHERE execution_id = :id AND key = 'ask'"
            ),
            {"id": older.id, "it": '{"id":"a","more":"b"}'},
        )
    clock.advance("2d")
    assert app.check() == []
    Worker(app).drain()

    assert current.result(0) == older.result(0) == [{"id": "a", "more": "b"}, {"more": "c"}]


@pytest.mark.parametrize(
    "text",
    [
        '{"lines":[{"amount":"5.10"}]}',
        '{"lines":[{"amount":"5.10"}],"$durable":{"stored_as":{"is":"object","types":{"lines":'
        '{"is":"list","each":{"is":"object","types":{"amount":"Decimal"}}}}}}}',
    ],
    ids=["0.1.0", "0.2.0"],
)
@pytest.mark.parametrize("kind", [as_dataclass, as_model])
def test_the_rules_hold_for_what_earlier_releases_stored(kind, text):
    def order(**line):
        return codec_for(kind("Order", lines=(list[kind("Line", **line)], [])))

    with pytest.raises(InvalidValue, match='holds "amount" where Line now has "total"'):
        order(total=(Decimal, 0)).load(text)
    revised, value = order(total=(Annotated[Decimal, Was("amount")], 0)).load(text)
    assert (value.lines[0].total, '"amount":' in revised) == (Decimal("5.10"), False)

    revised = order(total=(Annotated[Decimal, Was(None)], 0)).load(text).text
    assert order(amount=(Decimal, 0)).load(revised).value.lines[0].amount == Decimal("5.10")


def test_was_follows_aliases_several_names_and_a_change_of_type():
    before = as_model("Order", order_id=(UUID, Field(alias="orderId")), note=(str, ""))
    text = codec_for(before).store({"orderId": UUID(int=7)}, "it").text

    for old in ("order_id", "orderId"):
        reference = Annotated[str, Was("ref"), Was(old), Field(alias="Reference")]
        after = as_model(
            "Order", reference=(reference, ...), memo=(Annotated[str, Was("note")], "")
        )
        value = codec_for(after).load(text).value
        assert value.model_dump(exclude_unset=True) == {"reference": str(UUID(int=7))}


def test_was_works_in_a_named_tuple_and_leaves_a_lone_parameter_alone():
    class Before(NamedTuple):
        amount: int
        tag: str

    class After(NamedTuple):
        tag: str
        cents: Annotated[int, Was("amount")]

    text = codec_for(Before).store(Before(5, "a"), "it").text

    assert codec_for(After).load(text).value == ("a", 5)
    assert codec_for(Annotated[int, Was("amount")]).load("5") == ("5", 5)


def test_a_renamed_field_of_a_stored_error_is_never_its_default():
    def declined(name, hint):
        return make_dataclass("Declined", [("code", str), (name, hint, 0)], bases=(PermanentError,))

    text = dump_failure(declined("amount", int)(code="51", amount=500))

    later = declined("cents", int)
    with pytest.raises(InvalidValue, match='holds "amount" where Declined now has "cents"'):
        load_failure("charge", text)
    later = declined("cents", Annotated[int, Was("amount")])
    assert load_failure("charge", text) == later("51", 500)


def test_an_old_name_that_has_gone_stale_is_not_read_after_a_rollback(wallets):
    both = wallets(as_dataclass("Wallet", amount=(int, 0), cents=(int, 0)))
    both.set(amount=500, cents=500)
    wallets(as_dataclass("Wallet", cents=(Annotated[int, Was("amount")], 0))).set(cents=700)

    assert both.state.cents == 700
    assert 'holds "cents"' in wallets(as_dataclass("Wallet", amount=(int, 0))).call().blocked_reason


def test_older_code_does_not_read_an_event_whose_field_has_been_renamed(release):
    older, order = release(), as_dataclass("Order", amount=(int, 0))

    @older.task(on_event="ordered")
    def pay(ctx, order: order):
        return order.amount

    Worker(older).drain()
    release().emit("ordered", as_dataclass("Order", cents=(Annotated[int, Was("amount")], 0))(500))
    Worker(older).drain()

    assert 'holds "cents"' in older.list_executions()[0].blocked_reason


def test_a_models_extras_do_not_change_the_digest_of_a_call_that_an_earlier_release_made():
    codec = codec_for(model := as_open_model("Order", id=(int, 0)))
    earlier = '{"id":1,"note":"a","$durable":{"stored_as":"object"}}'
    text = codec.store(model(id=1, note="a"), "it").text

    assert (text != earlier, digest_of([text])) == (True, digest_of([earlier]))
    later = as_open_model("Order", id=(int, 0), memo=(str, ""))
    assert codec_for(later).load(text).value == later(id=1, note="a")


def test_a_wrong_was_is_refused():
    with pytest.raises(ConfigurationError, match="old name"):
        Was(int)
    both = as_dataclass("Order", amount=(int, 0), cents=(Annotated[int, Was("amount")], 0))
    with pytest.raises(InvalidValue, match="still has a field of that name"):
        codec_for(both).store(both(), "it")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_a_state_that_does_not_fit_is_a_misuse(wallets, kind):
    seat = kind("Seat", row=(Annotated[int, Field(ge=1)], 1))
    team = wallets(kind("Team", seats=(int, 0), taken=(list[seat], []), fee=(Decimal, Decimal(0))))
    team.set(seats=2, fee=5, taken=[seat(row=1)])
    assert type(get(team.state, "fee")) is Decimal

    for misuse, message in [
        (lambda ctx: put(ctx.state, "seats", "three"), "seats: Input should be a valid integer"),
        (lambda ctx: put(ctx.state, "seats", None), "seats: Input should be a valid integer"),
        (lambda ctx: put(get(ctx.state, "taken")[0], "row", 0), "greater than or equal to 1"),
        (lambda ctx: get(ctx.state, "taken").append("front"), "taken"),
        (lambda ctx: setattr(ctx, "state", 7), "Team"),
    ]:
        call = team.call(misuse)
        assert (call.status, message in call.error) == ("failed", True), call.error

    call = team.call(lambda ctx: ctx.step("charge", int) or put(ctx.state, "seats", "three"))
    assert "ctx.state is not a valid" in call.blocked_reason
    assert (get(team.state, "seats"), get(team.state, "taken")) == (2, [seat(row=1)])


@pytest.mark.slow
def test_only_what_a_call_changes_is_validated_and_no_validator_changes_it(wallets, engine):
    class Trial(BaseModel):
        ends: pydantic.FutureDatetime | None = None
        seats: int = 0
        used: int = 0
        price: Annotated[int, AfterValidator(lambda price: price * 100)] = 0
        tags: Annotated[list[str], pydantic.BeforeValidator(lambda text: text.split())] = []
        owner: str = None
        notes: Any = None

        @pydantic.model_validator(mode="after")
        def within_its_seats(self):
            assert self.used <= self.seats, "too many"
            return self

    trial, ends = wallets(Trial), datetime.now(UTC) + timedelta(days=1)
    trial.set(ends=ends, seats=6, price=3, tags=["a"], owner="ada")
    store_state(engine, stored_state(engine).replace(f'"{ends.year}-', '"2020-'))

    assert trial.set(used=6, owner=None).status == "completed"
    state = trial.state
    assert (state.ends.year, state.price, state.tags, state.owner) == (2020, 3, ["a"], None)
    assert "too many" in trial.set(used=7).error
    assert "too many" in trial.set(seats=0).error
    assert "in the future" in trial.set(ends=datetime(2021, 1, 1, tzinfo=UTC)).error


def test_a_models_own_validator_judges_a_changed_state(wallets):
    class Account(BaseModel):
        balance: int = 0

        @pydantic.field_validator("balance")
        @classmethod
        def in_credit(cls, balance):
            assert balance >= 0, "overdrawn"
            return balance

    assert "overdrawn" in wallets(Account).set(balance=-1).error


def test_a_misfit_that_an_earlier_release_stored_stops_no_call(wallets, engine):
    team = wallets(as_dataclass("Team", seats=(int, 0), plan=(str, "")))
    team.set(seats=3)
    record = '{"stored_as":{"is":"object","unchecked":["seats"]}}'
    store_state(engine, f'{{"seats":"three","plan":"","$durable":{record}}}')

    assert (team.app.check(), team.set(plan="pro").status) == ([], "completed")
    assert team.set(seats="four").status == "failed"


def test_a_new_open_model_inherits_a_newer_releases_fields_and_no_mere_extras(wallets):
    older = wallets(wallet := as_open_model("Wallet", seats=(int, 0)))
    newer = wallets(as_open_model("Wallet", seats=(int, 0), credit=(int, 0), email=(str, "")))
    newer.set(credit=500, email="ada@example.com")

    older.set(coupon="SPRING")
    older.call(lambda ctx: delattr(ctx.state, "email") or setattr(ctx.state, "seats", "1"))
    older.become(wallet.model_construct(seats="2"))

    assert newer.state.model_dump() == {"seats": 2, "credit": 500, "email": ""}


@pytest.mark.parametrize("kind", [as_dataclass, as_model, as_typed_dict])
def test_unknown_fields_follow_copies_and_never_pass_to_another_object(wallets, kind):
    def classes(**added):
        card = kind("Card", last=(str, ""), **added)
        item = kind("Item", card=(card | None, None), **added)
        return kind("Cart", items=(list[item], []), saved=(item | None, None)), item, card

    (cart, item, card), (newer_cart, newer_item, newer_card) = classes(), classes(n=(int, 0))
    older, newer = wallets(cart), wallets(newer_cart)
    newer.set(items=[newer_item(n=n, card=newer_card(last="a", n=n)) for n in (1, 2)])

    def swap(ctx):
        items, saved = get(ctx.state, "items"), get(ctx.state, "saved")
        put(ctx.state, "saved", items.pop())
        items.append(saved)

    older.call(lambda ctx: setattr(ctx, "state", deepcopy(ctx.state)))
    older.call(lambda ctx: put(get(ctx.state, "items")[0], "card", card(last="b")))
    older.call(lambda ctx: get(ctx.state, "items").insert(0, item(card=card(last="b"))))
    older.set(saved=item(card=card(last="c")))
    older.call(swap)
    older.call(swap)

    items = [*get(newer.state, "items"), get(newer.state, "saved")]
    found = [(get(it, "n") or 0, get(get(it, "card"), "n") or 0) for it in items]
    assert found == [(0, 0), (1, 1), (2, 2), (0, 0)]


@dataclass
class Method:
    label: str = ""


@dataclass
class Card(Method):
    last: str = ""


@dataclass
class Voucher:
    label: str = ""


def test_a_rollback_keeps_a_class_that_the_older_code_lacks(wallets, engine):
    main = (Method | None, None)
    newer = wallets(as_dataclass("Wallet", main=main, spare=(Method | Voucher | None, None)))
    older = wallets(as_dataclass("Wallet", main=main, spare=main))
    newer.set(main=Card("a", "4242"), spare=Voucher("b"))

    store_state(engine, stored_state(engine).replace(":Card", ":Gone"))
    older.call(lambda ctx: setattr(ctx.state.main, "label", "c"))
    older.call(lambda ctx: setattr(ctx.state, "spare", replace(ctx.state.spare, label="d")))
    assert (older.state.main, older.state.spare) == (Method("c"), Method("d"))
    store_state(engine, stored_state(engine).replace(":Gone", ":Card"))

    assert (newer.state.main, newer.state.spare) == (Card("c", "4242"), Voucher("d"))
    newer.set(main=Method("e"))
    assert newer.state.main == Method("e")


def test_validation_leaves_a_defaultdict_or_a_counter_what_it_is(wallets):
    usage = wallets(
        as_dataclass("Usage", spent=(dict[str, Decimal], {}), days=(list[dict[str, int]], []))
    )
    usage.set(spent=defaultdict(int), days=[Counter()])

    def use(ctx, what):
        ctx.state.spent[what] += 5
        ctx.state.days[0][what] += 1

    for what in ("sms", "mail"):
        assert usage.call(lambda ctx, what=what: use(ctx, what)).error is None
    assert (usage.state.days, type(usage.state.spent["mail"])) == ([{"sms": 1, "mail": 1}], Decimal)
    assert "valid integer" in usage.set(days=[Counter(sms="three")]).error


def test_a_call_from_0_2_0_is_not_blocked_by_an_undeclared_key_of_its_state(wallets, engine):
    wallet = wallets(as_typed_dict("Wallet", note=(str, ""), seats=(int, 0)))
    wallet.set(seats=1)
    store_state(engine, '{"seats":1,"more":"b"}')
    handle = wallet.app.invoke(wallet.task, entity_id="w")
    with engine.begin() as conn:
        conn.execute(sa.text("UPDATE durable.executions SET payload_lenient = true"))

    Worker(wallet.app).drain()

    assert wallet.app.get_execution(handle).status == "completed"
    assert (wallet.app.check(), wallet.state) == ([], {"seats": 1, "more": "b"})


@pytest.mark.parametrize("kind", [as_dataclass, as_model])
@pytest.mark.slow
def test_an_item_that_only_moves_is_not_validated_again(wallets, kind):
    def deploy(hint):
        hold = kind("Hold", seats=(hint, 9))
        return wallets(kind("Show", holds=(list[hold], []), last=(hold | None, None))), hold

    (older, hold), (stricter, _) = deploy(int), deploy(Annotated[int, Field(ge=5)])
    older.set(holds=[hold(seats=n) for n in (1, 2, 3)])

    assert stricter.call(lambda ctx: put(ctx.state, "last", ctx.state.holds.pop(0))).error is None
    assert "equal to 5" in stricter.call(lambda ctx: put(ctx.state.last, "seats", 4)).error
