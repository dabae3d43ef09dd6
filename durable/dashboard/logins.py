"""Coming back to a question after a login.

A host whose session has expired sends an action to its login page, and afterwards fetches the
action's address with a GET. That must neither act nor be a dead end.
"""

from typing import Any
from urllib.parse import urlencode

from flask import current_app, request, url_for
from werkzeug import Response
from werkzeug.exceptions import MethodNotAllowed

from durable.dashboard.notices import see

_PAGES = {
    "steer_queue": "overview",
    "steer_schedule": "schedules",
    "set_limit": "limit",
    "reset_limit": "limit",
    "act_in_bulk": "ask_in_bulk",
}
_NOTICE = "That was not carried out, perhaps as you had to sign in. Confirm it again to go on."


def back_to_the_question() -> Response | None:
    is_bulk_answer = request.endpoint == "ask_in_bulk" and "seen" in request.args
    is_action = isinstance(request.routing_exception, MethodNotAllowed)
    if request.method != "GET" or not (is_action or is_bulk_answer):
        return None
    action, values = current_app.url_map.bind("").match(request.path, "POST")
    # The script finds the form by this mark, and puts back what was typed.
    return see(f"{_question(action, dict(values))}#again", _NOTICE)


def _question(action: str, values: dict[str, Any]) -> str:
    is_redo = action in ("retry", "fork") and "from_step" in request.args
    page = "ask_to_redo" if is_redo else _PAGES.get(action)
    if page is None:
        return url_for("execution", ref=values["ref"])
    if page in ("overview", "schedules"):
        return url_for(page, start=request.args.get("start"))
    query = urlencode([pair for pair in request.args.items() if pair[0] != "seen"])
    return f"{url_for(page, **values)}?{query}"
