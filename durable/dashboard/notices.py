"""Saying what an action did, on the page that follows it.

The words travel in a cookie that is read once. In the address they would be said again at each
reload, and to whoever is sent the link.
"""

from typing import Any
from urllib.parse import quote, unquote

from flask import after_this_request, redirect, request
from werkzeug import Response

from durable.dashboard.guards import root_path
from durable.values.display import clipped

_COOKIE = "durable-notice"
_LONGEST = 300  # characters, which fit in a cookie however they are encoded


def see(address: str, notice: str) -> Response:
    response = redirect(address, 303)
    response.set_cookie(_COOKIE, quote(clipped(notice, _LONGEST)), max_age=60, **_scope())
    return response


def take_notice() -> str | None:
    if (notice := request.cookies.get(_COOKIE)) is None:
        return None

    @after_this_request
    def forget(response: Response) -> Response:
        response.delete_cookie(_COOKIE, **_scope())
        return response

    return unquote(notice)


def _scope() -> dict[str, Any]:
    path = unquote(root_path()) or "/"
    return {"path": path, "secure": request.is_secure, "httponly": True, "samesite": "Lax"}
