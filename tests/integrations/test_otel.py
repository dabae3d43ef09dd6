"""Traces, metrics and log records, as a real SDK and the logging module receive them."""

import asyncio
import logging
import subprocess
import sys
from collections import Counter
from contextlib import closing, suppress

import pytest
from opentelemetry import baggage, context
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, ParentBased
from opentelemetry.trace import StatusCode
from pydantic import BaseModel

from durable import Durable, PermanentError, Retry, Snooze, StepFailed
from durable.integrations.otel import instrument

SECRET = "4111-1111-1111-1111"
ONCE, TWICE = Retry(attempts=1), Retry(attempts=2, delay="1m")


class Collector:
    def __init__(self, app, sampler=None, **options):
        self._exporter, self._reader = InMemorySpanExporter(), InMemoryMetricReader()
        traces = TracerProvider(sampler, shutdown_on_exit=False)
        traces.add_span_processor(SimpleSpanProcessor(self._exporter))
        meters = MeterProvider([self._reader], shutdown_on_exit=False)
        self.providers = {"tracer_provider": traces, "meter_provider": meters}
        self.span = traces.get_tracer("host").start_as_current_span
        instrument(app, **self.providers, **options)

    def spans(self, name=None):
        return [span for span in self._exporter.get_finished_spans() if name in (None, span.name)]

    def family(self):
        """How often each (parent, child) pair of names occurs."""
        names = {span.context.span_id: span.name for span in self.spans()}
        return Counter((names.get(s.parent.span_id), s.name) for s in self.spans() if s.parent)

    def trace_ids(self):
        return {span.context.trace_id for span in self.spans()}

    def points(self, name):
        data = self._reader.get_metrics_data()
        return {
            tuple(point.attributes.values()): point
            for resource in (data.resource_metrics if data else ())
            for scope in resource.scope_metrics
            for metric in scope.metrics
            if metric.name == name
            for point in metric.data.data_points
        }

    def values(self, name):
        return {labels: point.value for labels, point in self.points(name).items()}


@pytest.fixture
def collector(app):
    return Collector(app)


def decline(*_):
    raise ConnectionError("the bank is away")


def test_one_trace_runs_from_the_request_through_steps_waits_events_and_children(
    app, collector, drain, clock
):
    @app.task
    def ship(ctx):
        ctx.transaction("label", lambda session: 1)

    @app.task(on_event="shipped")
    def notify(ctx, event):
        pass

    @app.task
    def fulfil(ctx):
        ctx.step("charge", int)
        ctx.sleep("cool off", "1h")
        ctx.wait_for_event("paid", "paid")
        ctx.invoke_and_wait("ship", ship)
        ctx.emit("tell", "shipped", {})

    with collector.span("POST /orders"):
        order = app.invoke(fulfil)
    drain()
    clock.advance("1h")
    drain()
    with closing(Durable(app.database.engine)) as webhook:
        webhook.emit("paid")
    drain()

    assert app.get_execution(order).status == "completed"
    assert len(collector.trace_ids()) == 1
    assert collector.family() == {
        ("POST /orders", "run fulfil"): 4,
        ("run fulfil", "step charge"): 1,  # a replayed step is not a span
        ("run fulfil", "run ship"): 1,
        ("run ship", "step label"): 1,
        ("run fulfil", "run notify"): 1,
    }
    runs = [span.attributes for span in collector.spans("run fulfil")]
    assert [run.get("durable.suspended_at") for run in runs] == ["cool off", "paid", "ship", None]
    assert [run["durable.run"] for run in runs] == [1, 2, 3, 4]
    assert {run["durable.execution_id"] for run in runs} == {str(order.id)}
    assert all(span.status.is_ok and not span.events for span in collector.spans())


def test_compensations_and_dead_letters_stay_in_the_trace(app, collector, drain):
    @app.task
    def refund(ctx, charge):
        pass

    @app.task
    def report(ctx, payload):
        pass

    @app.task(dead_letter=report)
    def fulfil(ctx):
        ctx.step("charge", int, compensate=refund)
        raise PermanentError("out of stock")

    app.invoke(fulfil)  # with no span around it, as from a script
    drain()

    assert len(collector.trace_ids()) == 1
    assert {child for parent, child in collector.family() if parent == "send"} == {
        "run fulfil",
        "run refund",
        "run report",
    }


def test_a_failing_step_is_an_error_on_each_attempt_but_not_for_a_run_that_catches_it(
    app, collector, drain, clock
):
    @app.task(retry=TWICE)
    def fulfil(ctx):
        with suppress(StepFailed):
            ctx.step("charge", decline)

    app.invoke(fulfil)
    drain()
    clock.advance("1h")
    drain()

    steps = collector.spans("step charge")
    assert [step.status.status_code for step in steps] == [StatusCode.ERROR] * 2
    assert [step.attributes["durable.attempt"] for step in steps] == [1, 2]
    assert [step.attributes["error.type"] for step in steps] == ["ConnectionError"] * 2
    assert steps[0].events[0].attributes["exception.message"] == "the bank is away"
    assert [run.status.is_ok for run in collector.spans("run fulfil")] == [False, True]


def test_a_snooze_is_no_error(app, collector, drain):
    def poll():
        raise Snooze("1h")

    app.invoke(app.task(lambda ctx: ctx.step("poll", poll), name="job"))
    drain()

    spans = collector.spans("step poll") + collector.spans("run job")
    assert [each.status.is_ok for each in spans] == [True, True]


@pytest.mark.parametrize(("sampler", "runs"), [(None, 4), (ParentBased(ALWAYS_OFF), 0)])
def test_an_execution_that_nothing_traced_is_one_trace_and_obeys_the_sampler(
    app, drain, clock, sampler, runs
):
    @app.task
    def nightly(ctx):
        ctx.sleep("pause", "1m")

    app.invoke_many(nightly, [None, None])
    collector = Collector(app, sampler)
    drain()
    clock.advance("1m")
    drain()

    assert len(collector.spans()) == runs
    assert len(collector.trace_ids()) == runs / 2


def test_a_batch_links_to_the_trace_of_each_member(app, collector, drain):
    @app.batch_task(size=2)
    def index(ctx, documents):
        pass

    for number in range(2):
        with collector.span("request"):
            app.invoke(index, number)
    drain()

    [batch] = collector.spans("run index")
    assert batch.parent is None
    assert batch.attributes["durable.batch.size"] == 2
    assert {link.context.span_id for link in batch.links} == {
        request.context.span_id for request in collector.spans("request")
    }
    assert collector.values("durable.runs") == {("index", "completed"): 2}


def test_baggage_reaches_the_handler_and_no_other_execution(app, collector, drain):
    @app.task
    def tenant(ctx):
        return baggage.get_baggage("tenant")

    attached = context.attach(baggage.set_baggage("tenant", "acme"))
    first = app.invoke(tenant)
    context.detach(attached)
    second = app.invoke(tenant)
    drain(concurrency=1)

    assert (first.result(), second.result()) == ("acme", None)


def test_instrumenting_twice_reports_once(app, collector, drain):
    instrument(app, **collector.providers)
    app.invoke(app.task(name="noop")(lambda ctx: None))
    drain()

    assert len(collector.spans("run noop")) == 1
    assert collector.values("durable.runs") == {("noop", "completed"): 1}


def test_runs_are_counted_by_outcome(app, collector, drain, clock):
    @app.task(retry=TWICE)
    def flaky(ctx):
        decline()

    @app.task
    def sleeper(ctx):
        ctx.sleep("nap", "1m")

    @app.task
    def quitter(ctx):
        ctx.step("quit", lambda: app.cancel(ctx.execution_id))

    for task in (flaky, sleeper, quitter):
        app.invoke(task)
    drain()
    clock.advance("1h")
    drain()

    assert collector.values("durable.runs") == {
        ("flaky", "retrying"): 1,
        ("flaky", "failed"): 1,
        ("sleeper", "suspended"): 1,
        ("sleeper", "completed"): 1,
        ("quitter", "cancelled"): 1,
    }


def test_a_run_that_times_out_is_counted_while_its_thread_is_still_stuck(
    app, collector, drain, gate
):
    @app.task(timeout="50ms", retry=ONCE)
    def stuck(ctx):
        gate.pass_through()

    app.invoke(stuck)
    drain()

    assert collector.values("durable.runs") == {("stuck", "failed"): 1}


def test_start_delay_counts_from_when_it_was_due_and_only_for_the_first_run(
    app, collector, drain, clock
):
    @app.task
    def remind(ctx):
        ctx.sleep("nap", "1m")

    app.invoke(remind, delay="1d")
    for wait in ("1d 1h", "1d"):
        clock.advance(wait)
        drain()

    delay = collector.points("durable.start_delay")["remind",]
    assert delay.count == 1
    assert 3600 <= delay.sum < 3600 + 120


def test_the_backlog_is_read_from_the_database(app, collector, clock):
    app.invoke_many("mail", [1, 2, 3], queue="outbox")
    app.invoke("mail", 4, queue="outbox", delay="1d")
    clock.advance("1h")

    assert collector.values("durable.queue.executions") == {
        ("outbox", "ready"): 3,
        ("outbox", "delayed"): 1,
        ("outbox", "blocked"): 0,
        ("outbox", "running"): 0,
        ("outbox", "waiting"): 0,
    }
    assert 3600 <= collector.values("durable.queue.oldest_wait")["outbox",] < 3600 + 120


def test_the_backlog_can_be_left_to_another_process(app):
    collector = Collector(app, backlog=False)
    app.invoke("mail", queue="outbox")

    assert collector.values("durable.queue.executions") == {}


@pytest.mark.slow
def test_without_instrument_nothing_is_imported_or_stored(url):
    program = """
import sys
from durable import Durable, Worker

app = Durable(sys.argv[1])
handle = app.invoke(app.task(name="noop")(lambda ctx: ctx.step("one", int)))
Worker(app).drain()
execution = app.get_execution(handle)
print(execution.status, execution.origin, any("opentelemetry" in name for name in sys.modules))
"""
    printed = subprocess.check_output([sys.executable, "-c", program, url], text=True)

    assert printed.split() == ["completed", "None", "False"]


def test_log_records_carry_the_execution_the_task_and_the_attempt(app, drain, clock, caplog):
    @app.task(retry=TWICE)
    def fulfil(ctx):
        ctx.logger.info("charging", extra={"shop": "north"})
        ctx.step("charge", decline)

    caplog.set_level(logging.INFO, "durable")
    order = app.invoke(fulfil)
    drain()
    clock.advance("1h")
    drain()

    records = [record for record in caplog.records if hasattr(record, "execution_id")]
    assert {(record.execution_id, record.task) for record in records} == {(str(order.id), "fulfil")}
    assert [(record.name, record.levelname, record.attempt) for record in records] == [
        ("durable.task", "INFO", 1),
        ("durable", "WARNING", 1),
        ("durable.task", "INFO", 2),
        ("durable", "ERROR", 2),
    ]
    assert records[0].shop == "north"


class Card(BaseModel):
    number: int


def test_no_payload_result_or_event_reaches_a_log_or_a_span(app, collector, drain, clock, caplog):
    @app.task(retry=TWICE)
    def fulfil(ctx, card):
        ctx.step("copy", str, card)
        ctx.wait_for_event("paid", "paid", match={"card": card})
        ctx.step("charge", decline, card)

    @app.task
    def wrong_payload(ctx, card: Card):
        pass

    @app.task
    def wrong_result(ctx, card) -> Card:
        return {"number": card}

    @app.task
    def wrong_step_result(ctx, card):
        ctx.step("read", lambda: {"number": card}, returns=Card)

    @app.task
    def wrong_event(ctx, card):
        ctx.wait_for_event("paid", "paid", returns=Card)

    caplog.set_level(logging.DEBUG, "durable")
    for task in (fulfil, wrong_result, wrong_step_result, wrong_event):
        app.invoke(task, SECRET, meta={"card": SECRET})
    with closing(Durable(app.database.engine)) as other_service:
        other_service.invoke("wrong_payload", {"number": SECRET})
    app.emit("paid", {"card": SECRET, "number": SECRET})
    drain()
    clock.advance("1h")
    drain()

    complaints = {record.task for record in caplog.records if record.levelno >= logging.WARNING}
    assert complaints == set(app.tasks)
    assert SECRET not in caplog.text
    assert SECRET not in repr([vars(record) for record in caplog.records])
    assert SECRET not in "".join(span.to_json() for span in collector.spans())


def test_overlapping_steps_are_children_of_their_run_and_a_suspension_is_no_error(
    app, collector, drain, clock
):
    both = asyncio.Barrier(2)

    async def call(name):
        await both.wait()
        with collector.span(f"GET {name}"):
            await both.wait()

    def query(*_):
        with collector.span("SELECT"):
            pass

    @app.task
    async def ship():
        pass

    @app.task
    async def fulfil(ctx):
        await asyncio.gather(
            ctx.step("a", call, "a"), ctx.step("b", call, "b"), ctx.step("c", query)
        )
        await ctx.sleep("cool off", "1h")
        await ctx.transaction("d", query)
        await ctx.invoke_and_wait("ship", ship)

    with collector.span("POST /orders"):
        app.invoke(fulfil)
    drain()
    clock.advance("1h")
    drain()

    assert collector.family() == {
        ("POST /orders", "run fulfil"): 3,
        **{("run fulfil", f"step {key}"): 1 for key in "abcd"},
        **{(f"step {key}", f"GET {key}"): 1 for key in "ab"},
        **{(f"step {key}", "SELECT"): 1 for key in "cd"},
        ("run fulfil", "run ship"): 1,
    }
    runs = [span.attributes for span in collector.spans("run fulfil")]
    assert [run.get("durable.suspended_at") for run in runs] == ["cool off", "ship", None]
    assert {span.status.status_code for span in collector.spans()} == {StatusCode.UNSET}


def test_a_failed_try_of_an_async_handler_marks_its_step_and_its_run(app, collector, drain):
    @app.task(retry=TWICE)
    async def pay(ctx):
        await asyncio.gather(ctx.step("charge", decline), ctx.step("note", int))

    app.invoke(pay)
    drain()
    errors = {span.name: span.attributes.get("error.type") for span in collector.spans()}
    assert errors == {"send": None, "step note": None} | dict.fromkeys(
        ("step charge", "run pay"), "ConnectionError"
    )
