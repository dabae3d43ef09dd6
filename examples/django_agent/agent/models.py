from django.db import models


class Order(models.Model):
    id = models.BigAutoField(primary_key=True)
    cents = models.PositiveIntegerField()
    refund = models.TextField(default="none")  # then asked, and declined, or approved and paid
    turn_id = models.UUIDField(null=True, editable=False, db_index=True)  # the last to ask for it

    def __str__(self):
        return f"Order {self.id}"


class Payout(models.Model):
    """The books of the payment provider that `payments` stands in for."""

    id = models.TextField(primary_key=True)
    cents = models.PositiveIntegerField()
