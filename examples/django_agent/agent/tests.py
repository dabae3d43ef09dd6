import json
import threading
import uuid
from itertools import count, islice
from unittest.mock import Mock

from django.contrib.auth.models import User

from durable.integrations.django import app
from durable.testing.django import WorkflowTestCase

from agent.mock_model import MockModel
from agent.models import Order, Payout
from agent.tasks import client

SORRY = "I am sorry about order 7. I will ask a colleague to approve a refund."


class AgentTests(WorkflowTestCase):
    def setUp(self):
        self.model = self.enterContext(MockModel(port=0, think=lambda: None))
        threading.Thread(target=self.model.serve_forever, args=[0.01]).start()
        self.addCleanup(self.model.shutdown)
        client.base_url = f"http://127.0.0.1:{self.model.server_port}"
        self.chat = self.client.get("/").url
        Order.objects.create(id=7, cents=450)

    def say(self, question, key=None):
        self.client.post(self.chat, {"question": question, "key": key or uuid.uuid4()})

    def decide(self, action):
        self.client.force_login(User.objects.get_or_create(is_staff=True, is_superuser=True)[0])
        self.client.post("/admin/agent/order/", {"action": action, "_selected_action": 7})

    def replies(self):
        said = self.client.get(self.chat).context["said"]
        return [reply for turn in said for reply in turn["replies"]]

    def read(self, url, number, after=""):
        """The data of the next events, and the last one's id."""
        response = self.client.get(url, headers={"Last-Event-ID": after})
        events = [part.decode().splitlines() for part in islice(response, 1, 1 + number)]
        data = [json.loads(event[1].removeprefix("data: ")) for event in events]
        return data, events[-1][0].removeprefix("id: ")

    def test_a_refund_waits_for_approval_and_is_paid_once(self):
        key = uuid.uuid4()
        for _ in range(2):  # a double click
            self.say("I want a refund", key)
        self.say("It is order 7")
        self.say("Refund order 7 again")  # it waits in line behind the approval
        self.drain()
        self.assertEqual(self.replies(), ["What is the number of the order?"])
        self.assertContains(self.client.get(self.chat), "It is order 7")
        self.assertEqual((Order.objects.get().refund, Payout.objects.count()), ("asked", 0))

        self.decide("approve")
        self.drain(crash_after="settle call")
        self.drain()
        self.assertEqual(
            self.replies()[1:],
            [
                SORRY,
                "Thank you for waiting. Order 7 has been refunded.",
                SORRY,
                "Thank you for waiting. There is no order 7 that can be refunded.",
            ],
        )
        self.assertEqual((Order.objects.get().refund, Payout.objects.get().cents), ("paid", 450))

    def test_nothing_is_paid_after_a_timeout_a_cancel_or_a_refusal(self):
        self.say("Refund order 7")
        self.drain(skip_ahead="16m")
        self.assertIn("Nobody is free", self.replies()[-1])

        self.say("Refund order 7")
        self.drain()
        app.cancel(app.list_executions(task="conversation.answer")[0])
        self.drain()
        self.decide("approve")  # too late

        self.say("Refund order 7")
        self.drain()
        self.decide("decline")
        self.drain()
        self.assertIn("has declined", self.replies()[-1])
        self.assertEqual(Payout.objects.count(), 0)

    def test_the_customer_hears_of_a_paid_refund_though_the_model_then_fails(self):
        self.say("Refund order 7")
        self.drain()
        self.model.think = Mock(side_effect=ConnectionError)
        self.decide("approve")
        self.drain(skip_ahead="1m")
        self.assertEqual(self.replies(), ["Order 7 has been refunded."])
        turn = app.list_executions(task="conversation.answer")[0]
        self.assertContains(self.client.get(f"{self.chat}/turns/{turn.id}"), "has been refunded")

    def test_a_reader_resumes_and_hears_when_the_model_begins_again(self):
        def hang_up_once():
            if next(tokens) == 3:
                raise ConnectionError

        tokens, self.model.think = count(), hang_up_once
        self.say("Refund order 7")
        self.drain()
        turn = app.list_executions()[0].id
        url = f"{self.chat}/turns/{turn}"
        before, cursor = self.read(url, 3)
        self.assertEqual([each["token"] for each in before], ["I ", "am ", "sorry "])

        self.drain(skip_ahead="1m")
        after, _ = self.read(url, len(SORRY.split()), cursor)
        self.assertEqual([each["restarted"] for each in after[:2]], [[after[0]["step"]], []])
        self.assertEqual("".join(each["token"] for each in after), SORRY)
        self.assertEqual(self.client.get(f"/chats/{uuid.uuid4()}/turns/{turn}").status_code, 404)
