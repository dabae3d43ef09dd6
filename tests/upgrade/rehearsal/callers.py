"""A web server's calls, until SIGTERM. The journal gets each one's time, and what it should do."""

import itertools
import pickle
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from random import Random

import sqlalchemy as sa
from sqlalchemy.orm import Session

from durable import NotRetryable
from tests.chaos.customer import Customer
from tests.upgrade.rehearsal.app import RELEASE, app, build, journal, listen, note, sell, tills

KEPT = ("transfers", "cancels", "retries", "receipts", "heard", "times")  # of the customer
_TRANSFERS_A_ROUND, _CHILDREN = 5, 5
stopping = threading.Event()


@contextmanager
def timed(call):
    began, failure = time.time(), None
    try:
        yield
    except Exception as error:
        failure = None if isinstance(error, NotRetryable) else repr(error)  # that is an answer
        raise
    finally:
        journal.note("call", RELEASE, call, began, time.time(), failure)


class Timed:
    """The customer repeats a call that fails, so each try is noted here."""

    database = app.database

    def __getattr__(self, name):
        return timed(name)(getattr(app, name))


def owed(subject):
    journal.note("owed", subject, time.time())
    return subject


def invoke(subject):
    app.invoke(note, owed(subject))


def invoke_with_a_key(subject):
    first = app.invoke(note, owed(subject), dedupe_key=subject)
    assert app.invoke(note, subject, dedupe_key=subject).id == first.id


def emit(subject):
    app.invoke(listen, owed(subject))
    app.emit("word", {"subject": subject})


def trigger(subject):
    app.emit("rung", owed(subject))


def cancel_and_read(subject):
    assert app.cancel(handle := app.invoke(note, subject, delay="1h"))
    assert app.get_execution(handle).status == "cancelled"


def call_an_entity(subject):
    app.invoke(sell, owed(subject), entity_id=RELEASE)
    app.get_state(tills, RELEASE)


def in_a_transaction(subject):
    with Session(app.database.engine) as session, session.begin():
        app.emit("rung", owed(f"{subject} rung"), session=session)
        app.invoke(listen, owed(subject), dedupe_key=subject, session=session)
        assert app.cancel(app.invoke(note, subject, session=session), session=session)
        app.emit("word", {"subject": subject}, session=session)


def rolled_back(subject):
    with Session(app.database.engine) as session:
        app.invoke(note, subject, session=session)
        app.invoke(sell, subject, entity_id=RELEASE, session=session)


def from_sql(subject):
    with app.database.engine.begin() as conn:
        for call in (
            "invoke('listen', to_jsonb(CAST(:subject AS text)), dedupe_key => :subject)",
            "emit('word', jsonb_build_object('subject', CAST(:subject AS text)))",
        ):
            conn.execute(sa.text(f"SELECT durable.{call}"), {"subject": subject})
    owed(subject)


def take_a_lease(subject):
    with app.lease(subject):
        pass


def restart(subject):
    """A new app checks the schema again, as a new process does."""
    with closing(build()) as restarted:
        restarted.invoke("note", owed(subject))


def hold_a_transaction(subject):
    """A slow request, which takes its tables in the opposite order to the migration's."""
    with Session(app.database.engine) as session, session.begin():
        app.schedule("yearly", note, subject, cron="0 0 29 2 *", session=session)
        time.sleep(0.1)
        app.invoke(note, owed(subject), session=session)


def keep_calling(*calls, pause):
    for number, call in enumerate(itertools.cycle(calls)):
        if stopping.wait(pause):
            return
        with suppress(Exception), timed(call.__name__):  # the checks tell of a failure
            call(f"{RELEASE} {call.__name__} {number}")


def keep_ordering():
    customer = Customer([Timed()], _CHILDREN, Random(1))
    while not stopping.wait(0.2):
        customer.order(_TRANSFERS_A_ROUND)
        time.sleep(0.2)
        customer.follow_up()
    customer.resume_amended()
    for reader in customer._readers:  # of streams, which may be far back in the backlog
        reader.join()
    kept = {name: getattr(customer, name) for name in KEPT}
    journal.path.with_name("customer.pickle").write_bytes(pickle.dumps(kept))


def main():
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    alone = (invoke, invoke_with_a_key, emit, trigger, cancel_and_read, call_an_entity)
    others = (in_a_transaction, rolled_back, from_sql, take_a_lease, restart)
    with ThreadPoolExecutor(4) as threads:
        running = [threads.submit(keep_calling, *each, pause=0.05) for each in (alone, others)]
        if RELEASE == "old":
            running.append(threads.submit(keep_calling, hold_a_transaction, pause=0.1))
            running.append(threads.submit(keep_ordering))
        while not stopping.wait(0.1):
            if any(each.done() for each in running):
                stopping.set()
    for each in running:
        each.result()


if __name__ == "__main__":
    main()
