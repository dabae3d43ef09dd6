"""Putting the guards, the pages and the error pages together."""

from collections.abc import Callable, Sequence
from wsgiref.types import WSGIApplication

import sqlalchemy as sa
from flask import Flask, render_template, request
from jinja2 import StrictUndefined
from werkzeug import Response
from werkzeug.exceptions import (
    BadRequest,
    Conflict,
    HTTPException,
    NotFound,
    ServiceUnavailable,
)

from durable import errors
from durable.app import Durable
from durable.dashboard import formatting, guards
from durable.dashboard.guards import Authorize
from durable.dashboard.pages import Pages

Guard = Callable[[], Response | None]

_LARGEST_FORM = 64 * 1024
_ANSWERS: dict[type[errors.DurableError], type[HTTPException]] = {
    errors.InvalidValue: BadRequest,
    errors.ExecutionNotFound: NotFound,
    errors.EntityNotFound: NotFound,
    errors.ExecutionBusy: Conflict,
    errors.NotRetryable: Conflict,
    errors.DatabaseUnavailable: ServiceUnavailable,
    errors.SchemaError: ServiceUnavailable,
    errors.ConfigurationError: ServiceUnavailable,
}


def create_dashboard(
    app: Durable, authorize: Authorize | None = None, token: str | None = None
) -> WSGIApplication:
    """The dashboard as a WSGI app, which may be mounted under a prefix.

    Give it at least one guard, or it raises ConfigurationError. Given both, a request must pass
    both.

    - `authorize` is given each request, and returns a bool, or a response to send instead.
    - `token` is a secret of at least 16 characters, sent as a password or as a bearer token.
    """
    checks: list[Guard] = []
    if token is not None:
        checks.append(guards.token_guard(token))
    if authorize is not None:
        checks.append(guards.authorize_guard(authorize))
    if not checks:
        raise errors.ConfigurationError(
            "the dashboard shows payloads and cancels work, so it must know who may use it: "
            "pass authorize= (a function of the request) or token="
        )
    return guarded_dashboard(app, checks)


def guarded_dashboard(app: Durable, checks: Sequence[Guard]) -> Flask:
    if not isinstance(app, Durable):
        raise errors.ConfigurationError(
            f"the dashboard takes a Durable app, not a {type(app).__name__}"
        )
    site = Flask("durable.dashboard")
    # The host's FLASK_DEBUG is not meant for us.
    site.config.update(DEBUG=False, MAX_CONTENT_LENGTH=_LARGEST_FORM)
    site.jinja_options = {
        "finalize": formatting.made_inert,
        "undefined": StrictUndefined,
        "trim_blocks": True,
        "lstrip_blocks": True,
    }
    site.jinja_env.filters.update(formatting.FILTERS)
    for check in (*checks, guards.require_same_origin):
        site.before_request(check)
    site.after_request(guards.add_headers)
    site.register_error_handler(HTTPException, _error_page)
    site.register_error_handler(sa.exc.OperationalError, _database_failed)
    for kind, answer in _ANSWERS.items():
        site.register_error_handler(kind, _explaining_as(answer))
    # Taken now: a FlaskDurable would look for its database on this Flask app, not on its own.
    Pages(app.database).add_to(site)
    return site


def _explaining_as(answer: type[HTTPException]) -> Callable[[Exception], Response]:
    def explain(error: Exception) -> Response:
        text = str(error)
        return _error_page(answer(f"{text[:1].upper()}{text[1:]}."))

    return explain


def _database_failed(error: sa.exc.OperationalError) -> Response:
    said = str(error.orig).partition("\n")[0]
    return _error_page(ServiceUnavailable(f"The database did not answer. It said: {said}"))


def _error_page(error: HTTPException) -> Response:
    if isinstance(request.routing_exception, BadRequest):  # no link can be made from its Host
        return Response(error.description, error.code, mimetype="text/plain")
    return Response(render_template("error.html", error=error), error.code, error.get_headers())
