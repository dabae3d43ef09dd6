"""The page of limits, and the form that changes one."""

from collections.abc import Callable
from typing import Any

import sqlalchemy as sa
from flask import Flask, render_template, request, url_for
from werkzeug import Response

from durable import services
from durable.dashboard.notices import see
from durable.dashboard.visits import Visits
from durable.errors import InvalidValue, LimitNotFound
from durable.limits import Limit
from durable.services.limit_settings import find_limit, known_limits
from durable.services.queries.limits import Figures, list_limits, read_limit
from durable.values import typed

MOST_KEYS = 200
_READERS: dict[str, Callable[[str], Any]] = {
    "concurrency": typed.figure,
    "group_concurrency": typed.figure,
    "rate": typed.rate,
}


class Limits:
    def __init__(self, visits: Visits) -> None:
        self._reading, self._writing = visits.reading, visits.writing

    def add_to(self, site: Flask) -> None:
        site.get("/limits")(self.limits)
        site.get("/limits/choose")(self.choose_limit)
        site.get("/limit")(self.limit)
        site.post("/limit/set")(self.set_limit)
        site.post("/limit/reset")(self.reset_limit)

    def limits(self) -> str:
        with self._reading() as conn:
            uses = list_limits(conn, MOST_KEYS)
        return render_template("limits.html", uses=uses, most_keys=MOST_KEYS)

    def choose_limit(self, refusal: str | None = None) -> str:
        with self._reading() as conn:
            known = sorted({name for _, name in known_limits(conn)})
        return render_template("choose_limit.html", known=known, refusal=refusal)

    def limit(self) -> Response | str:
        try:
            return self._form()
        except (InvalidValue, LimitNotFound) as error:
            status = 404 if isinstance(error, LimitNotFound) else 400
            return Response(self.choose_limit(str(error)), status, mimetype="text/html")

    def _form(self, refusal: str | None = None) -> str:
        """After a refusal, the form keeps what was typed."""
        with self._reading() as conn:
            use = read_limit(conn, _named(conn))
        setting = use.setting or Figures()
        stored = setting._asdict() | {"rate": setting.rate and typed.rate_text(setting.rate)}
        fields = request.form if refusal else {n: it for n, it in stored.items() if it is not None}
        return render_template("limit.html", use=use, fields=fields, refusal=refusal)

    def set_limit(self) -> Response:
        try:
            given = {name: request.form.get(name, "").strip() for name in _READERS}
            figures = {name: _READERS[name](text) for name, text in given.items() if text}
            with self._writing() as conn:
                services.set_limit(conn, limit := _named(conn), **figures)
                return _say_what_it_allows(conn, limit)
        except ValueError as error:
            return Response(self._form(str(error)), 400, mimetype="text/html")

    def reset_limit(self) -> Response:
        with self._writing() as conn:
            services.reset_limit(conn, limit := _named(conn))
            return _say_what_it_allows(conn, limit)


def _say_what_it_allows(conn: sa.Connection, limit: Limit) -> Response:
    use = read_limit(conn, limit)
    return see(url_for("limits"), f"{use.title} now allows {use.figures}.")


def _named(conn: sa.Connection) -> Limit:
    limit = find_limit(conn, request.args["name"], kind=request.args.get("kind") or None)
    return limit.per(key) if (key := request.args.get("key")) else limit
