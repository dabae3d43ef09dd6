from flask import Blueprint, abort, request

from durable import WaitTimeout

from shop import payments
from shop.billing import tasks
from shop.extensions import db, durable
from shop.models import Invoice

blueprint = Blueprint("billing", __name__)


@blueprint.put("/customers/<int:customer>/subscription")
def choose_plan(customer):
    plan = request.form["plan"].strip().lower()
    if plan not in tasks.PRICES:
        return {"error": f"The plan must be {' or '.join(tasks.PRICES)}."}, 400
    return answer(durable.invoke(tasks.choose_plan.bind(plan), entity_id=customer))


@blueprint.delete("/customers/<int:customer>/subscription")
def end(customer):
    return answer(durable.invoke(tasks.end, entity_id=customer))


@blueprint.get("/customers/<int:customer>/subscription")
def show(customer):
    return describe(durable.get_state(tasks.subscriptions, customer) or abort(404))


@blueprint.get("/customers/<int:customer>/invoices")
def invoices(customer):
    found = db.select(Invoice).filter_by(customer=str(customer)).order_by(Invoice.id)
    return [
        {"day": str(each.day), "for": each.description, "cents": each.cents, "status": each.status}
        for each in db.session.scalars(found)
    ]


@blueprint.post("/webhooks/cards")
def card_saved():
    notice = payments.read_webhook()
    call = tasks.save_card.bind(notice["card"], notice["version"])
    durable.invoke(call, entity_id=notice["customer"], dedupe_key=notice["id"])
    return "", 204


def answer(call):
    try:
        return describe(call.result(timeout="5s"))
    except WaitTimeout:  # the call is stored, and runs when a worker gets to it
        return {"status": "accepted"}, 202


def describe(sub):
    return {"plan": sub.plan, "renews_at": sub.renews_at, "credit": sub.credit}
