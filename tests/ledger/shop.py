"""Handlers that follow a plan, and meet the fault that they are given."""

import threading
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from uuid import UUID

from durable import Call, ExecutionFailed, PermanentError, Retry, StepFailed, WaitTimeout
from durable.services import clock
from durable.services.permits.room import read_rooms
from tests.ledger.plans import BRANCHES
from tests.ledger.provider import Provider
from tests.support.barriers import PATIENCE
from tests.support.by_hand import HandWorker

RATE, PERIOD, TILL = 2, timedelta(minutes=20), "the till"


@dataclass
class Till:
    calls: list[UUID] = field(default_factory=list)


class Shop:
    def __init__(self, app):
        self.app = app
        brief = {"remove_on_complete": "3h", "remove_on_fail": "3h"}
        twice = Retry(attempts=2, delay="1m")
        app.task(self.node, name="node", retry=twice)
        app.task(self.node, name="brief node", retry=Retry(attempts=1), **brief)
        app.task(self.refund, name="refund", **brief)
        self.tills = app.entity("till", Till)
        self.tills.task(self.ring, retry=twice)
        self.tills.task(self.refund, **brief)
        self._bank = app.limit("bank", rate=(RATE, PERIOD), concurrency=1)
        self.worker = HandWorker(app)
        self._one_charge = threading.Lock()
        self.reset()

    def reset(self):
        self.provider, self.mistakes, self.fault = Provider(), [], None
        self.limited = []  # when each try under the limit began
        self.finished = set()  # the charges' steps that have been seen stored
        self.failed = set()  # what has had its one failure
        self.used = {}  # by execution and generation: the charges and children of its latest run

    def ring(self, ctx, job):
        ctx.state.calls.append(ctx.execution_id)
        self.node(ctx, *job)
        return len(ctx.state.calls)

    def node(self, ctx, place, plan):
        charges, children = self.used[ctx.execution_id, ctx._run.claim.generation] = [], []
        for index, move in enumerate(plan):
            key, here = str(index), (*place, index)
            if not isinstance(move, str):
                self._family(ctx, key, here, *move, children)
            elif move in ("charge", "limited", "unstorable"):
                call = self._charging(ctx, here, move)
                charges.append(ctx.step(key, call.fn, *call.args, **call.options))
            elif move == "charge or not":
                call = self._charging(ctx, here, move)
                with suppress(StepFailed):
                    once = call.options | {"retry": Retry(attempts=1)}
                    charges.append(ctx.step(key, call.fn, *call.args, **once))
            elif move == "tip":
                ctx.step(key, self._charge, ctx, here, move)
            elif move in BRANCHES:
                calls = [self._charging(ctx, (*here, n), it) for n, it in enumerate(BRANCHES[move])]
                charges += [it for it in ctx.parallel(key, calls, concurrency=2) if it is not None]
            elif move == "fail once":
                ctx.step(key, self._fail_once, here)
            elif move == "nap":
                ctx.sleep(key, "1h")
            elif move == "continue" and ctx.task != "till.ring":
                ctx.continue_as_new(arguments={"place": here, "plan": plan[index + 1 :]})

    def _charging(self, ctx, place, move):
        if move == "fail once":
            return Call(self._fail_once, place)
        return Call(
            self._charge,
            *(ctx, place, move),
            compensate="till.refund" if ctx.task == "till.ring" else "refund",
            limit=self._bank if move == "limited" else None,
            timeout="20ms" if self.fault == "step timeout" else None,
        )

    def _family(self, ctx, key, here, way, plans, children):
        task, options = "brief node" if len(plans[0]) == 2 else "node", {}
        jobs = [((*here, n), plan) for n, plan in enumerate(plans)]
        timeout = "30m" if "briefly" in way else None
        if "calls" in way and all(isinstance(move, str) for plan in plans for move in plan):
            task, options = "till.ring", {"entity_id": TILL}
        else:  # a call to the till has a payload, and a node has arguments
            jobs = [self.app.tasks[task].bind(*job) for job in jobs]
        if "deadline" in way:
            options = {"deadline": "30m"}
        if way.startswith("await"):
            ctx.invoke_and_wait(key, task, jobs[0], timeout=timeout, **options)
            return
        if way.startswith("map"):
            with suppress(*[WaitTimeout] * ("or not" in way)):
                ctx.map(key, task, jobs, concurrency=1, timeout=timeout, **options)
            return
        started = ctx.invoke_many(key, task, jobs, cancel_with_parent=True)
        children += [each.id for each in started]
        if way.startswith("each"):
            # Keyed by its place in the order, so that another order on a replay would show.
            for n, (child, _) in enumerate(
                ctx.as_completed(f"{key} each", started, timeout=timeout)
            ):
                if ctx.step(f"{key} got {n}", str, child) != str(child):
                    self.mistakes.append("as_completed gave another order on a replay")
            return
        known = ctx._run.journal.steps.get(f"{key} wait")
        try:
            if way == "gather":
                ctx.wait_for_all(f"{key} wait", started)
            elif way == "result":
                ctx.wait_for_result(f"{key} wait", started[0])
        except ExecutionFailed as error:
            is_news = known is None or known.status == "waiting"
            if is_news and self.app.get_execution(error.execution_id).status != "failed":
                self.mistakes.append(f"a parent was given a failure that has been retried: {error}")
            if error.error.startswith("PermanentError") != (error.cause is not None):
                self.mistakes.append(f"a parent was given the cause {error.cause!r} for: {error}")
            raise

    def _charge(self, ctx, place, move):
        run = ctx._run
        step = ctx.execution_id, run.claim.generation, run.open_steps.current.key
        with self._one_charge:
            fault, self.fault = self.fault, "lost reply" if self.fault == "lost replies" else None
            stored = run.journal.steps.get(step[-1])
            if step in self.finished or (stored and stored.status == "completed"):
                self.mistakes.append(f"step {step} ran again after it had finished")
            row = self.app.get_execution(ctx.execution_id)
            # A branch may have had its leave before another of its run paused them both.
            if row.is_paused and ("/" not in step[-1] or row.paused_at < run.claim.now):
                self.mistakes.append(f"step {step} began under a pause")
            if move == "limited":
                self._note_limited()
            if fault == "lost before":
                self.worker.lose(ctx)
            if fault in ("raise", "lost before"):
                raise ConnectionError
            kind = "tip" if move == "tip" else "charge"
            number = self.provider.act(ctx.idempotency_key, kind, place, step)
        if fault in ("lost reply", "lost replies"):
            raise TimeoutError
        if fault in ("lost", "lost, then cancel"):
            self.worker.lose(ctx)
        if fault == "timeout":
            self.worker.time_out(ctx)
        if fault == "step timeout" and move != "tip":
            ctx.cancel_event.wait(PATIENCE)
        if fault in ("cancel", "lost, then cancel"):
            self.app.cancel(ctx.execution_id)
        if fault == "pause":
            self.app.pause(ctx.execution_id)
        return object() if move == "unstorable" else number

    def _note_limited(self):
        with self.worker.pool.statement() as conn:
            self.limited.append(clock.now(conn))
            if read_rooms(conn, [self._bank])[self._bank.id].allowance.slots < 0:
                self.mistakes.append("more steps held the limit than it allows")

    def _fail_once(self, place):
        if place not in self.failed:
            self.failed.add(place)
            raise PermanentError("the supplier is down")

    def refund(self, ctx, number):
        def undo():
            if number % 3 == 2:
                self._fail_once(number)
            self.provider.act(ctx.idempotency_key, "refund", number)

        ctx.step("refund", undo)
