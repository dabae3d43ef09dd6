"""Writes a saved database. Run it on the release's own code, as CONTRIBUTING.md shows."""

import subprocess
import sys
import tempfile
import threading
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from socket import gethostname

from durable import Worker
from durable.local import LocalPostgres, find_programs
from durable.testing import Clock, drain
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


def main(target):
    with tempfile.TemporaryDirectory() as folder, LocalPostgres(folder) as server:
        app = build(server.url, world := World(is_up=False))
        app.migrate()

        def snapshot():
            pg_dump = next(iter(find_programs().values())) / "pg_dump"
            options = ("--schema=durable", "--column-inserts", "--no-owner", "--no-privileges")
            lines = subprocess.check_output([pg_dump, *options, server.url], text=True).split("\n")
            noise = ("--", "\\", "SET ", "SELECT pg_catalog.set_config")
            text = "".join(f"{each}\n" for each in lines if each and not each.startswith(noise))
            text = text.replace(str(Path.cwd()), ".").replace(gethostname(), "localhost")
            target.write_text(text)

        leave_work_in_every_state(app, world, snapshot)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
