"""One run: rounds of transfers, a fault in the middle of each, and then the checks."""

import re
import tempfile
import time
from collections import Counter
from contextlib import closing
from functools import partial
from pathlib import Path
from random import Random
from typing import NamedTuple

import sqlalchemy as sa

from durable.local import LocalPostgres
from durable.models import Execution
from tests.chaos import bank, checker
from tests.chaos.customer import Customer, insist
from tests.chaos.fleet import FAULTS, Fleet
from tests.faults.processes import Journal

_STALLED = 45  # seconds without progress, after which the checks say what is left
_SETTINGS = {"fsync": "off", "deadlock_timeout": "100ms", "max_connections": "300"}


class Report(NamedTuple):
    seconds: float
    executions: int
    transfers: Counter
    transactions: int
    repeats: int  # calls of a step's function beyond the first
    takeovers: int
    faults: Counter
    violations: dict[str, list[str]]
    evidence: checker.Evidence

    @property
    def failed_checks(self):
        return {name: found for name, found in self.violations.items() if found}


def run(logs: Path, *, seed, transfers, faults, workers=4, fenced=True, progress=iter) -> Report:
    """`logs` is an empty folder for the workers' and the server's output."""
    began, random = time.monotonic(), Random(seed)
    journal, worker_log = Journal(logs / "steps.jsonl"), logs / "workers.log"
    build = bank.build if fenced else bank.build_unfenced
    with (
        tempfile.TemporaryDirectory(prefix="durable-chaos-") as folder,
        LocalPostgres(folder, settings=_SETTINGS) as server,
        closing(bank.build(url := server.create_database("bank"), journal)) as app,
    ):
        app.migrate()
        bank.open_accounts(engine := app.database.engine)
        customer = Customer(app, Random(f"orders {seed}"))
        with Fleet(
            server, url, lambda via: partial(build, via, journal), workers, worker_log
        ) as fleet:
            for number, fault in enumerate(progress(_schedule(faults, random)), 1):
                share = transfers * number // faults - len(customer.transfers)
                customer.order(share)
                _await_at_most(share // 2, _unstarted, engine, fleet)
                time.sleep(random.uniform(0, 0.05))
                fleet.inject(fault, random)
                customer.follow_up()
            fleet.await_calm()
            _await_at_most(0, _unfinished, engine, fleet)
        (logs / "postgres.log").write_text(server_log := server.log_file.read_text())
        with engine.connect() as conn:
            evidence = checker.Evidence(conn, customer, journal, server_log, worker_log.read_text())
    return Report(
        seconds=time.monotonic() - began,
        executions=evidence.execution_count,
        transfers=Counter(str(row.status) for _, row in evidence.transfers),
        transactions=len(evidence.ledger),
        repeats=len(evidence.ran) - len({entry[:2] for entry in evidence.ran}),
        takeovers=sum(map(int, re.findall(r"took over (\d+)", worker_log.read_text()))),
        faults=fleet.injected,
        violations=checker.check(evidence) | {"no worker gave up": fleet.surprises},
        evidence=evidence,
    )


def _schedule(count, random):
    """Every kind of fault once, if there is room, and the rest by their weights."""
    kinds = list(FAULTS)
    schedule = kinds[:count] + random.choices(kinds, FAULTS.values(), k=max(count - len(kinds), 0))
    random.shuffle(schedule)
    return schedule


_unstarted = Execution.ready & (Execution.task == "transfer") & (Execution.runs == 0)
_unfinished = Execution.ended_at.is_(None) | Execution.remove_at.is_not(None)


def _await_at_most(most, condition, engine, fleet):
    def count():
        with engine.connect() as conn:
            return conn.scalar(sa.select(sa.func.count()).where(condition))

    fewest, give_up = float("inf"), None
    while (left := insist(count)) > most:
        if left < fewest:
            fewest, give_up = left, time.monotonic() + _STALLED
        elif time.monotonic() > give_up:
            return
        fleet.supervise()
        time.sleep(0.02 if most else 0.2)
