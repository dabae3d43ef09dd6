"""Putting the guards, the pages and the error pages together."""

from base64 import b64encode
from collections.abc import Callable, Sequence
from hashlib import sha256
from importlib.resources import files
from wsgiref.types import WSGIApplication

import sqlalchemy as sa
from flask import Flask, Request, render_template, request
from jinja2 import StrictUndefined
from markupsafe import Markup
from psycopg.errors import InsufficientPrivilege, ReadOnlySqlTransaction, UndefinedTable
from werkzeug import Response
from werkzeug.exceptions import (
    BadRequest,
    Conflict,
    Forbidden,
    HTTPException,
    NotFound,
    ServiceUnavailable,
)

from durable import errors
from durable.app import Durable
from durable.dashboard import choices, formatting, guards, logins, notices
from durable.dashboard.bulk import Bulk
from durable.dashboard.cells import Cells
from durable.dashboard.guards import Authorize
from durable.dashboard.limits import Limits
from durable.dashboard.pages import Pages
from durable.dashboard.steering import Steering
from durable.dashboard.visits import Visits, cell_path
from durable.db.schemas import GivenSchemas
from durable.models.execution import step_of, was_dismissed, was_paused, was_replaced

Guard = Callable[[], Response | None]

LARGEST_FORM = 1024 * 1024  # a bulk action's holds its ids
_ANSWERS: dict[type[errors.DurableError], type[HTTPException]] = {
    errors.InvalidValue: BadRequest,
    errors.ExecutionNotFound: NotFound,
    errors.EntityNotFound: NotFound,
    errors.QueueNotFound: NotFound,
    errors.ScheduleNotFound: NotFound,
    errors.LimitNotFound: NotFound,
    errors.ExecutionEnded: Conflict,
    errors.NotAwaited: Conflict,
    errors.ExecutionBusy: Conflict,
    errors.NotDismissable: Conflict,
    errors.NotRetryable: Conflict,
    errors.DatabaseUnavailable: ServiceUnavailable,
    errors.SchemaError: ServiceUnavailable,
    errors.ConfigurationError: ServiceUnavailable,
}


class _Request(Request):
    max_form_memory_size = LARGEST_FORM  # Flask 3.0 has no setting for it


def create_dashboard(
    app: Durable,
    authorize: Authorize | None = None,
    token: str | None = None,
    schemas: GivenSchemas = None,
) -> WSGIApplication:
    """The dashboard as a WSGI app, which may be mounted under a prefix.

    Give it at least one guard, or it raises ConfigurationError. Given both, a request must pass
    both.

    - `authorize` is given each request, and returns a bool, or a response to send instead. To
      learn which buttons to show, a page also gives it the POST that each would send.
    - `token` is a secret of at least 16 characters, sent as a password or as a bearer token.

    `schemas` are the cells to show, by default the app's. Among several, `authorize` finds the one
    that a request is for in `request.environ.get("durable.schema")`.
    """
    checks: list[Guard] = []
    if token is not None:
        checks.append(guards.TokenGuard(token))
    if authorize is not None:
        checks.append(guards.authorize_guard(authorize))
    if not checks:
        raise errors.ConfigurationError(
            "the dashboard shows payloads and cancels work, so it must know who may use it: "
            "pass authorize= (a function of the request) or token="
        )
    return _site(app, checks, authorize, schemas)


def _site(
    app: Durable, checks: Sequence[Guard], authorize: Authorize | None, given: GivenSchemas
) -> Flask:
    if not isinstance(app, Durable):
        raise errors.ConfigurationError(
            f"the dashboard takes a Durable app, not a {type(app).__name__}"
        )
    site = Flask("durable.dashboard")
    # The host's FLASK_DEBUG is not meant for us.
    site.config.update(DEBUG=False, MAX_CONTENT_LENGTH=LARGEST_FORM)
    site.request_class = _Request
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
    site.register_error_handler(sa.exc.DBAPIError, _database_failed)
    for kind, answer in _ANSWERS.items():
        site.register_error_handler(kind, _explaining_as(answer))
    # Taken now: a FlaskDurable would look for its database on this Flask app, not on its own.
    schemas = app.schemas_or(given)
    visits = Visits(app.home, schemas.only, authorize)
    site.jinja_env.tests.update(dismissed=was_dismissed, paused=was_paused, replaced=was_replaced)
    site.jinja_env.globals.update(
        may=visits.may,
        step_of=step_of,
        take_notice=notices.take_notice,
        filters_as_typed=choices.as_typed,
        cell_path=cell_path,
        root_path=guards.root_path,
        has_cells=not schemas.only,
        FLAGS=choices.FLAGS,
        LINKED=choices.LINKED,
        TIMES=choices.TIMES,
    )
    for part in (Pages(visits), Steering(visits), Bulk(visits), Limits(visits)):
        part.add_to(site)
    if not schemas.only:
        Cells(visits, schemas).add_to(site)
    site.before_request(logins.back_to_the_question)
    return site


def _explaining_as(answer: type[HTTPException]) -> Callable[[Exception], Response]:
    def explain(error: Exception) -> Response:
        text = str(error)
        return _error_page(answer(f"{text[:1].upper()}{text[1:]}."))

    return explain


def _database_failed(error: sa.exc.DBAPIError) -> Response:
    said = str(error.orig).partition("\n")[0]
    if isinstance(error.orig, InsufficientPrivilege | ReadOnlySqlTransaction):
        return _error_page(Forbidden(f"The database does not let the dashboard do this: {said}."))
    if not isinstance(error, sa.exc.OperationalError) and not isinstance(
        error.orig, UndefinedTable
    ):
        raise error
    return _error_page(ServiceUnavailable(f"The database did not answer. It said: {said}"))


def _error_page(error: HTTPException) -> Response:
    if isinstance(request.routing_exception, BadRequest):  # no link can be made from its Host
        return Response(error.description, error.code, mimetype="text/plain")
    if error.code in (401, 403):
        return _refusal_page(error)
    return Response(render_template("error.html", error=error), error.code, error.get_headers())


def _refusal_page(error: HTTPException) -> Response:
    style = files("durable.dashboard").joinpath("static/style.css").read_text("utf-8")
    page = render_template("refused.html", error=error, style=Markup(style))
    response = Response(page, error.code, error.get_headers())
    digest = b64encode(sha256(style.encode()).digest()).decode()
    response.headers["Content-Security-Policy"] = guards.POLICY.format(style=f"'sha256-{digest}'")
    return response
