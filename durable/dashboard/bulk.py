"""Retrying or cancelling what a filter finds.

The question's form holds the ids that it counted, so nothing else is touched. A request works for a
few seconds, and answers with a form that holds the rest.
"""

import time
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Sequence
from uuid import UUID

from flask import Flask, render_template, request
from werkzeug.exceptions import BadRequest, Forbidden

from durable.dashboard.choices import as_typed, chosen
from durable.dashboard.steering import reason, seen_at
from durable.dashboard.visits import Visits
from durable.services import actions
from durable.services.queries.executions import MOST_COUNTED
from durable.services.queries.overview import executions_by_id

_ACTIONS = {action.name: action for action in (actions.CANCEL, actions.RETRY)}
_SECONDS_A_REQUEST = 3.0
_AT_A_TIME = {actions.CANCEL: 200, actions.RETRY: 10}
_MOST_SHOWN = 10


class Bulk:
    def __init__(self, visits: Visits) -> None:
        self._reading, self._writing, self._may = visits.reading, visits.writing, visits.may

    def add_to(self, site: Flask) -> None:
        site.get("/bulk/<any(cancel, retry):verb>")(self.ask_in_bulk)
        site.post("/bulk/<any(cancel, retry):verb>")(self.act_in_bulk)

    def ask_in_bulk(self, verb: str) -> str:
        with self._reading() as conn:
            asked, filters = chosen()
            if not asked:
                raise BadRequest(f"Say what to {verb}: filter the list first.")
            if not self._may("act_in_bulk", verb=verb):
                raise Forbidden("You are not allowed to do this.")
            ids, matches = actions.targets(conn, _ACTIONS[verb], [filters], MOST_COUNTED)
            newest = executions_by_id(conn, ids[-_MOST_SHOWN:])
        return render_template(
            "bulk_question.html",
            verb=verb,
            asked=asked,
            count=len(ids),
            left_out=matches - len(ids),
            is_cut_short=matches == MOST_COUNTED,
            ids=_packed(ids),
            newest=newest,
        )

    def act_in_bulk(self, verb: str) -> str:
        action, ids = _ACTIONS[verb], _unpacked(request.form["ids"])
        tally = {name: request.form.get(name, 0, int) for name in ("done", "already", "skipped")}
        refusals, stop_at = request.form.getlist("refusal"), time.monotonic() + _SECONDS_A_REQUEST
        while ids:
            some, ids = ids[: _AT_A_TIME[action]], ids[_AT_A_TIME[action] :]
            refused, already = self._act(action, some)
            tally["done"] += len(some) - len(refused) - already
            tally["already"] += already
            tally["skipped"] += len(refused)
            refusals += [actions.refusal(*each) for each in refused.items()]
            if time.monotonic() >= stop_at:
                break
        return render_template(
            "bulk_outcome.html",
            action=action,
            asked=as_typed(),
            tally=tally,
            refusals=refusals[:_MOST_SHOWN],
            left=len(ids),
            ids=_packed(ids),
        )

    def _act(self, action: actions.Action, ids: Sequence[UUID]) -> tuple[dict[UUID, str], int]:
        """Those that are not as the operator wished, with why, and how many were so already."""
        if action is actions.RETRY:
            outcomes = dict(actions.retry_each(self._writing, ids, seen_at=seen_at()))
            already = {each for each, why in outcomes.items() if why == actions.ALREADY_RETRIED}
        else:
            outcomes = dict(actions.cancel_each(self._writing, ids, reason()))
            with self._writing() as conn:
                already = actions.cancelled_among(conn, filter(outcomes.get, outcomes))
        refused = {each: why for each, why in outcomes.items() if why and each not in already}
        return refused, len(already)


def _packed(ids: Sequence[UUID]) -> str:
    return urlsafe_b64encode(b"".join(each.bytes for each in ids)).decode()


def _unpacked(text: str) -> list[UUID]:
    try:
        data = urlsafe_b64decode(text)
        return [UUID(bytes=data[start : start + 16]) for start in range(0, len(data), 16)]
    except ValueError:
        raise BadRequest("The form's list of executions is damaged. Ask again.") from None
