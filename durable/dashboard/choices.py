"""The filters in an address, which the list, the failures and the bulk actions share."""

from datetime import datetime
from typing import Any, NamedTuple, cast

from flask import g, request
from werkzeug.exceptions import BadRequest

from durable.services.queries.executions import Filters, parse_status
from durable.values.typed import moment_or_age

# Those that only links set, with how a page names them.
LINKED = {
    "counted_as": "Counted as",
    "unrouted": "With no queue",
    "owed": "Failed compensations",
    "error_group": "Error group",
    "parent": "Children of",
    "dedupe_key": "Dedupe key",
    "entity": "Entity",
    "entity_id": "Entity id",
}
FLAGS = ("unrouted", "owed")
# Chosen like a status, with the filter of each.
STATES = {"blocked": "blocked", "paused": "paused", "backing off": "backing_off"}
TIMES = {"ended": "ended_", "created": ""}  # and the prefix of their filters


class Choice(NamedTuple):
    asked: dict[str, str]  # cleaned, to put in other addresses
    filters: Filters


def as_typed() -> dict[str, str]:
    return {
        name: text
        for name in ("q", "error", "status", "task", "queue", "time", "since", "until", *LINKED)
        if (text := request.args.get(name, "").strip())
    }


def chosen() -> Choice:
    asked = as_typed()
    time = asked.pop("time", "ended").lower()
    filters: dict[str, Any] = {name: name in FLAGS or text for name, text in asked.items()}
    if "q" in asked:
        filters["search"] = filters.pop("q")
    if state := STATES.get(asked.get("status", "").lower()):
        asked["status"], filters[state] = filters.pop("status").lower(), True
    elif "status" in asked:
        asked["status"] = filters["status"] = parse_status(asked["status"]).value
    if times := {name: _moment(filters.pop(name)) for name in ("since", "until") if name in asked}:
        asked["time"] = time
        if asked["time"] not in TIMES:
            raise BadRequest(f"The time must be {' or '.join(TIMES)}.")
        if len(times) == 2 and times["since"] >= times["until"]:
            raise BadRequest("The range must end after it begins. For one day, end it on the next.")
        filters |= {TIMES[asked["time"]] + name: moment for name, moment in times.items()}
    return Choice(asked, cast(Filters, filters))


def _moment(text: str) -> datetime:
    try:
        return moment_or_age(text, g.now)
    except ValueError as error:
        raise BadRequest(f"{error}.") from None
