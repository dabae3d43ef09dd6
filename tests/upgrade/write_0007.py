"""Writes 0007.sql, and in 0007.json the idempotency keys. Run it on release 0.2.0's own code."""

import json
from datetime import UTC, datetime

from durable import Worker
from durable.services import actions
from durable.services.workers.supervise import recover_now
from durable.testing import Clock, drain
from tests.support.barriers import eventually
from tests.upgrade.billing import Provider, build, go_on
from tests.upgrade.saved import FOLDER, new_database, save


def leave_work_in_every_state(app, provider, snapshot):
    def invoke(name, task, *payload, **options):
        return app.invoke(task, *payload, meta={"name": name}, **options)

    clock = Clock(app)
    clock.move_to(datetime(2026, 1, 1, 23, 50, tzinfo=UTC))
    for name in ("report", "paused"):
        app.schedule(name, "report", name, cron="@daily")
    app.pause_schedule("paused")
    drain(app)
    clock.advance("11m")

    owed, dismissed = invoke("owed", "order"), invoke("dismissed", "order")
    redone, tally = invoke("redone", "redone"), invoke("tally", "tally")
    refund_due = invoke("refund due", "order")
    for name in ("mapping", "collecting", "streaming", "blocked"):
        invoke(name, name)
    for name in ("backoff", "cancelled in backoff"):
        invoke(name, "order", "times out")
    invoke("branch in backoff", "branches", [None, "times out"])
    invoke("child in backoff", "parent", "times out")
    invoke("secret", "secretive", {"user": "ada", "token": "in a payload"})
    for name, trouble in (("first", None), ("turn", "times out"), ("in line", None)):
        invoke(name, "account.pay", trouble, entity_id="ada")
    invoke("timer", "account.pay", entity_id="ada", delay="90m")
    for amount in (5, 7, 9):
        app.emit("sale", amount, to=tally)
    app.emit("signed up", "ada")
    drain(app)
    app.cancel(owed)
    app.cancel(dismissed)
    app.retry(redone, from_step="quote")
    drain(app)
    with app.database.writing() as conn:
        actions.dismiss(conn, app.list_executions(parent=dismissed)[0].id)
    app.cancel(refund_due)

    invoke("in doubt", "order", "hangs")
    flagged = invoke("flagged in doubt", "order", "hangs")
    invoke("child in doubt", "parent", "hangs")
    invoke("branch in doubt", "branches", [None, "hangs"])
    invoke("holds a permit", "limited", "hangs")
    last_try = invoke("last try", "order", "hangs", queue="lost")
    with Worker(app, "default", concurrency=8, lease="2s"), Worker(app, "lost", lease="2s"):
        for _ in range(6):
            provider.hung.acquire()
        waiters = [invoke(f"awaits a permit {n}", "limited") for n in (1, 2)]
        eventually(lambda: all(app.get_execution(it).status == "waiting" for it in waiters))
        app.cancel(flagged)
        app.cancel(last_try)
        app.pause_queue("lost")
        with app.database.writing() as conn:
            recover_now(conn, app.get_execution(last_try).worker_id)
        app.pause_queue("default")
        app.emit("signed up", "bob")
        app.run_schedule("report")
        invoke("pending", "order")
        eventually(lambda: len(app.list_executions(task="welcome")) == 2)
        for lifecycle in list(app.served):  # so that no worker gets round to what follows
            lifecycle._maintenance.close()
            with lifecycle._maintenance._one_round:
                pass
        app.emit("signed up", "eve")
        app.cancel(invoke("withdrawn", "account.pay", entity_id="bob"))
        with app.database.writing() as conn:
            conn.exec_driver_sql("""SELECT durable.emit('signed up', '"sam"')""")
        snapshot()
        provider.is_up = True
        provider.released.set()


def main():
    with new_database() as url:
        app = build(url, provider := Provider(is_up=False))
        app.migrate()
        leave_work_in_every_state(app, provider, lambda: save(url, "0007"))
        # This release goes on too, to show which keys it gives the steps that had not begun.
        go_on(app)
    saved = (FOLDER / "0007.sql").read_text()
    keys = {what: key for id_, what, key in provider.requests if f"VALUES ('{id_}'" in saved}
    (FOLDER / "0007.json").write_text(json.dumps(keys, indent=2, sort_keys=True) + "\n")


if __name__ == "__main__":
    main()
