import json
from datetime import UTC, datetime

import pytest

from durable import Worker

from shop import payments
from shop.extensions import db, durable
from shop.models import Charge


class Subscriber:
    def __init__(self, app):
        self.app, self.client = app, app.test_client()

    def choose(self, plan):
        with Worker(durable):  # the request waits for its answer
            return self.client.put("/customers/7/subscription", data={"plan": plan})

    def end(self):
        with Worker(durable):
            return self.client.delete("/customers/7/subscription")

    def save_card(self, card, version):
        body = json.dumps(
            {"id": f"card-{version}", "customer": 7, "card": card, "version": version}
        )
        with self.app.app_context():
            headers = {"Signature": payments.signature(body.encode())}
        response = self.client.post(
            "/webhooks/cards", data=body, headers=headers, content_type="application/json"
        )
        assert response.status_code == 204

    @property
    def plan(self):
        return self.client.get("/customers/7/subscription").json["plan"]

    @property
    def invoices(self):
        found = self.client.get("/customers/7/invoices").json
        return [(each["day"], each["for"], each["cents"], each["status"]) for each in found]

    @property
    def charged(self):
        with self.app.app_context():
            return sorted(db.session.scalars(db.select(Charge.cents)))


@pytest.fixture
def subscriber(app, durable_clock):
    durable_clock.move_to(datetime(2031, 1, 31, 12, tzinfo=UTC))
    return Subscriber(app)


@pytest.fixture
def live_until(durable_clock, durable_drain):
    def live_until(day, hour=12):
        moment = datetime.fromisoformat(day).replace(hour=hour, tzinfo=UTC)
        durable_drain(skip_ahead=moment - durable_clock.now())

    return live_until


def test_three_years_of_billing(subscriber, live_until):
    subscriber.save_card("visa", 1)  # before the customer has a subscription
    assert subscriber.choose("basic").json["plan"] == "basic"
    live_until("2031-04-15")  # 15 of the 30 days from 31 March to 30 April are left
    assert subscriber.choose(" Pro").json["plan"] == "pro"
    live_until("2031-08-20")
    subscriber.save_card("expired", 2)
    live_until("2031-09-03")
    assert subscriber.invoices[-1] == ("2031-08-31", "pro", 2900, "open")  # declined twice so far
    for _ in range(2):  # the provider sends its webhook twice, and the customer their form
        subscriber.save_card("visa", 3)
        assert subscriber.choose("pro").json["renews_at"].startswith("Tue, 30 Sep 2031")
    live_until("2032-06-15")
    assert subscriber.choose("basic").json["credit"] == 1000
    live_until("2034-01-31", hour=9)  # three hours before it would renew
    subscriber.end()
    live_until("2034-06-01")

    month_ends = [
        f"{year}-{month:02}-{day}"
        for year, february in ((2031, 28), (2032, 29), (2033, 28))
        for month, day in enumerate((31, february, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31), 1)
    ]
    assert (
        subscriber.invoices
        == [
            *((day, "basic", 900, "paid") for day in month_ends[:3]),
            ("2031-04-15", "basic to pro", 1000, "paid"),
            *((day, "pro", 2900, "paid") for day in month_ends[3:17]),
            ("2032-07-31", "basic", 800, "paid"),  # the credit paid for June, and for some of July
            *((day, "basic", 900, "paid") for day in month_ends[19:]),
        ]
    )
    assert subscriber.charged == sorted(cents for _, _, cents, _ in subscriber.invoices)


def test_a_month_that_has_begun_is_billed_however_soon_it_is_cancelled(subscriber, live_until):
    subscriber.save_card("visa", 1)
    subscriber.choose("basic")
    live_until("2031-02-28", hour=13)
    subscriber.end()
    live_until("2031-06-01")

    assert [day for day, *_ in subscriber.invoices] == ["2031-01-31", "2031-02-28"]


def test_dunning_ends_a_subscription_unless_a_new_card_comes(subscriber, live_until):
    subscriber.save_card("expired", 1)
    subscriber.choose("basic")
    live_until("2031-02-14")
    assert (subscriber.plan, subscriber.invoices) == (
        None,
        [("2031-01-31", "basic", 900, "unpaid")],
    )

    subscriber.choose("pro")
    live_until("2031-02-16")
    assert subscriber.choose("basic").json["plan"] == "basic"
    assert subscriber.invoices[1:] == [("2031-02-14", "pro", 2900, "open")]

    for card, version in (("visa", 3), ("visa", 3), ("expired", 2)):  # twice, and out of order
        subscriber.save_card(card, version)
    live_until("2031-03-01")  # past the day when the first subscription would have renewed
    assert subscriber.invoices[1:] == [("2031-02-14", "pro", 2900, "paid")]
    assert (subscriber.plan, subscriber.charged) == ("basic", [2900])


def test_a_lost_answer_charges_once_and_an_ended_subscription_no_more(
    subscriber, live_until, monkeypatch
):
    def lose_the_answer(*arguments):
        monkeypatch.undo()
        payments.charge(*arguments)
        raise ConnectionError

    monkeypatch.setattr(payments, "charge", lose_the_answer)
    subscriber.save_card("visa", 1)
    assert subscriber.client.put("/customers/7/subscription", data={"plan": "x"}).status_code == 400
    subscriber.choose("basic")
    assert subscriber.end().json["plan"] is None
    live_until("2031-06-01")

    assert subscriber.invoices == [("2031-01-31", "basic", 900, "paid")]
    assert subscriber.charged == [900]
