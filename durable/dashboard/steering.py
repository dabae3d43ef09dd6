"""What the buttons do, to one execution, queue or schedule.

Names come in the address, which keeps every character; a form would alter line breaks. So does
`seen`, the time of the page that had the button, by which a second click is told from a new wish.
"""

from datetime import datetime
from typing import Any

from flask import Flask, redirect, render_template, request, url_for
from werkzeug import Response
from werkzeug.exceptions import BadRequest, Conflict

from durable import services
from durable.dashboard.visits import Visits, execution_id
from durable.services import actions
from durable.services.queries import excerpts, remedies
from durable.values import names, typed


class Steering:
    def __init__(self, visits: Visits) -> None:
        self._reading, self._writing, self._may = visits.reading, visits.writing, visits.may

    def add_to(self, site: Flask) -> None:
        site.post("/<any(pause, resume):verb>")(self.steer_queue)
        site.post("/schedules/<any(pause, resume, run):verb>")(self.steer_schedule)
        site.post("/executions/<ref>/cancel")(self.cancel)
        site.post("/executions/<ref>/retry")(self.retry)
        site.get("/executions/<ref>/redo")(self.ask_to_redo)
        site.post("/executions/<ref>/send")(self.send)
        site.post("/executions/<ref>/dismiss")(self.dismiss)

    def steer_queue(self, verb: str) -> Response:
        with self._writing() as conn:
            actions.set_paused(conn, request.args["queue"], verb == "pause")
        return _see("overview")

    def steer_schedule(self, verb: str) -> Response:
        name, declared = request.args["name"], "declared" in request.args
        with self._writing() as conn:
            if verb == "run":
                run = services.run_schedule(conn, name, declared=declared, unless_since=seen_at())
                return _see("execution", ref=run.id)
            steer = services.pause_schedule if verb == "pause" else services.resume_schedule
            steer(conn, name, declared=declared)
        return _see("schedules", start=request.args.get("start"))

    def cancel(self, ref: str) -> Response:
        id_ = execution_id(ref)
        with self._writing() as conn:
            if not (
                services.cancel(conn, id_, reason=reason()) or actions.cancelled_among(conn, [id_])
            ):
                raise Conflict(f"It was not cancelled, as {actions.TOO_LATE_TO_CANCEL}.")
        return _see("execution", ref=ref)

    def retry(self, ref: str) -> Response:
        from_step, force = request.args.get("from_step"), request.args.get("force") == "1"
        with self._writing() as conn:
            actions.retry_once(conn, execution_id(ref), from_step, seen_at(), force)
        return _see("execution", ref=ref)

    def ask_to_redo(self, ref: str) -> str:
        step = names.name(request.args["from_step"], "from_step")
        with self._reading() as conn:
            execution = excerpts.execution_excerpt(conn, execution_id(ref))
            refusal: str | None = "you are not allowed to"
            if self._may("retry", ref=execution.id):
                refusal = remedies.why_not_retryable(conn, execution, step)
            keys, count = remedies.steps_from(conn, execution.id, step)
        return render_template(
            "redo.html", execution=execution, step=step, keys=keys, count=count, refusal=refusal
        )

    def send(self, ref: str) -> Response:
        try:
            payload = typed.payload(request.form.get("payload", "").strip() or "null")
        except ValueError as error:
            raise BadRequest(
                f'The payload was not sent, as {error}. Write it like {{"order": 7}}.'
            ) from None
        with self._writing() as conn:
            actions.send_awaited(conn, execution_id(ref), request.args["key"], payload, seen_at())
        return _see("execution", ref=ref)

    def dismiss(self, ref: str) -> Response:
        with self._writing() as conn:
            services.dismiss(conn, execution_id(ref))
        return _see("execution", ref=ref)


def reason() -> str | None:
    return request.form.get("reason", "").strip() or None


def seen_at() -> datetime | None:
    try:
        return typed.moment(text) if (text := request.args.get("seen")) else None
    except ValueError as error:
        raise BadRequest(f"{error}.") from None


def _see(page: str, **values: Any) -> Response:
    return redirect(url_for(page, **values), 303)
