import uuid

from django.db import models


class Product(models.Model):
    sku = models.TextField(primary_key=True)
    cents = models.PositiveIntegerField()
    stock = models.PositiveIntegerField()


class Order(models.Model):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    product = models.ForeignKey(Product, models.PROTECT)
    status = models.TextField(default="placed")
    execution_id = models.UUIDField()


class Charge(models.Model):
    """The books of the payment provider that `payments` stands in for."""

    id = models.TextField(primary_key=True)
    reference = models.TextField()
    cents = models.PositiveIntegerField()
    refunded = models.BooleanField(default=False)
