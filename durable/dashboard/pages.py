"""What each address shows or does."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, cast
from uuid import UUID

import sqlalchemy as sa
from flask import Flask, g, redirect, render_template, request, url_for
from werkzeug import Response
from werkzeug.exceptions import BadRequest, Conflict, NotFound

from durable import services
from durable.dashboard import charts
from durable.dashboard.timeline import laid_out
from durable.db.database import Database
from durable.db.pool import Timeouts
from durable.errors import InvalidValue, QueueNotFound
from durable.models import Status
from durable.services import actions, clock
from durable.services.entities.lines import MOST_COUNTED
from durable.services.queries import excerpts
from durable.services.queries.charts import throughput
from durable.services.queries.entities import entity_info
from durable.services.queries.executions import Filters, parse_status
from durable.services.queries.overview import (
    execution_tree,
    find_executions,
    list_schedules,
    list_workers,
)
from durable.services.queries.timeline import timeline
from durable.sql.contention import apply_settings
from durable.values import names

PAGE_SIZE = 50
_TREE_SIZE = 60
_PERIODS = {"hour": timedelta(hours=1), "day": timedelta(days=1)}
_TIMEOUTS = Timeouts(statement=10, connect=10)
# Compiling a statement takes longer than these run, and so does planning for any parameter.
_PLANS = {"jit": "off", "plan_cache_mode": "force_custom_plan"}


class Pages:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add_to(self, site: Flask) -> None:
        site.get("/")(self.queues)
        site.post("/pause")(self.pause)
        site.post("/resume")(self.resume)
        site.get("/executions")(self.executions)
        site.get("/executions/<ref>")(self.execution)
        site.post("/executions/<ref>/cancel")(self.cancel)
        site.post("/executions/<ref>/retry")(self.retry)
        site.get("/entity")(self.entity)
        site.get("/workers")(self.workers)
        site.get("/schedules")(self.schedules)

    def queues(self) -> str:
        if (period := request.args.get("period", "hour")) not in _PERIODS:
            raise BadRequest(f"The period must be {' or '.join(_PERIODS)}.")
        with self._reading() as conn:
            queues = services.queue_stats(conn)
            endings = throughput(conn, _PERIODS[period])
            workers = [worker for worker in list_workers(conn) if worker.alive]
        return render_template(
            "queues.html",
            queues=list(queues.values()),
            serving=Counter(queue for worker in workers for queue in worker.queues),
            periods=_PERIODS,
            period=period,
            throughput=endings,
            chart=charts.stacked(endings),
            sparkline=charts.sparkline,
        )

    def executions(self) -> str:
        asked = {
            name: text
            for name in ("q", "status", "task", "queue", "parent", "entity", "entity_id")
            if (text := request.args.get(name, "").strip())
        }
        if is_blocked := asked.get("status", "").lower() == "blocked":
            asked["status"] = "blocked"
        elif "status" in asked:
            asked["status"] = parse_status(asked["status"]).value
        filters = cast(Filters, {name: asked[name] for name in asked.keys() - {"q"}})
        if is_blocked:
            filters |= {"status": None, "blocked": True}
        after = request.args.get("after") or None
        with self._reading() as conn:
            found = find_executions(
                conn, asked.get("q"), PAGE_SIZE + 1, after=after, brief=True, **filters
            )
            tasks, queues = excerpts.known_names(conn)
        return render_template(
            "executions.html",
            executions=found[:PAGE_SIZE],
            has_more=len(found) > PAGE_SIZE,
            asked=asked,
            choices={"status": [*Status, "blocked"], "task": tasks, "queue": queues},
        )

    def execution(self, ref: str) -> str:
        before = request.args.get("before", type=int)
        with self._reading() as conn:
            execution = excerpts.execution_excerpt(conn, _execution_id(ref))
            steps = timeline(conn, execution, before)
            items = excerpts.last_items(conn, execution.id)
            explanation = services.explain(conn, execution.id)
            tree = execution_tree(conn, execution.id, _TREE_SIZE, brief=True)
        return render_template(
            "execution.html",
            execution=execution,
            explanation=explanation,
            steps=steps,
            timeline=laid_out(steps.entries),
            items=items,
            tree=tree,
            can_cancel=actions.CANCEL.is_offered(execution),
            can_retry=actions.RETRY.is_offered(execution),
        )

    def entity(self) -> str:
        asked = request.args
        with self._reading() as conn:
            entity = entity_info(conn, asked["name"], asked["id"], PAGE_SIZE, asked.get("after"))
        return render_template("entity.html", entity=entity, most_counted=MOST_COUNTED)

    def workers(self) -> str:
        with self._reading() as conn:
            return render_template("workers.html", workers=list_workers(conn))

    def schedules(self) -> str:
        with self._reading() as conn:
            return render_template("schedules.html", schedules=list_schedules(conn))

    def cancel(self, ref: str) -> Response:
        reason = request.form.get("reason", "").strip() or None
        with self._database.writing() as conn:
            if not services.cancel(conn, _execution_id(ref), reason=reason):
                raise Conflict(f"Nothing was changed: {actions.TOO_LATE_TO_CANCEL}.")
        return _see("execution", ref=ref)

    # Names come in the address, which keeps every character; a form would alter line breaks.
    def retry(self, ref: str) -> Response:
        with self._database.writing() as conn:
            services.retry(conn, _execution_id(ref), from_step=request.args.get("from_step"))
        return _see("execution", ref=ref)

    def pause(self) -> Response:
        return self._set_paused(True)

    def resume(self) -> Response:
        return self._set_paused(False)

    def _set_paused(self, paused: bool) -> Response:
        try:
            with self._database.writing() as conn:
                actions.set_paused(conn, request.args["queue"], paused)
        except QueueNotFound as error:
            raise NotFound(f"Nothing was changed: {error}") from None
        return _see("queues")

    @contextmanager
    def _reading(self) -> Iterator[sa.Connection]:
        with self._database.checked_pool(_TIMEOUTS).transaction(_TIMEOUTS) as conn:
            apply_settings(conn, _PLANS)
            g.now = clock.now(conn)
            yield conn


def _execution_id(ref: str) -> UUID:
    try:
        return names.execution_id(ref)
    except InvalidValue:
        raise NotFound(f"{ref} is not an execution's id. Try it in the search box.") from None


def _see(page: str, **values: Any) -> Response:
    return redirect(url_for(page, **values), 303)
