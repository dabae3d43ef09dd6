from django.db import models


class Order(models.Model):
    cents = models.PositiveIntegerField()
    refund = models.TextField(default="none")  # then asked, and declined, or approved and paid

    def __str__(self):
        return f"Order {self.id}"


class Payout(models.Model):
    """The books of the payment provider that `payments` stands in for."""

    id = models.TextField(primary_key=True)
    cents = models.PositiveIntegerField()
