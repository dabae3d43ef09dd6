"""Acting on all that a filter finds.

The question's form holds the ids that it counted, so nothing else is touched. A request works for a
few seconds, and answers with a form that holds the rest.
"""

import time
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple
from uuid import UUID

import sqlalchemy as sa
from flask import Flask, render_template, request
from werkzeug.exceptions import BadRequest, Forbidden

from durable.dashboard.choices import as_typed, chosen
from durable.dashboard.steering import reason, seen_at
from durable.dashboard.visits import Visits
from durable.services import actions
from durable.services.queries import forecasts
from durable.services.queries.overview import executions_by_id

_SECONDS_A_REQUEST = 3.0
_MOST_ASKED = 10_000  # the form holds their ids, and the forecast looks each up
_MOST_SHOWN = 10
_DAMAGED = "The form's list of executions is damaged. Ask again."


class Verb(NamedTuple):
    action: actions.Action
    forecast: Callable[[sa.Connection, Sequence[UUID]], forecasts.Forecast]
    wish: str  # around its object
    done: str
    at_a_time: int = 10


VERBS = {
    "retry": Verb(actions.RETRY, forecasts.of_retry, "retry {}", "retried"),
    "try_now": Verb(actions.TRY_NOW, lambda *_: forecasts.of_try_now(), "try {} now", "hurried"),
    "pause": Verb(actions.PAUSE, forecasts.of_pause, "pause {}", "paused"),
    "resume": Verb(actions.RESUME, forecasts.of_resume, "resume {}", "resumed"),
    "cancel": Verb(actions.CANCEL, forecasts.of_cancel, "cancel {}", "cancelled", 200),
}


class Bulk:
    def __init__(self, visits: Visits) -> None:
        self._reading, self._writing, self._may = visits.reading, visits.writing, visits.may

    def add_to(self, site: Flask) -> None:
        path = f"/bulk/<any({', '.join(VERBS)}):verb>"
        site.get(path)(self.ask_in_bulk)
        site.post(path)(self.act_in_bulk)

    def ask_in_bulk(self, verb: str) -> str:
        with self._reading() as conn:
            asked, filters = chosen()
            if not asked:
                raise BadRequest(f"Say what to {verb.replace('_', ' ')}: filter the list first.")
            if not self._may("act_in_bulk", verb=verb):
                raise Forbidden("You are not allowed to do this.")
            ids, matches = actions.targets(conn, VERBS[verb].action, [filters], _MOST_ASKED)
            runs = actions.runs_of(conn, ids) if verb == "try_now" else []
            forecast = VERBS[verb].forecast(conn, ids) if ids else None
            newest = executions_by_id(conn, ids[-_MOST_SHOWN:])
        return render_template(
            "bulk_question.html",
            verb=verb,
            words=VERBS[verb],
            forecast=forecast,
            runs=runs,
            asked=asked,
            count=len(ids),
            left_out=matches - len(ids),
            is_cut_short=matches == _MOST_ASKED,
            ids=_packed(ids),
            newest=newest,
        )

    def act_in_bulk(self, verb: str) -> str:
        ids, most = _unpacked(request.form["ids"]), VERBS[verb].at_a_time
        runs = _runs(len(ids)) if verb == "try_now" else []
        tally = {name: request.form.get(name, 0, int) for name in ("done", "already", "skipped")}
        refusals, stop_at = request.form.getlist("refusal"), time.monotonic() + _SECONDS_A_REQUEST
        while ids:
            some, ids = ids[:most], ids[most:]
            refused, already = self._act(verb, some, runs[:most])
            del runs[:most]
            tally["done"] += len(some) - len(refused) - already
            tally["already"] += already
            tally["skipped"] += len(refused)
            refusals += [actions.refusal(*each) for each in refused.items()]
            if time.monotonic() >= stop_at:
                break
        return render_template(
            "bulk_outcome.html",
            verb=verb,
            words=VERBS[verb],
            runs=runs,
            asked=as_typed(),
            tally=tally,
            refusals=refusals[:_MOST_SHOWN],
            left=len(ids),
            ids=_packed(ids),
        )

    def _act(
        self, verb: str, ids: Sequence[UUID], runs: Sequence[int]
    ) -> tuple[dict[UUID, str], int]:
        """Those that are not as the operator wished, with why, and how many were so already."""
        outcomes = dict(self._outcomes(verb, ids, runs))
        with self._writing() as conn:
            already = _so_already(conn, verb, {each: why for each, why in outcomes.items() if why})
        refused = {each: why for each, why in outcomes.items() if why and each not in already}
        return refused, len(already)

    def _outcomes(self, verb: str, ids: Sequence[UUID], runs: Sequence[int]) -> actions.Outcomes:
        if verb == "retry":
            yield from actions.retry_each(self._writing, ids, seen_at=seen_at())
        elif verb == "try_now":
            for each, seen in zip(ids, runs, strict=True):
                yield from actions.try_now_each(self._writing, [each], seen)
        elif verb == "pause":
            yield from actions.pause_each(self._writing, ids)
        elif verb == "resume":
            yield from actions.resume_each(self._writing, ids)
        else:
            yield from actions.cancel_each(self._writing, ids, reason())


def _so_already(conn: sa.Connection, verb: str, untouched: dict[UUID, str]) -> set[UUID]:
    if verb == "retry":
        return {each for each, why in untouched.items() if why == actions.ALREADY_RETRIED}
    if verb == "pause":
        return actions.paused_among(conn, untouched)
    cancelled = actions.cancelled_among(conn, untouched)
    if verb == "cancel":
        return cancelled
    has_gone_on = (actions.ALREADY_TRIED, actions.NOT_PAUSED)
    return {each for each, why in untouched.items() if why in has_gone_on} - cancelled


def _runs(count: int) -> list[int]:
    """How often each had run when it was counted, so that a second answer spends no attempt."""
    with suppress(ValueError):
        if len(runs := [int(each) for each in request.form["runs"].split()]) == count:
            return runs
    raise BadRequest(_DAMAGED)


def _packed(ids: Sequence[UUID]) -> str:
    return urlsafe_b64encode(b"".join(each.bytes for each in ids)).decode()


def _unpacked(text: str) -> list[UUID]:
    try:
        data = urlsafe_b64decode(text)
        return [UUID(bytes=data[start : start + 16]) for start in range(0, len(data), 16)]
    except ValueError:
        raise BadRequest(_DAMAGED) from None
