"""One rehearsal: the last release at work, the changelog's steps, and then the checks."""

import pickle
import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from tests.chaos import bank, checker
from tests.chaos.customer import Customer
from tests.chaos.evidence import Evidence
from tests.citus.cluster import ask
from tests.faults.processes import Journal
from tests.support.barriers import PATIENCE, backend_pid, blocked_by, eventually
from tests.support.invariants import broken_invariants
from tests.upgrade.rehearsal import checks
from tests.upgrade.rehearsal.releases import ROOT, Release, check_out

WORKERS = 2  # of each release
HISTORY = "archived"  # its task
_HERE = __package__
_REFUSAL = "workers_need_a_newer_release_of_durable"
_DIGEST = f"""
    SELECT count(*), sum(hashtext(concat(e.id, e.status, run_at, runs, e.result, key, s.result)))
    FROM durable.executions e JOIN durable.steps s ON s.execution_id = e.id
    WHERE task = '{HISTORY}'
"""
_COUNTED_BEFORE = f"""
    SELECT (SELECT sum(count) FROM durable.starts WHERE task = '{HISTORY}') + sum(count)
    FROM durable.limit_starts
"""
_COUNTED_AFTER = "SELECT sum(count) FROM durable.starts WHERE counts_until > now() + '1 day'"
_UNFINISHED = f"""
    SELECT count(*) FROM durable.executions WHERE task <> '{HISTORY}'
        AND (ended_at IS NULL OR remove_at IS NOT NULL OR task = 'payout' AND status = 'failed')
"""
_CARRIED_OVER = """
    SELECT count(*) FROM durable.executions
    WHERE task = 'transfer' AND started_at < to_timestamp(%s) AND ended_at > to_timestamp(%s)
"""


class Report(NamedTuple):
    violations: dict[str, list[str]]
    record: checks.Record
    evidence: Evidence
    migration_log: str

    @property
    def failed_checks(self):
        return {name: found for name, found in self.violations.items() if found}


def changelog_steps():
    """The first sentence of each step of the newest "How to upgrade"."""
    section = (ROOT / "CHANGELOG.md").read_text().split("### How to upgrade")[1].split("\n#")[0]
    steps = re.findall(r"^\d+\. (.*?[.:])\s", section, re.MULTILINE | re.DOTALL)
    return [" ".join(step.split()) for step in steps]


class Rehearsal(ExitStack):
    """`servers` is as for a chaos run. `logs` is an empty folder, and the times are in seconds."""

    def __init__(self, servers, logs, *, size, lease, linger, stop_first=False, say=print):
        super().__init__()
        self._servers, self._logs, self._say = servers, logs, say
        self._size, self._lease, self._linger, self._stop_first = size, lease, linger, stop_first
        self._journal = Journal(logs / "journal.jsonl")
        self._surprises = []

    def run(self):
        with self:
            self._set_up()
            self._old_workers = self._start_workers(self._old)
            eventually(lambda: self._journal.read("charged"), "the old workers start")
            self._callers = [self._start_callers(self._old, "old")]
            for number, step in enumerate(changelog_steps(), 1):
                self._say(f"{number}. {step}")
                STEPS[step](self)
            self._wind_down()
            return self._report()

    def change_the_code(self):
        """The bank needs none of them."""

    def stop_the_old_workers_if_asked(self):
        if self._stop_first:
            self._stop(self._old_workers)

    def migrate(self):
        with ThreadPoolExecutor(1) as thread:
            with self._app.database.engine.begin() as report:
                # It outlasts the longest wait that a call may have, so the migration must give way.
                report.exec_driver_sql("SELECT FROM durable.executions LIMIT 1")
                pid, began = backend_pid(report), time.time()
                migrating = thread.submit(self._new.run, "migrate", "durable", "migrate")
                while not (blocked_by(self._app.database.engine, pid) or migrating.done()):
                    time.sleep(0.05)
                time.sleep(checks.LONGEST_CALL + 0.5)
            migrating.result()
        self._migration = began, time.time()

    def check_the_new_code(self):
        self._new.run("check", "durable", "check", f"{_HERE}.app:app")

    def replace_the_workers(self):
        self._new_workers = self._start_workers(self._new)
        if not self._stop_first:
            for name in self._old_workers:
                eventually(lambda name=name: _REFUSAL in self._old.read_log(name), f"{name} stops")
            self._stop(self._old_workers)

    def deploy_what_retries(self):
        """The operator who mends payouts is part of the old callers, and has dismissed nothing."""
        time.sleep(self._linger)

    def deploy_the_callers(self):
        self._callers.append(self._start_callers(self._new, "new"))

    def _set_up(self):
        self.enter_context(self._servers)
        self.callback(lambda: (self._logs / "postgres.log").write_text(self._servers.read_log()))
        [self._url] = self._servers.urls
        folders = check_out(Path(self.enter_context(tempfile.TemporaryDirectory())))
        self._old, self._new = (
            self.enter_context(Release(folder, self._url, self._logs)) for folder in folders
        )
        self._say(f"Storing {self._size:,} executions with the last release")
        self._old.run("seed", f"{_HERE}.seed", self._size)
        if ask(self._url, "SELECT 1 FROM pg_extension WHERE extname = 'citus'"):
            ask(self._url, "SELECT citus_schema_distribute('durable')")
        self._history = ask(self._url, _DIGEST) + ask(self._url, _COUNTED_BEFORE)
        self._app = self.enter_context(closing(bank.build(self._url, self._journal)))

    def _start_workers(self, release):
        command = ["durable", "worker", f"{_HERE}.app:app", "--concurrency=8"]
        command += [f"--lease={self._lease}s", "--shutdown-timeout=5s"]
        return {(name := f"worker-{n}"): release.start(name, *command) for n in range(WORKERS)}

    def _start_callers(self, release, name):
        impatient = f"-c lock_timeout={checks.LONGEST_CALL}s"
        callers = release.start("callers", f"{_HERE}.callers", PGOPTIONS=impatient)
        eventually(lambda: any(call[0] == name for call in self._journal.read("call")))
        time.sleep(self._linger)
        return callers

    def _stop(self, workers):
        for worker in workers.values():
            worker.terminate()
        for worker in workers.values():
            worker.wait(PATIENCE)

    def _wind_down(self):
        self._say("Letting the work end")
        for callers in self._callers:
            callers.terminate()
        statuses = [callers.wait(10 * PATIENCE) for callers in self._callers]
        assert not any(statuses), self._old.read_log("callers") + self._new.read_log("callers")
        self._customer = Customer([self._app], 0, None)
        vars(self._customer).update(pickle.loads((self._logs / "customer.pickle").read_bytes()))
        self._app.pause_schedule("ticks")
        fewest, give_up = float("inf"), None
        while left := ask(self._url, _UNFINISHED)[0][0]:
            if left < fewest:
                fewest, give_up = left, time.monotonic() + PATIENCE + self._lease
            elif time.monotonic() > give_up:
                break  # the checks say what is left
            self._customer.mend()
            time.sleep(0.5)
        self._stop(self._new_workers)

    def _report(self):
        url, journal = self._url, self._journal
        new_logs = "".join(map(self._new.read_log, self._new_workers))
        fleet = SimpleNamespace(
            read_log=lambda: "".join(map(self._old.read_log, self._old_workers)) + new_logs,
            surprises=re.findall(r".*(?:CRITICAL|starting another).*", new_logs),
        )
        evidence = Evidence([self._app], self._customer, journal, self._servers, fleet, HISTORY)
        tills = ask(url, "SELECT id, state FROM durable.entities WHERE name = 'till'")
        record = checks.Record(
            calls=[checks.Call(*each) for each in journal.read("call")],
            migration=self._migration,
            owed=dict(journal.read("owed")),
            effects=ask(url, "SELECT * FROM effects"),
            sales={"old": [], "new": []} | {name: state["sales"] for name, state in tills},
            charges=journal.read("charged"),
            history=(self._history, ask(url, _DIGEST) + ask(url, _COUNTED_AFTER)),
            transfers_carried_over=ask(url, _CARRIED_OVER, *[self._migration[1]] * 2)[0][0],
        )
        with self._app.database.engine.connect() as conn:
            broken = [f"{what}: {ids}" for what, ids in broken_invariants(conn).items()]
        violations = checks.check(record) | checker.check(evidence) | {"rows agree": broken}
        return Report(violations, record, evidence, self._new.read_log("migrate"))


# The rehearsal takes the steps in the changelog's order, and fails on one that it does not know.
STEPS = {
    "Make the changes below that apply to your code.": Rehearsal.change_the_code,
    "If your steps can take more than a few seconds, stop the old workers, so that those steps "
    "finish.": Rehearsal.stop_the_old_workers_if_asked,
    "Run `durable migrate`.": Rehearsal.migrate,
    "Run `durable check` with the new code.": Rehearsal.check_the_new_code,
    "Replace the old workers with new ones, which take over their work.": (
        Rehearsal.replace_the_workers
    ),
    "Deploy the dashboard and whatever else retries executions next, and fork nothing until "
    "you have.": Rehearsal.deploy_what_retries,
    "Deploy the other callers when it suits you.": Rehearsal.deploy_the_callers,
}
