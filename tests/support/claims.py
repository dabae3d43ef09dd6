"""Playing a worker by hand, so that a test decides what each transaction does, and when."""

from datetime import timedelta
from itertools import count
from uuid import uuid4

from durable.models import Status, StepKind
from durable.services import leases
from durable.services.events.consume import Interest
from durable.services.executions.fence import Fence, Verdict
from durable.services.executions.finish import Ending
from durable.services.executions.insert import insert_executions
from durable.services.executions.invoke import invoke
from durable.services.executions.options import requests
from durable.services.runs.claim import Claimant, claim
from durable.services.runs.outcomes import (
    Backoff,
    Release,
    Suspend,
)
from durable.services.runs.settle import settle
from durable.services.steps.save import Attachment, StepWrite, save_steps
from durable.services.steps.wait import Undecided, Wait, evaluate_waits
from durable.tasks import EndPolicy
from durable.values.failures import Failure
from durable.values.matching import pattern

_numbers = count(1)
KEEP = EndPolicy()
REMOVE_AT_ONCE = EndPolicy(timedelta(0), timedelta(0))


class Puppeteer:
    """Each verb on a `Puppet` commits by itself, unless it is given a connection."""

    def __init__(self, engine):
        self.engine = engine
        self.claimant = Claimant(uuid4(), "puppeteer", [])
        with engine.begin() as conn:
            leases.acquire(conn, "puppeteer", uuid4(), timedelta(hours=1))

    def running(self, **options):
        with self.engine.begin() as conn:
            return self.claim(conn, invoke(conn, "puppet", queue="stage", **options).id)

    def claim(self, conn, execution_id):
        [claimed] = claim(conn, self.claimant, next(_numbers), [], 1, [execution_id])
        return Puppet(self, claimed.id, claimed.token)

    def do(self, conn, action):
        if conn is not None:
            return action(conn)
        with self.engine.begin() as conn:
            return action(conn)

    def settle(self, *outcomes, conn=None):
        return self.do(conn, lambda conn: settle(conn, outcomes).verdicts)


class Puppet:
    """A claimed execution."""

    def __init__(self, puppeteer, execution_id, token):
        self._puppeteer, self.id, self.token = puppeteer, execution_id, token

    def completion(self, care=KEEP):
        return Ending(self.id, Status.COMPLETED, self.token, '"done"', care)

    def failure(self, care=KEEP):
        return Ending(self.id, Status.FAILED, self.token, None, care, Failure("boom"))

    def suspension(self, key="wait", write=None):
        return Release(self.id, self.token, Suspend(key, write), KEEP)

    def nap(self):
        return self.suspension("nap", self.step("nap", StepKind.SLEEP, timeout=3600))

    def backoff(self):
        return Release(self.id, self.token, Backoff(60, 1, Failure("oops")))

    def step(self, key, kind=StepKind.STEP, **fields):
        fields |= {"key": key, "kind": kind, "position": next(_numbers)}
        return StepWrite(Fence(self.id, self.token), fields)

    def save(self, write, conn=None):
        return self._puppeteer.do(conn, lambda conn: save_steps(conn, [write])[0].verdict)

    def spawn(self, conn=None):
        """Start a linked child. Returns the verdict, and the id that the child would have."""
        family = {"parent_id": self.id, "role": "linked"}
        [child] = requests("puppet", [None], {"queue": "stage"}, family)
        write = self.step(str(child.row["id"]), StepKind.INVOKE, adds_dependents=True)
        return self.save(
            write._replace(attached=[Attachment(insert_executions, [child.row])]), conn
        ), child.row["id"]

    def running_child(self):
        _, child = self.spawn()
        return self._puppeteer.do(None, lambda conn: self._puppeteer.claim(conn, child))

    def wait(self, *branches, timeout=None, kind=StepKind.WAIT_FOR_ANY, child=None):
        """A wait on these executions and event names."""
        named = {
            str(n): Interest(on, pattern(on, None), None) if isinstance(on, str) else on.id
            for n, on in enumerate(branches)
        }
        return Wait(Fence(self.id, self.token), "wait", 0, kind, timeout, named, child and child.id)

    def evaluate(self, *branches, **options):
        return self._puppeteer.do(
            None, lambda c: evaluate_waits(c, [self.wait(*branches, **options)])[0]
        )

    def prepare_to_suspend(self, *branches, **options):
        while (answer := self.evaluate(*branches, **options)) is Verdict.BUSY:
            pass
        assert answer is Undecided.SUSPEND

    def suspend_on(self, *branches, **options):
        self.prepare_to_suspend(*branches, **options)
        assert self._puppeteer.settle(self.suspension()) == [Verdict.OK]
