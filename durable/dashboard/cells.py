"""A dashboard of several cells: each has its pages under /cells/SCHEMA, and / says how all are."""

import re
import threading
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import compress
from typing import NamedTuple
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

import sqlalchemy as sa
from flask import Flask, redirect, render_template, request
from werkzeug import Response
from werkzeug.exceptions import NotFound

from durable import services
from durable.dashboard.guards import ROOT
from durable.dashboard.visits import SCHEMA, Visits, cell_path
from durable.db.pool import Timeouts
from durable.db.schemas import Schemas
from durable.errors import DurableError
from durable.services.queries.troubles import Trouble, troubles

MOST_SHOWN = 200
_PATH = re.compile(r"/cells/([^/]+)(/.*)?", re.DOTALL)
_TIMEOUTS = Timeouts(statement=2, connect=2)
_SECONDS_A_REQUEST = 3.0  # after which a page makes do with what earlier ones have seen
_AT_A_TIME = 4
_UNREADABLE = (DurableError, sa.exc.SQLAlchemyError)


class Summary(NamedTuple):
    schema: str
    seen_at: float = float("-inf")
    counts: dict[str, int] | None = None
    troubles: Iterable[Trouble] = ()
    error: str | None = None

    @property
    def is_troubled(self) -> bool:
        return bool(self.error or self.troubles)


class Elsewhere(NamedTuple):
    cells: list[str]  # that have a match
    unsearched: int  # for want of time, or as they cannot be read


class Cells:
    def __init__(self, visits: Visits, schemas: Schemas) -> None:
        self._visits, self._schemas = visits, schemas
        self._summaries: dict[str, Summary] = {}
        self._surveying = threading.Lock()

    def add_to(self, site: Flask) -> None:
        site.wsgi_app = _mounted(site.wsgi_app)  # type: ignore[method-assign, assignment]
        site.before_request(self._choose)
        site.jinja_env.globals.update(elsewhere=self._elsewhere)

    def _choose(self) -> Response | str | None:
        """After the guards, so that a stranger learns no cell's name."""
        if request.endpoint == "static":
            return None
        if (schema := request.environ.get(SCHEMA)) is None:
            if request.endpoint != "overview":
                raise NotFound("This dashboard has several cells. Choose one on its first page.")
            return self._first_page()
        if schema not in self._schemas.names():
            del request.environ[SCHEMA]
            raise NotFound(f'The dashboard has no cell "{schema}".')
        return None

    def _first_page(self) -> Response | str:
        schemas = self._schemas.names()
        typed = request.args.get("cell", "").strip()
        matching = [each for each in schemas if typed.lower() in each.lower()]
        allowed = list(filter(self._visits.may_open, matching))
        if typed in allowed or (typed and len(allowed) == 1):
            return redirect(cell_path(typed if typed in allowed else allowed[0]), 303)
        found = sorted(self._survey(allowed), key=lambda each: not each.is_troubled)
        return render_template(
            "cells.html",
            typed=typed,
            cells=found[:MOST_SHOWN],
            total=len(found),
            troubled=sum(each.is_troubled for each in found),
            unseen=sum(not (each.counts or each.error) for each in found),
        )

    def _elsewhere(self, text: str) -> Elsewhere:
        """Searches the other cells that the visitor may open, as many as there is time for."""
        others = [each for each in self._schemas.names() if each != request.environ[SCHEMA]]
        others = list(filter(self._visits.may_open, others))
        give_up = time.monotonic() + _SECONDS_A_REQUEST

        def has_it(schema: str) -> bool | None:
            if time.monotonic() < give_up:
                with suppress(*_UNREADABLE), self._visits.looking_at(schema, _TIMEOUTS) as conn:
                    return bool(services.find_executions(conn, text, 1, brief=True))
            return None

        with ThreadPoolExecutor(_AT_A_TIME, "durable-search") as threads:
            answers = list(threads.map(has_it, others))
        return Elsewhere(list(compress(others, answers))[:MOST_SHOWN], answers.count(None))

    def _survey(self, schemas: list[str]) -> list[Summary]:
        """Looks at as many as there is time for, beginning with those seen longest ago."""
        give_up = time.monotonic() + _SECONDS_A_REQUEST

        def latest(schema: str) -> Summary:
            return self._summaries.get(schema) or Summary(schema)

        def look(schema: str) -> None:
            if time.monotonic() < give_up:
                self._summaries[schema] = self._summary(schema)

        with self._surveying, ThreadPoolExecutor(_AT_A_TIME, "durable-survey") as threads:
            list(threads.map(look, sorted(schemas, key=lambda each: latest(each).seen_at)))
        return list(map(latest, schemas))

    def _summary(self, schema: str) -> Summary:
        try:
            with self._visits.looking_at(schema, _TIMEOUTS) as conn:
                queues = list(services.queue_stats(conn).values())
                wrong = troubles(conn, queues)
        except _UNREADABLE as error:
            said = str(getattr(error, "orig", error)).partition("\n")[0]
            return Summary(schema, time.monotonic(), error=said)
        names = ("ready", "running", "waiting", "blocked")
        counts = {name: sum(getattr(queue, name) for queue in queues) for name in names}
        return Summary(schema, time.monotonic(), counts, wrong)


def _mounted(pages: WSGIApplication) -> WSGIApplication:
    """The cell becomes part of the prefix, so that links keep to it and paths are as with one."""

    def site(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if found := _PATH.fullmatch(environ.get("PATH_INFO", "")):
            root = environ.get("SCRIPT_NAME", "")
            environ = environ | {
                ROOT: root,
                SCHEMA: found[1],
                "SCRIPT_NAME": f"{root.rstrip('/')}/cells/{found[1]}",
                "PATH_INFO": found[2] or "/",
            }
        return pages(environ, start_response)

    return site
