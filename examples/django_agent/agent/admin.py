from django.contrib import admin
from django.db import transaction

from durable.integrations.django import app

from agent.models import Order


@admin.register(Order)
class OrderAdmin(admin.ModelAdmin):
    list_display = ("__str__", "cents", "refund")
    list_filter = ("refund",)
    readonly_fields = ("refund",)
    actions = ("approve", "decline")

    @admin.action(description="Approve the refund", permissions=["change"])
    def approve(self, request, orders):
        self.decide(request, orders, "approved")

    @admin.action(description="Decline the refund", permissions=["change"])
    def decline(self, request, orders):
        self.decide(request, orders, "declined")

    @transaction.atomic  # the decision and its event, or neither
    def decide(self, request, orders, decision):
        waiting = orders.filter(refund="asked").select_for_update()
        for order in waiting:
            order.refund = decision
            order.save()
            self.log_change(request, order, f"Refund {decision}")
            app.emit("refund.decided", {"order": order.id})
        self.message_user(request, f"Waiting refunds {decision}: {len(waiting)}.")
