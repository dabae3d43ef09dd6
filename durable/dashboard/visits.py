"""What every page needs: a connection, the time, and what its visitor may do."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from typing import Any
from urllib.parse import unquote, urlsplit
from uuid import UUID

import sqlalchemy as sa
from flask import current_app, g, request, url_for
from werkzeug.exceptions import NotFound

from durable.dashboard.guards import Authorize
from durable.db.database import Database
from durable.db.pool import Timeouts
from durable.errors import InvalidValue
from durable.services import clock
from durable.services.queries.offers import may_write
from durable.sql.contention import apply_settings
from durable.values import names

_TIMEOUTS = Timeouts(statement=10, connect=10)
# Compiling a statement takes longer than these run, and so does planning for any parameter.
_PLANS = {"jit": "off", "plan_cache_mode": "force_custom_plan"}


class Visits:
    def __init__(self, database: Database, authorize: Authorize | None) -> None:
        self.writing = database.writing
        self._database, self._authorize = database, authorize

    @contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        with self._database.checked_pool(_TIMEOUTS).transaction(_TIMEOUTS) as conn:
            apply_settings(conn, _PLANS)
            g.now, g.may_write = clock.now(conn), may_write(conn, self._database.schema)
            yield conn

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


def execution_id(ref: str) -> UUID:
    try:
        return names.execution_id(ref)
    except InvalidValue:
        raise NotFound(f"{ref} is not an execution's id. Try it in the search box.") from None
