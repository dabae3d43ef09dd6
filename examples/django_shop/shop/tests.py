import json

from durable.integrations.django import app
from durable.testing.django import WorkflowTestCase

from shop import payments
from shop.models import Charge, Order, Product


class OrderTests(WorkflowTestCase):
    def setUp(self):
        self.assertEqual(app.list_executions(), [])
        Product.objects.create(sku="tea", cents=450, stock=1)
        self.order = self.client.post("/products/tea/checkout").json()["id"]

    def pay(self, signature=None):
        body = json.dumps({"id": f"settled-{self.order}", "order": self.order}).encode()
        headers = {"Signature": signature or payments.signature(body)}
        return self.client.post("/webhooks/payments", body, "application/json", headers=headers)

    def cancel(self):
        return self.client.post(f"/orders/{self.order}/cancel")

    def assert_books(self, status, *, stock, refunded):
        self.assertEqual(self.client.get(f"/orders/{self.order}").json()["status"], status)
        self.assertEqual(Product.objects.get().stock, stock)
        self.assertEqual([charge.refunded for charge in Charge.objects.all()], refunded)

    def test_a_paid_order_ships_and_can_no_longer_be_cancelled(self):
        self.drain()
        self.assertEqual([self.pay().status_code for _ in range(2)], [204, 204])
        self.drain(skip_ahead=True)

        self.assertEqual(self.cancel().status_code, 409)
        self.assert_books("shipped", stock=0, refunded=[False])

    def test_a_cancel_refunds_and_restocks(self):
        self.pay()  # before the workflow waits for it
        self.drain()
        self.assert_books("paid", stock=0, refunded=[False])

        self.cancel()
        self.drain(skip_ahead=True)
        self.assert_books("cancelled", stock=1, refunded=[True])

    def test_an_unpaid_order_is_called_off_after_30_minutes(self):
        self.assertEqual(self.pay(signature="forged").status_code, 403)
        self.drain()
        self.clock.advance("30m")
        self.drain()

        self.assert_books("cancelled", stock=1, refunded=[True])

    def test_a_crash_after_reserving_does_not_reserve_twice(self):
        self.pay()
        self.drain(crash_after="reserve")
        self.assert_books("placed", stock=0, refunded=[])

        self.drain(skip_ahead=True)
        self.assert_books("shipped", stock=0, refunded=[False])

    def test_only_one_of_two_customers_gets_the_last_item(self):
        self.client.post("/products/tea/checkout")
        self.drain()

        statuses = Order.objects.values_list("status", flat=True)
        self.assertCountEqual(statuses, ["out of stock", "placed"])
