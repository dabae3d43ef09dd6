"""An app for worker processes to serve, and ways to look behind it."""

import multiprocessing
import os
import time

import sqlalchemy as sa

from durable import Durable, Retry
from durable.models import Execution, LeaseRecord, WorkerRecord
from durable.services import leases
from durable.services.workers import rescue
from tests.support.barriers import eventually

metadata = sa.MetaData()
reservations = sa.Table("reservations", metadata, sa.Column("pid", sa.Integer))


def build(url, journal, pauses=()):
    app = Durable(url)

    def visit(point):
        journal.note(point, os.getpid())
        if point in pauses:
            eventually(lambda: journal.read("go"), timeout=100)
        return os.getpid()

    def reserve(session):
        session.execute(sa.insert(reservations).values(pid=os.getpid()))
        return visit("reserve")

    @app.task
    def fulfil(ctx):
        """Returns the process that did each step."""
        return [
            ctx.transaction("reserve", reserve),
            ctx.step("charge", visit, "charge"),
            ctx.step("ship", visit, "ship"),
        ]

    @app.task(retry=Retry(delay="1h"))
    def stumble(ctx):
        def first_try_fails():
            if visit("try") and ctx.attempt == 1:
                raise ConnectionError("not yet")

        ctx.step("charge", visit, "charge")
        ctx.step("try", first_try_fails)

    @app.task(concurrency=1)
    def exclusive(ctx):
        return ctx.step("exclusive", visit, "exclusive")

    @app.task
    def plod(ctx, steps):
        for index in range(steps):
            ctx.step(f"step {index}", journal.note, "plod", ctx.execution_id, index)
            ctx.sleep(f"rest {index}", 0 if index % 3 else "1ms")

    @app.task
    def poison(ctx):
        visit("poison")
        os._exit(9)

    @app.task
    def neighbour(ctx):
        """It is under way at each of the first three crashes."""
        crashes = len(journal.read("crashed"))
        time.sleep(100 if crashes < 3 else 0)

    @app.task(timeout="50ms", retry=Retry(attempts=1))
    def hang(ctx):
        time.sleep(100)

    @app.task
    def fork_and_terminate(ctx):
        forks = multiprocessing.get_context("fork")
        child = forks.Process(target=visit, args=["child"])
        child.start()
        eventually(lambda: journal.read("child"))
        child.terminate()
        child.join()

    return app


def pids(journal, point):
    """The processes that have reached this point, once for each time."""
    return [pid for (pid,) in journal.read(point)]


def scalars(engine, query):
    with engine.connect() as conn:
        return conn.scalars(query).all()


def claimed(engine):
    return scalars(engine, sa.select(Execution.id).where(Execution.worker_id.is_not(None)))


def await_serving(engine, worker):
    its_row = sa.select(WorkerRecord.id).where(WorkerRecord.pid == worker.pid)
    return eventually(lambda: scalars(engine, its_row), "the worker started")[0]


def run_out(conn, name):
    """As if a lease's time had passed, and the grace after the server's start too."""
    leases.lock(conn, name)
    over = {"expires_at": sa.func.statement_timestamp(), "ttl": sa.text("interval '0'")}
    conn.execute(sa.update(LeaseRecord).where(LeaseRecord.name == name).values(over))


def bury(engine, worker):
    """Kill a worker process, and skip the wait for its lease."""
    worker.kill()
    with engine.begin() as conn:
        its_lease = sa.select(WorkerRecord.lease_name).where(WorkerRecord.pid == worker.pid)
        for name in conn.scalars(its_lease).all():
            run_out(conn, name)


def take_over(conn, worker_id):
    run_out(conn, rescue.worker_lease(worker_id))
    return rescue.recover(conn, worker_id, None, poll=1)
