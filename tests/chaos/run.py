"""One run: rounds of transfers, a fault in the middle of each, and then the checks."""

import re
import time
from collections import Counter
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from random import Random
from typing import NamedTuple

import sqlalchemy as sa

from durable.models import Execution, Schedule
from durable.sql.tables import leases
from tests.chaos import bank, checker
from tests.chaos.customer import Customer, insist
from tests.chaos.evidence import Evidence
from tests.chaos.fleet import Fleet
from tests.chaos.servers import listing
from tests.faults.processes import Journal

# How often each is injected.
WORKER_FAULTS = {
    "sigkill": 15,
    "sigstop": 14,
    "sigterm": 3,
    "hang": 2,
    "deploy": 2,
    "cut connections": 13,
    "lost replies": 17,
    "silent network": 14,
}
FAULTS = WORKER_FAULTS | {"terminated backends": 14, "server crash": 2, "failover": 4}
CITUS_FAULTS = WORKER_FAULTS | {"moved cell": 0}
_STALLED = 45  # seconds without progress, after which the checks say what is left


class Report(NamedTuple):
    seconds: float
    transfers: Counter
    faults: Counter
    counts: dict[str, int]
    violations: dict[str, list[str]]
    evidence: Evidence

    @property
    def failed_checks(self):
        return {name: found for name, found in self.violations.items() if found}


def run(
    logs: Path,
    servers,
    *,
    seed,
    transfers,
    faults,
    kinds=FAULTS,
    workers=4,
    lease=2,
    cells=1,
    children=40,
    fenced=True,
    progress=iter,
) -> Report:
    """`logs` is an empty folder for the workers' and the servers' output. `lease` is in seconds.

    `progress` passes on the faults, and may end the run early by leaving out the rest.
    """
    began, random = time.monotonic(), Random(seed)
    journal, schedule = Journal(logs / "steps.jsonl"), _schedule(faults, kinds, random)
    injected = Counter()
    build = bank.build if fenced else bank.build_unfenced
    with ExitStack() as stack:
        stack.enter_context(servers)
        stack.callback(lambda: (logs / "postgres.log").write_text(servers.read_log()))
        app = stack.enter_context(closing(bank.build(listing(servers.urls), journal)))
        apps = [stack.enter_context(closing(each)) for each in servers.prepare(app, cells)]
        bank.open_accounts(app.database.engine)
        customer = Customer(apps, children, Random(f"orders {seed}"))
        options = {} if apps == [app] else {"schemas": [each.database.schema for each in apps]}
        with Fleet(
            servers.urls,
            lambda url, release: partial(build, url, journal, release),
            workers,
            logs,
            lease,
            **options,
        ) as fleet:
            for number, fault in enumerate(progress(schedule), 1):
                share = transfers * number // faults - len(customer.transfers)
                customer.order(share - share // 5)
                _await_at_most(share // 2, _unstarted, apps, fleet.supervise)
                time.sleep(random.uniform(0, 0.05))
                _inject(fault, number, servers, fleet, customer, random)
                injected[fault] += 1
                customer.order(share // 5)  # in the thick of it
                fleet.roll()
                customer.follow_up()
            servers.await_calm()
            fleet.await_calm()
            customer.resume_amended()
            customer.repeat_what_may_be_lost(servers.losses)
            _await_at_most(0, _unfinished, apps, lambda: (fleet.supervise(), customer.mend()))
            (logs / "left.txt").write_text("".join(insist(_what_is_left, cell) for cell in apps))
            fleet.show_stacks()
        evidence = Evidence(apps, customer, journal, servers, fleet)
    return Report(
        seconds=time.monotonic() - began,
        transfers=Counter(str(row.status) for _, row in evidence.transfers),
        faults=injected,
        counts=_counts(evidence, servers.moves),
        violations=checker.check(evidence),
        evidence=evidence,
    )


def _schedule(count, weights, random):
    """Every kind of fault once, if there is room, and the rest by their weights.

    One that has no weight comes just once, half-way.
    """
    kinds, once = (
        [kind for kind in weights if weights[kind]],
        [k for k in weights if not weights[k]],
    )
    drawn = random.choices(list(weights), weights.values(), k=max(count - len(weights), 0))
    schedule = kinds[: count - len(once)] + drawn
    random.shuffle(schedule)
    return schedule[: count // 2] + once + schedule[count // 2 :]


def _inject(fault, number, servers, fleet, customer, random):
    match fault:
        case "terminated backends":
            servers.terminate_backends()
        case "server crash":
            servers.crash(random.uniform(0.2, 1.5) * fleet.lease)
        case "failover":
            # Mostly short, so that many runs have their claim before the cut and a step after it.
            servers.fail_over(0.03 * 30 ** random.random())
        case "moved cell":
            servers.move_a_cell()
        case "hang":
            customer.order_a_hang(number)
        case "deploy":
            fleet.release = bank.NEW if fleet.release == bank.OLD else bank.OLD
            customer.resume_amended()
        case _:
            fleet.inject(fault, random)


def _counts(evidence, moves):
    """What the run has exercised."""
    retries, log = Counter(evidence.customer.retries.values()), evidence.worker_log
    answers = Counter(evidence.patches.values())
    counts = {
        "executions": evidence.execution_count,
        "transactional steps committed": len(evidence.ledger),
        "claims taken over": sum(map(int, re.findall(r"took over (\d+)", log))),
        "repeated calls of a step": len(evidence.ran) - len({entry[:2] for entry in evidence.ran}),
        "timers' ticks run": sum(map(len, evidence.plans.values())),
        "timers' ticks dropped": sum(
            "its timer" in str(e.error) for e in evidence.executions.values()
        ),
        "hung workers": len(evidence.hung),
        "failed executions retried": sum(entry.leg == "mended" for entry in evidence.ledger),
        "cancelled transfers retried": retries[True],
        "retries refused": retries[False],
        "guards that took the new path": answers[True],
        "guards that kept the old path": answers[False],
    }
    if evidence.losses:
        counts["acknowledged transfers lost"] = len(evidence.lost_transfers)
        counts["recorded steps lost, and run again"] = len(evidence.lost_steps)
    for began, ended in moves:
        meanwhile = sum(began < entry.ended < ended for entry in evidence.ledger)
        counts[f"transactional steps in the {ended - began:.0f} s of the move"] = meanwhile
    return counts


_unstarted = Execution.ready & Execution.task.in_(bank.TRANSFERS) & (Execution.runs == 0)
_unfinished = sa.or_(
    Execution.ended_at.is_(None),
    Execution.remove_at.is_not(None),
    Execution.entity_id.in_(sa.select(Schedule.entity_id)),
    (Execution.task == "payout") & (Execution.status == "failed"),
)


def _what_is_left(cell):
    """Who has each unfinished execution, and which sessions might hold it. Ask while they live."""
    e, locker = Execution, sa.literal_column("xmax::text")
    queries = (
        sa.select(e.id, e.task, e.status, e.ready, e.run_at, e.worker_id, locker).where(
            _unfinished
        ),
        sa.select(leases.c.name, leases.c.expires_at, sa.func.now()),
        sa.text(
            "SELECT pid, backend_xid::text, xact_start, state, wait_event, pg_blocking_pids(pid), "
            "left(query, 200) FROM pg_stat_activity WHERE xact_start IS NOT NULL"
        ),
    )
    with cell.database.pool.transaction() as conn:
        return "".join(f"{' '.join(map(str, row))}\n" for it in queries for row in conn.execute(it))


def _await_at_most(most, condition, cells, meanwhile):
    def count(cell):
        with cell.database.pool.transaction() as conn:
            return conn.scalar(sa.select(sa.func.count()).where(condition))

    fewest, give_up = float("inf"), None
    while (left := sum(insist(count, cell) for cell in cells)) > most:
        if left < fewest:
            fewest, give_up = left, time.monotonic() + _STALLED
        elif time.monotonic() > give_up:
            return
        meanwhile()
        time.sleep(0.03 * len(cells) if most else 0.2)
