"""For Django's own test runner."""

from functools import partial
from unittest import TestResult

from django.test import TransactionTestCase

from durable.integrations.django import app
from durable.testing.harness import Clock, adrain, drain, reset


class WorkflowTestCase(TransactionTestCase):
    """Adds `clock`, `drain` and `adrain`. Unlike Django's flush, it empties durable's tables."""

    clock = Clock(app)
    drain = staticmethod(partial(drain, app))
    adrain = staticmethod(partial(adrain, app))

    def run(self, result: TestResult | None = None) -> TestResult | None:
        self.addCleanup(reset, app)  # not in setUp, which a subclass may replace
        return super().run(result)
