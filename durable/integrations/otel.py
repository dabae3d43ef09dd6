"""OpenTelemetry traces and metrics. Nothing here is imported or run until `instrument(app)`."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from uuid import UUID

from opentelemetry import context, metrics, propagate, trace
from opentelemetry.metrics import CallbackOptions, Observation
from opentelemetry.trace import Link, Span, SpanKind, StatusCode, TraceFlags

from durable.app import Durable
from durable.db.pool import Timeouts
from durable.errors import StepFailed
from durable.models.execution import step_of
from durable.runtime.hooks import RunEnded, RunSuspended, StepTry
from durable.runtime.replay.batch import AsyncBatchContext, BatchContext
from durable.runtime.replay.context.base import BaseContext
from durable.runtime.replay.run import Interrupt
from durable.runtime.worker.containment import is_outage, reason
from durable.runtime.worker.logs import current_cell
from durable.services import QueueStats, queue_stats
from durable.tasks import Snooze
from durable.values.encoding.secrets import MASK
from durable.values.failures import describe
from durable.values.names import MAX_TEXT

log = logging.getLogger("durable")

_SCOPE = "durable"
_COUNTING = Timeouts(statement=5)  # so that a locked cell does not cost the others their figures
_DELAY_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900, 3600)
_run_span: ContextVar[Span] = ContextVar("durable_run_span")


def instrument(
    app: Durable,
    *,
    tracer_provider: trace.TracerProvider | None = None,
    meter_provider: metrics.MeterProvider | None = None,
    backlog: bool = True,
) -> None:
    """Trace and measure this app, by default through the global providers. Once is enough.

    With `backlog`, each collection of metrics also counts the queues in the database.
    """
    if isinstance(app.hooks.trace_carrier, _Tracing):
        return
    tracing = _Tracing(tracer_provider)
    meter = metrics.get_meter(_SCOPE, meter_provider=meter_provider)
    app.hooks.trace_carrier = tracing
    app.hooks.around_run.insert(0, tracing.around_run)
    app.hooks.around_step.insert(0, tracing.around_step)
    app.hooks.run_suspended.append(_note_suspension)
    app.hooks.run_ended.append(_RunMetrics(meter).record)
    if backlog:
        _observe_backlog(meter, app)


class _Tracing:
    def __init__(self, provider: trace.TracerProvider | None) -> None:
        self._provider = provider
        self._tracer = trace.get_tracer(_SCOPE, tracer_provider=provider)

    def __call__(self) -> dict[str, str]:
        """What a new execution or event stores, to continue the current trace or a new one."""
        carrier: dict[str, str] = {}
        if trace.get_current_span().get_span_context().is_valid:
            propagate.inject(carrier)
        else:
            with self._tracer.start_as_current_span("send", kind=SpanKind.PRODUCER):
                propagate.inject(carrier)
        return carrier

    @contextmanager
    def around_run(self, ctx: BaseContext) -> Iterator[None]:
        attributes: dict[str, str | int] = {"durable.task": ctx.task, **_cell()}
        if isinstance(ctx, BatchContext | AsyncBatchContext):
            # A span has one parent, so a batch is a trace of its own that links to its members'.
            attributes["durable.batch.size"] = len(members := ctx.members)
            parent, links = context.Context(), [self._link_to(member) for member in members]
        else:
            attributes |= _identity(ctx) | {"durable.run": ctx.run_number}
            parent, links = self._trace_of(ctx), []
        attached = context.attach(parent)  # so that baggage reaches the handler too
        try:
            with self._span(f"run {ctx.task}", SpanKind.CONSUMER, attributes, links) as span:
                _run_span.set(span)
                yield
        finally:
            context.detach(attached)

    @contextmanager
    def around_step(self, step: StepTry) -> Iterator[None]:
        attributes = (
            {"durable.task": step.task, "durable.step": step.key} | _identity(step) | _cell()
        )
        with self._span(f"step {step.key}", SpanKind.INTERNAL, attributes, []):
            yield

    @contextmanager
    def _span(
        self, name: str, kind: SpanKind, attributes: dict[str, str | int], links: list[Link]
    ) -> Iterator[Span]:
        with self._tracer.start_as_current_span(
            name,
            kind=kind,
            attributes=attributes,
            links=links,
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                yield span
            except BaseException as raised:
                if not isinstance(error := _error_behind(raised), Snooze | None):
                    span.record_exception(error, _masked(error))
                    span.set_attribute("error.type", type(error).__qualname__)
                    span.set_status(StatusCode.ERROR)
                raise

    def _link_to(self, member: BaseContext) -> Link:
        invoker = trace.get_current_span(self._trace_of(member)).get_span_context()
        return Link(invoker, _identity(member))

    def _trace_of(self, ctx: BaseContext) -> context.Context:
        stored = propagate.extract(ctx.origin.get("trace") or {})
        if trace.get_current_span(stored).get_span_context().is_valid:
            return stored
        return trace.set_span_in_context(self._stand_in_for_invoker(ctx.execution_id), stored)

    def _stand_in_for_invoker(self, execution_id: UUID) -> Span:
        """A parent that every worker derives alike, so that a cron tick's runs are one trace."""
        digest = hashlib.sha256(execution_id.bytes).digest()  # samplers need evenly spread bits
        trace_id, span_id = int.from_bytes(digest[:16]), int.from_bytes(digest[16:24])
        # Children follow their parent's decision, so it must be the one that a root would get.
        sampler = getattr(self._provider or trace.get_tracer_provider(), "sampler", None)
        is_sampled = not sampler or (
            sampler.should_sample(context.Context(), trace_id, "send").decision.is_sampled()
        )
        flags = TraceFlags(TraceFlags.SAMPLED if is_sampled else TraceFlags.DEFAULT)
        return trace.NonRecordingSpan(trace.SpanContext(trace_id, span_id, True, flags))


def _note_suspension(suspended: RunSuspended) -> None:
    if key := step_of(suspended):
        _run_span.get(trace.INVALID_SPAN).set_attribute("durable.suspended_at", key)


def _masked(error: BaseException) -> dict[str, str]:
    """In place of what the span would record, if that quotes a secret."""
    line, _, whole = describe(error)
    # One that was cut short may have had the secret in the part that is missing.
    if whole is None or (MASK not in whole and len(whole) <= MAX_TEXT):
        return {}
    return {"exception.message": line, "exception.stacktrace": whole}


def _error_behind(raised: BaseException) -> BaseException | None:
    """An interrupt is no error, though a step that is to be retried leaves through one."""
    if isinstance(raised, Interrupt):
        return raised.__cause__
    return (raised.__cause__ or raised) if isinstance(raised, StepFailed) else raised


def _identity(of: BaseContext | StepTry) -> dict[str, str | int]:
    return {"durable.execution_id": str(of.execution_id), "durable.attempt": of.attempt}


def _cell() -> dict[str, str]:
    return {"durable.schema": cell} if (cell := current_cell()) else {}


class _RunMetrics:
    def __init__(self, meter: metrics.Meter) -> None:
        self._runs = meter.create_counter("durable.runs", "{run}", "Runs of handlers, by outcome")
        self._start_delay = meter.create_histogram(
            "durable.start_delay",
            "s",
            "From an execution being due to a worker first taking it",
            explicit_bucket_boundaries_advisory=_DELAY_BUCKETS,
        )

    def record(self, run: RunEnded) -> None:
        task = {"durable.task": run.task} | _cell()
        self._runs.add(1, task | {"durable.outcome": run.outcome})
        if run.start_delay is not None:
            self._start_delay.record(run.start_delay.total_seconds(), task)


def _queues(app: Durable) -> Iterator[tuple[dict[str, str], QueueStats]]:
    """Those of the cells that this process serves or, with no worker, of all the app's."""
    for schema in sorted(set(app.served.copy().values())) or app.schemas.names():
        cell = {} if schema == app.home.schemas.only else {"durable.schema": schema}
        try:
            with app.home.using(schema).checked_pool(_COUNTING).transaction(_COUNTING) as conn:
                queues = queue_stats(conn)
        except Exception as error:
            if not (cell and is_outage(error)):
                raise
            log.warning("%r", reason(f'counting the queues of cell "{schema}"', error))
        else:
            yield from ((cell | {"durable.queue": name or ""}, it) for name, it in queues.items())


def _observe_backlog(meter: metrics.Meter, app: Durable) -> None:
    def sizes(_: CallbackOptions) -> Iterator[Observation]:
        for labels, queue in _queues(app):
            for state in ("ready", "delayed", "blocked", "running", "waiting"):
                yield Observation(getattr(queue, state), labels | {"durable.state": state})

    def oldest_waits(_: CallbackOptions) -> Iterator[Observation]:
        for labels, queue in _queues(app):
            waited = queue.oldest_wait.total_seconds() if queue.oldest_wait else 0
            yield Observation(waited, labels)

    meter.create_observable_gauge(
        "durable.queue.executions", [sizes], "{execution}", "Open executions, by queue and state"
    )
    meter.create_observable_gauge(
        "durable.queue.oldest_wait", [oldest_waits], "s", "How long the oldest ready one has waited"
    )
