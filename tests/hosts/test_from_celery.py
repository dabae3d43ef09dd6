"""A Celery module is ported by changing only its decorators and its calls."""

import ast

from durable.testing import drain

CELERY = """
from celery import Celery

app = Celery("shop")
sent, outages = [], []


@app.task(autoretry_for=(ConnectionError,), max_retries=2, default_retry_delay=60)
def send_receipt(order_id, address, copy=False, *, language="en"):
    if outages:
        raise outages.pop()
    sent.append((order_id, address, copy, language))
    return len(sent)


@app.task(queue="mail")
def place_order(order_id: int, address: str, items: list[str], gift: bool = False):
    send_receipt.delay(order_id, address, language="fr")
    send_receipt.apply_async((order_id, "books@example.com"), {"copy": True}, countdown=3600)
    return total(items, discount=gift)


@app.task
def total(items, price=10, discount=0):
    return price * len(items) - discount


@app.task
def sweep(older_than=30):
    sent.append(f"swept {older_than}")


app.conf.beat_schedule = {"sweep": {"task": "sweep", "schedule": 4 * 3600}}
"""

PORT = {
    'from celery import Celery\n\napp = Celery("shop")': "from durable import Retry\n",
    "autoretry_for=(ConnectionError,), max_retries=2, default_retry_delay=60": (
        'retry=Retry(on=(ConnectionError,), delays=["1m", "1m"])'
    ),
    "send_receipt.delay(": "send_receipt.invoke(",
    'send_receipt.apply_async((order_id, "books@example.com"), {"copy": True}, countdown=3600)': (
        'app.invoke(send_receipt.bind(order_id, "books@example.com", copy=True), delay="1h")'
    ),
    "@app.task\ndef sweep": '@app.task(every="4h")\ndef sweep',
    'app.conf.beat_schedule = {"sweep": {"task": "sweep", "schedule": 4 * 3600}}': "",
}


def signatures(source):
    functions = [each for each in ast.parse(source).body if isinstance(each, ast.FunctionDef)]
    return {each.name: ast.unparse(each.args) for each in functions}


def test_a_celery_module_needs_only_other_decorators_and_calls(app, clock):
    source = CELERY
    for old, new in PORT.items():
        assert source.count(old) == 1
        source = source.replace(old, new)
    assert signatures(source) == signatures(CELERY)
    exec(source, shop := {"app": app})
    sent, outages = shop["sent"], shop["outages"]

    def after(time):
        sent.clear()
        clock.advance(time)
        drain(app)
        return sent

    outages += [ConnectionError(), ConnectionError()]
    order = shop["place_order"].invoke(7, "ada@example.com", items=["lamp", "desk"], gift=True)
    assert after("0s") == []
    assert after("1m") == []
    assert order.result(timeout=0) == 19
    assert after("1m") == [(7, "ada@example.com", False, "fr")]
    assert after("50m") == []
    assert after("10m") == [(7, "books@example.com", True, "en")]
    assert after("3h") == ["swept 30"]
    assert after("4h") == ["swept 30"]

    outages.append(KeyError("not worth another try"))
    receipt = shop["send_receipt"].invoke(8, address="bob@example.com")
    assert after("0s") == []
    assert app.get_execution(receipt).status == "failed"
