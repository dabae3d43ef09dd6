import json

import pytest

from shop import payments
from shop.extensions import db
from shop.models import Charge, Product


class Customer:
    def __init__(self, app):
        self.app, self.client = app, app.test_client()
        self.order = self.client.post("/products/tea/checkout").json["id"]

    @property
    def status(self):
        return self.client.get(f"/orders/{self.order}").json["status"]

    def pay(self, signature=None):
        body = json.dumps({"id": f"settled-{self.order}", "order": self.order}).encode()
        with self.app.app_context():
            headers = {"Signature": signature or payments.signature(body)}
        return self.client.post(
            "/webhooks/payments", data=body, headers=headers, content_type="application/json"
        )

    def cancel(self):
        return self.client.post(f"/orders/{self.order}/cancel")


@pytest.fixture
def customer(app):
    return Customer(app)


def books(app):
    """The stock, and whether each charge is refunded."""
    with app.app_context():
        return db.session.get(Product, "tea").stock, [c.refunded for c in Charge.query]


def test_a_paid_order_ships_and_can_no_longer_be_cancelled(app, customer, durable_drain):
    durable_drain()
    assert [customer.pay().status_code for _ in range(2)] == [204, 204]
    durable_drain(skip_ahead=True)

    assert customer.cancel().status_code == 409
    assert (customer.status, books(app)) == ("shipped", (0, [False]))


def test_a_cancel_refunds_and_restocks(app, customer, durable_drain):
    customer.pay()  # before the workflow waits for it
    durable_drain()
    assert customer.status == "paid"

    customer.cancel()
    durable_drain(skip_ahead=True)
    assert (customer.status, books(app)) == ("cancelled", (1, [True]))


def test_an_unpaid_order_is_called_off_after_30_minutes(
    app, customer, durable_clock, durable_drain
):
    assert customer.pay(signature="forged").status_code == 403
    durable_drain()
    durable_clock.advance("30m")
    durable_drain()

    assert (customer.status, books(app)) == ("cancelled", (1, [True]))


def test_a_crash_after_reserving_does_not_reserve_twice(app, customer, durable_drain):
    customer.pay()
    durable_drain(crash_after="reserve")
    assert books(app) == (0, [])

    durable_drain(skip_ahead=True)
    assert (customer.status, books(app)) == ("shipped", (0, [False]))


def test_only_one_of_two_customers_gets_the_last_item(app, durable_drain):
    customers = [Customer(app), Customer(app)]
    durable_drain()

    assert sorted(each.status for each in customers) == ["out of stock", "placed"]
    assert books(app) == (0, [False])
