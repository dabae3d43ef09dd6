"""What every page needs: a connection, the time, and what its visitor may do."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from io import BytesIO
from typing import Any
from urllib.parse import quote, unquote, urlsplit
from uuid import UUID

import sqlalchemy as sa
from flask import current_app, g, request, url_for
from werkzeug.exceptions import NotFound

from durable.dashboard.guards import ROOT, Authorize, root_path
from durable.db.database import Database
from durable.db.pool import Timeouts
from durable.errors import InvalidValue
from durable.services import clock
from durable.services.queries.remedies import may_write
from durable.sql.contention import apply_settings
from durable.values import names

SCHEMA = "durable.schema"  # in the environment: the cell that a request is for, among several
_TIMEOUTS = Timeouts(statement=10, connect=10)
# Compiling a statement takes longer than these run, and so does planning for any parameter.
_PLANS = {"jit": "off", "plan_cache_mode": "force_custom_plan"}


class Visits:
    def __init__(self, home: Database, only: str | None, authorize: Authorize | None) -> None:
        self._home, self._only, self._authorize = home, only, authorize

    @property
    def _schema(self) -> str:
        return self._only or str(request.environ[SCHEMA])

    def writing(self) -> AbstractContextManager[sa.Connection]:
        return self._home.using(self._schema).writing()

    @contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        with self.looking_at(self._schema, _TIMEOUTS) as conn:
            g.now, g.may_write = clock.now(conn), may_write(conn, self._schema)
            yield conn

    @contextmanager
    def looking_at(self, schema: str, timeouts: Timeouts) -> Iterator[sa.Connection]:
        with self._home.using(schema).checked_pool(timeouts).transaction(timeouts) as conn:
            apply_settings(conn, _PLANS)
            yield conn

    def may_open(self, schema: str) -> bool:
        """Whether the visitor could see the present page in that cell."""
        if self._authorize is None:
            return True
        root = str(request.environ.get(ROOT, request.environ.get("SCRIPT_NAME", "")))
        there = {ROOT: root, SCHEMA: schema, "SCRIPT_NAME": f"{root.rstrip('/')}/cells/{schema}"}
        with current_app.request_context(request.environ | there):
            return self._authorize(request) is True

    def may(self, action: str, **values: Any) -> bool:
        """Whether the visitor could post there. `authorize` is asked once for each path."""
        if not g.may_write or self._authorize is None:
            return bool(g.may_write)
        address, answers = urlsplit(url_for(action, **values)), g.setdefault("may", {})
        if address.path not in answers:
            path = unquote(address.path, "latin-1").removeprefix(request.environ["SCRIPT_NAME"])
            post = {"REQUEST_METHOD": "POST", "PATH_INFO": path, "QUERY_STRING": address.query}
            empty = {"wsgi.input": BytesIO(), "CONTENT_LENGTH": "0"}
            with current_app.request_context(request.environ | post | empty):
                answers[address.path] = self._authorize(request) is True
        return bool(answers[address.path])


def cell_path(schema: str, page: str = "overview", **values: Any) -> str:
    own = quote(request.environ.get("SCRIPT_NAME", "").rstrip("/"), encoding="latin-1")
    return f"{root_path()}/cells/{schema}{url_for(page, **values).removeprefix(own)}"


def execution_id(ref: str) -> UUID:
    try:
        return names.execution_id(ref)
    except InvalidValue:
        raise NotFound(f"{ref} is not an execution's id. Try it in the search box.") from None
