"""Writes 0002.sql. Run it on release 0.1.0's own code, as CONTRIBUTING.md shows."""

import threading
from datetime import UTC, datetime
from decimal import Decimal

from durable import Worker
from durable.testing import Clock, drain
from tests.upgrade.saved import new_database, save
from tests.upgrade.shop import Line, Order, Size, World, build


def leave_work_in_every_state(app, world, snapshot):
    def invoke(name, task, *payload, **options):
        return app.invoke(task, *payload, meta={"name": name}, **options)

    line = Line(Size.LARGE, Decimal("2.50"))
    order = Order(orderId=7, lines=[line], placed_at=datetime(2026, 1, 1, tzinfo=UTC))
    invoke("sleeping", "sleeping", order)
    invoke("tagged", "sleeping", order.model_copy(update={"extra": (Decimal("1.0"),)}))
    invoke("completed", "child", 0)
    for name in ("caught", "backing_off", "parent", "listener", "racer", "misread"):
        invoke(name, name)
    invoke("to be cancelled", "saga", "sleeps")
    invoke("to be retried", "saga", "fails")
    cancelled = invoke("cancelled", "saga", "sleeps")
    family = invoke("cancelled parent", "parent")
    invoke("superseded", "saga", "sleeps", dedupe_key="order")
    app.emit("line", line)
    drain(app, queues="default")
    app.cancel(cancelled)
    app.cancel(family)
    invoke("successor", "saga", "sleeps", dedupe_key="order", supersede=True)

    Clock(app).advance("1s")
    misread = app.tasks["misread"]
    del app.tasks["misread"]
    app.task(lambda ctx: ctx.step("quote", int, returns=int), name="misread")
    drain(app, queues="default")
    app.tasks["misread"] = misread

    arrived, leave = threading.Semaphore(0), threading.Event()
    world.hang = lambda: arrived.release() or leave.wait()
    invoke("running", "saga", "hangs")
    flagged = invoke("flagged", "saga", "hangs")
    app.tasks = {"saga": app.tasks["saga"]} | {"refund": app.tasks["refund"]}
    with Worker(app, "default", concurrency=2, lease="1s"):
        arrived.acquire()
        arrived.acquire()
        app.cancel(flagged)
        invoke("pending", "optional")
        invoke("delayed", "optional", 5, delay="1h")
        invoke("by name", "sleeping", order)
        app.schedule("hourly", "optional", cron="@hourly")
        app.emit("line", Line(Size.LARGE, Decimal(3)))
        app.emit("signed up")
        snapshot()
        leave.set()


def main():
    with new_database() as url:
        app = build(url, world := World(is_up=False))
        app.migrate()
        leave_work_in_every_state(app, world, lambda: save(url, "0002"))


if __name__ == "__main__":
    main()
