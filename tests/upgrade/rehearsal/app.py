"""The last release's bank, and tasks for the calls that its customer does not make."""

import os
import time
from dataclasses import dataclass, field

import sqlalchemy as sa

from durable.models.settings import REVISION
from tests.chaos import bank
from tests.faults.processes import Journal

RELEASE = os.environ["REHEARSAL_RELEASE"]
journal = Journal(os.environ["REHEARSAL_JOURNAL"])
_RECORD = sa.text("INSERT INTO effects VALUES (:subject, :revision)")  # it has no unique key


def build():
    return bank.build(None, journal, bank.OLD if RELEASE == "old" else bank.NEW)


@dataclass
class Till:
    sales: list[str] = field(default_factory=list)


app = build()
tills = app.entity("till", Till)


def record(session, subject):
    session.execute(_RECORD, {"subject": subject, "revision": REVISION})


@app.task
def note(ctx, subject: str):
    ctx.transaction("note", record, subject)


@app.task
def listen(ctx, subject: str):
    ctx.wait_for_event("word", "word", match={"subject": subject})
    ctx.transaction("note", record, subject)


@app.task(on_event="rung")
def answer(ctx, subject: str):
    ctx.transaction("note", record, subject)


@tills.task
def sell(ctx, subject: str):
    ctx.state.sales.append(subject)
    ctx.transaction("note", record, subject)


@app.task
def tick(ctx):
    ctx.transaction("note", record, f"tick {ctx.scheduled_for.timestamp():.0f}")


@app.task
def outlast(ctx):
    """Its step is still running when the last release's worker stops."""

    def charge():
        journal.note("charged", RELEASE, ctx.idempotency_key)
        time.sleep(3600 * (RELEASE == "old"))

    ctx.step("charge", charge)


@app.task(rate_limit=(1_000_000_000, "30d"))
def archived(ctx, sleeps: bool):
    """The history is made of copies of its executions."""
    ctx.step("charge", dict, amount=42)
    if sleeps:
        ctx.sleep("a year", "365d")
