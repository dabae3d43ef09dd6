"""What the buttons do, to one execution, queue or schedule.

Names come in the address, which keeps every character; a form would alter line breaks. So does
`seen`, the time of the page that had the button, by which a second click is told from a new wish.
"""

from datetime import datetime
from uuid import UUID

from flask import Flask, render_template, request, url_for
from werkzeug import Response
from werkzeug.exceptions import BadRequest, Conflict

from durable import services
from durable.dashboard.notices import see
from durable.dashboard.visits import Visits, execution_id
from durable.models import Status
from durable.services import actions
from durable.services.queries import excerpts, forecasts, remedies
from durable.values import names, typed

_QUEUE_IS = {
    "pause": "is paused. What is running goes on, and nothing more starts.",
    "resume": "is resumed, and its backlog may start.",
}
_SCHEDULE_IS = {
    "pause": "is paused. A run that it has started goes on.",
    "resume": "is resumed, and goes on from its next tick.",
}
_FORKED_ALREADY = (
    "This fork had been made since you were asked, perhaps from another step, so nothing more was "
    "done. To make another, ask again on the original's page."
)


class Steering:
    def __init__(self, visits: Visits) -> None:
        self._reading, self._writing, self._may = visits.reading, visits.writing, visits.may

    def add_to(self, site: Flask) -> None:
        site.post("/<any(pause, resume):verb>")(self.steer_queue)
        site.post("/schedules/<any(pause, resume, run):verb>")(self.steer_schedule)
        site.post("/executions/<ref>/cancel")(self.cancel)
        site.post("/executions/<ref>/retry")(self.retry)
        site.post("/executions/<ref>/try_now")(self.try_now)
        site.post("/executions/<ref>/pause")(self.pause)
        site.post("/executions/<ref>/resume")(self.resume)
        site.post("/executions/<ref>/fork")(self.fork)
        site.get("/executions/<ref>/redo")(self.ask_to_redo)
        site.post("/executions/<ref>/send")(self.send)
        site.post("/executions/<ref>/dismiss")(self.dismiss)

    def steer_queue(self, verb: str) -> Response:
        name = request.args["queue"]
        with self._writing() as conn:
            actions.set_paused(conn, name, verb == "pause")
        return see(url_for("overview"), f"Queue “{name}” {_QUEUE_IS[verb]}")

    def steer_schedule(self, verb: str) -> Response:
        name, declared = request.args["name"], "declared" in request.args
        with self._writing() as conn:
            if verb == "run":
                run = services.run_schedule(conn, name, declared=declared, unless_since=seen_at())
                said = "has started this extra run" if run.created else "had this run already"
                return _back_to(run.id, f"Schedule “{name}” {said}.")
            steer = services.pause_schedule if verb == "pause" else services.resume_schedule
            steer(conn, name, declared=declared)
        page = url_for("schedules", start=request.args.get("start"))
        return see(page, f"Schedule “{name}” {_SCHEDULE_IS[verb]}")

    def cancel(self, ref: str) -> Response:
        id_ = execution_id(ref)
        with self._writing() as conn:
            forecast = forecasts.of_cancel(conn, [id_])
            if not services.cancel(conn, id_, reason=reason()):
                if actions.cancelled_among(conn, [id_]):
                    return _back_to(ref, "It had been cancelled already, so nothing more was done.")
                raise Conflict(f"It was not cancelled, as {actions.TOO_LATE_TO_CANCEL}.")
        return _back_to(ref, f"It was cancelled. {forecast.did}")

    def retry(self, ref: str) -> Response:
        id_, force = execution_id(ref), request.args.get("force") == "1"
        from_step = names.optional_name(request.args.get("from_step"), "from_step")
        with self._writing() as conn:
            forecast = forecasts.of_retry(conn, [id_], from_step, force)
            if not actions.retry_once(conn, id_, from_step, seen_at(), force):
                return _back_to(ref, "It had been retried already, so nothing more was done.")
        how = f" from step “{from_step}”" if from_step else ", and keeps its finished steps"
        return _back_to(ref, f"It was retried{how}. {forecast.did}")

    def try_now(self, ref: str) -> Response:
        if (runs := request.args.get("runs", type=int)) is None:
            raise BadRequest("The form is damaged. Ask again.")
        [(_, why)] = actions.try_now_each(self._writing, [execution_id(ref)], runs)
        if why == actions.ALREADY_TRIED:
            return _back_to(ref, "That backoff was over already, so nothing more was done.")
        if why:
            raise Conflict(f"It was not tried, as {why}.")
        return _back_to(ref, "Its backoff was cut short, and its next try is due now.")

    def pause(self, ref: str) -> Response:
        id_ = execution_id(ref)
        with self._writing() as conn:
            forecast = forecasts.of_pause(conn, [id_])
            if not services.pause(conn, id_):
                if actions.paused_among(conn, [id_]):
                    return _back_to(ref, "It had been paused already, so nothing more was done.")
                raise Conflict(f"It was not paused, as {actions.TOO_LATE_TO_CANCEL}.")
        return _back_to(ref, f"It was paused. {forecast.did}")

    def resume(self, ref: str) -> Response:
        id_ = execution_id(ref)
        with self._writing() as conn:
            forecast = forecasts.of_resume(conn, [id_])
            if not services.resume(conn, id_):
                return _back_to(ref, "It was no longer paused, so nothing more was done.")
        return _back_to(ref, f"It was resumed. {forecast.did}")

    def fork(self, ref: str) -> Response:
        step = names.name(request.args["from_step"], "from_step")
        with self._writing() as conn:
            fork, is_new = actions.fork_once(conn, execution_id(ref), step, seen_at())
        if not is_new:
            return _back_to(fork, _FORKED_ALREADY)
        return _back_to(fork, f"This is the new fork. It runs again from step “{step}”.")

    def ask_to_redo(self, ref: str) -> str:
        """One that has completed is forked, and any other is retried."""
        step = names.name(request.args["from_step"], "from_step")
        with self._reading() as conn:
            execution = excerpts.execution_excerpt(conn, id_ := execution_id(ref))
            verb = "fork" if execution.status == Status.COMPLETED else "retry"
            if not self._may(verb, ref=id_):
                forecast = forecasts.Forecast("you are not allowed to", is_refused=True)
            elif verb == "fork":
                forecast = forecasts.of_fork(conn, id_, step)
            elif refusal := remedies.why_not_retryable(conn, execution, step):
                forecast = forecasts.Forecast(refusal, is_refused=True)
            else:
                forecast = forecasts.of_retry(conn, [id_], step)
        return render_template(
            "redo.html", execution=execution, step=step, verb=verb, forecast=forecast
        )

    def send(self, ref: str) -> Response:
        if not (text := request.form.get("payload", "").strip()):
            raise BadRequest("Nothing was sent. Type the payload, or null if the event has none.")
        try:
            payload = typed.payload(text)
        except ValueError as error:
            raise BadRequest(
                f'The payload was not sent, as {error}. Write it like {{"order": 7}}.'
            ) from None
        id_, key = execution_id(ref), request.args["key"]
        with self._writing() as conn:
            if not actions.send_awaited(conn, id_, key, payload, seen_at()):
                return _back_to(ref, "That event had been sent already, so nothing more was done.")
        return _back_to(ref, "The event was sent, to this execution alone.")

    def dismiss(self, ref: str) -> Response:
        with self._writing() as conn:
            services.dismiss(conn, execution_id(ref))
        return _back_to(ref, "It is dismissed, so its step counts as undone. Nothing was run.")


def reason() -> str | None:
    return request.form.get("reason", "").strip() or None


def seen_at() -> datetime | None:
    try:
        return typed.moment(text) if (text := request.args.get("seen")) else None
    except ValueError as error:
        raise BadRequest(f"{error}.") from None


def _back_to(execution: UUID | str, notice: str) -> Response:
    return see(url_for("execution", ref=execution), notice.strip())
