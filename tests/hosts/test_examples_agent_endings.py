"""The support agent's customer hears of a refund, wherever and however its turn is cut short."""

import pytest

from tests.hosts.test_examples import DJANGO_AGENT
from tests.support.projects import libpq_variables, python

CASES = """
from unittest.mock import patch

from durable.integrations.django import app

from agent import payments, tests
from agent.models import Order, Payout
from agent.tasks import APOLOGY, answer


class Endings(tests.AgentTests):
    def ask(self):
        chat_id = self.chat.removeprefix("/chats/")
        self.turn = app.invoke(answer, "Refund order 7", entity_id=chat_id, deadline="10m")
        self.drain()

    def assert_heard(self, reply, refund="paid", payouts=1):
        self.drain(skip_ahead="1m")
        self.assertEqual(self.replies(), [reply])
        self.assertContains(self.client.get(f"{self.chat}/turns/{self.turn.id}"), reply)
        self.assertEqual((Order.objects.get().refund, Payout.objects.count()), (refund, payouts))

    def test_ending_at_a_deadline_after_the_payment(self):
        self.ask()
        self.decide("approve")
        self.drain(crash_after="settle call")
        self.clock.advance("11m")
        self.assert_heard("Order 7 has been refunded.")

    def test_ending_between_the_approval_and_the_payment(self):
        self.ask()
        self.decide("approve")
        app.cancel(self.turn)
        self.assertContains(self.client.get(self.chat), "Refund order 7")  # before its wrap-up
        self.assert_heard("Order 7 has been refunded.")

    def test_ending_when_the_providers_answer_is_lost(self):
        def lose_the_answer(*arguments, pay_back=payments.pay_back, **options):
            pay_back(*arguments, **options)
            raise ConnectionError

        self.ask()
        self.decide("approve")
        with patch.object(payments, "pay_back", lose_the_answer):
            self.drain()
        self.assertEqual((Order.objects.get().refund, Payout.objects.count()), ("approved", 1))
        app.cancel(self.turn)
        self.assert_heard("Order 7 has been refunded.")

    def test_ending_leaves_another_chats_request_alone(self):
        Order.objects.update(refund="asked")
        with patch.object(self.model, "think", side_effect=ConnectionError):
            self.ask()
        app.cancel(self.turn)
        self.assert_heard(APOLOGY, refund="asked", payouts=0)
"""


@pytest.mark.slow
def test_the_customer_hears_the_outcome_however_the_turn_ends(empty_url, tmp_path):
    pytest.importorskip("pydantic_ai")
    (tmp_path / "test_endings.py").write_text(CASES)
    variables = libpq_variables(empty_url) | {"AGENT_SECRET": "s"}
    command = ("manage.py", "test", str(tmp_path), "-k", "*.test_ending_*")

    assert "Ran 4 tests" in python(*command, cwd=DJANGO_AGENT, **variables)
