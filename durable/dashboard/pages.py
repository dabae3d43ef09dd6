"""What each address shows."""

from datetime import timedelta

import sqlalchemy as sa
from flask import Flask, g, render_template, request
from werkzeug.exceptions import BadRequest

from durable import services
from durable.dashboard import charts
from durable.dashboard.bulk import VERBS
from durable.dashboard.choices import STATES, chosen
from durable.dashboard.timeline import laid_out
from durable.dashboard.visits import Visits, execution_id
from durable.models import Status
from durable.models.execution import was_paused
from durable.services import actions
from durable.services.entities import lines
from durable.services.executions.fork import forks_of
from durable.services.executions.retry import backing_off_among
from durable.services.queries import excerpts, forecasts, remedies
from durable.services.queries.charts import throughput
from durable.services.queries.entities import entity_info
from durable.services.queries.failures import MOST_READ, failure_groups
from durable.services.queries.overview import counted_page, lease_time
from durable.services.queries.schedules import standings
from durable.services.queries.timeline import timeline
from durable.services.queries.troubles import pauses, troubles
from durable.services.queries.unread import unread_events
from durable.sql.expressions import Row
from durable.values import names

PAGE_SIZE = 50
_TREE_SIZE = 60
_PERIODS = {"hour": timedelta(hours=1), "day": timedelta(days=1)}


class Pages:
    def __init__(self, visits: Visits) -> None:
        self._reading, self._may = visits.reading, visits.may

    def add_to(self, site: Flask) -> None:
        site.get("/")(self.overview)
        site.get("/executions")(self.executions)
        site.get("/executions/<ref>")(self.execution)
        site.get("/failures")(self.failures)
        site.get("/entity")(self.entity)
        site.get("/workers")(self.workers)
        site.get("/schedules")(self.schedules)

    def overview(self) -> str:
        if (period := request.args.get("period", "hour")) not in _PERIODS:
            raise BadRequest(f"The period must be {' or '.join(_PERIODS)}.")
        with self._reading() as conn:
            queues = list(services.queue_stats(conn).values())
            wrong, endings = troubles(conn, queues), throughput(conn, _PERIODS[period])
            paused = pauses(conn)
        return render_template(
            "overview.html",
            troubles=wrong,
            paused=paused,
            queues=queues,
            periods=_PERIODS,
            period=period,
            throughput=endings,
            chart=charts.stacked(endings),
            sparkline=charts.sparkline,
        )

    def executions(self) -> str:
        after = request.args.get("after") or None
        with self._reading() as conn:
            _offer_filters(conn, status=[*Status, *STATES])
            asked, filters = chosen()
            found, census = counted_page(conn, filters, PAGE_SIZE + 1, after)
            backing_off = backing_off_among(conn, (each.id for each in found))
        return render_template(
            "executions.html",
            executions=found[:PAGE_SIZE],
            has_more=len(found) > PAGE_SIZE,
            census=census,
            asked=asked,
            offered={
                name: verb
                for name, verb in VERBS.items()
                if asked and any(verb.action.finds(filters, each, backing_off) for each in found)
            },
        )

    def execution(self, ref: str) -> str:
        with self._reading() as conn:
            execution = excerpts.execution_excerpt(conn, id_ := execution_id(ref))
            steps = timeline(conn, execution, request.args.get("before", type=int))
            work = [entry.step for entry in steps.entries if entry.step and entry.is_work]
            can_retry = actions.RETRY.is_offered(execution) and self._may("retry", ref=id_)
            retry = remedies.PossibleRetry(None, set())
            rerun = None
            if can_retry and execution.ended_at:
                retry = remedies.possible_retry(conn, execution, [step.key for step in work])
                if retry.can_force or not retry.refusal:
                    rerun = forecasts.of_retry(conn, [id_], force=retry.can_force)
            events = remedies.awaited_events(conn, id_)
            fork_steps = remedies.possible_forks(execution, work)
            return render_template(
                "execution.html",
                execution=execution,
                explanation=services.explain(conn, id_),
                steps=steps,
                timeline=laid_out(steps.entries),
                items=excerpts.last_items(conn, id_),
                tree=services.execution_tree(conn, id_, _TREE_SIZE, brief=True),
                offered=self._offered(conn, execution),
                can_retry=can_retry and not retry.refusal and not was_paused(execution),
                retry=retry,
                rerun=rerun,
                fork_steps=fork_steps if fork_steps and self._may("fork", ref=id_) else (),
                forks=forks_of(conn, id_),
                events=events,
                if_it_fails=forecasts.of_cancel(conn, [id_]) if events else None,
                unread=unread_events(conn, id_),
                can_dismiss=remedies.may_dismiss(conn, id_),
            )

    def _offered(self, conn: sa.Connection, execution: Row) -> dict[str, forecasts.Forecast]:
        """What can be done to one that is open, by endpoint."""
        backing_off = backing_off_among(conn, [execution.id])
        return {
            endpoint: verb.forecast(conn, [execution.id])
            for endpoint, verb in VERBS.items()
            if verb.action is not actions.RETRY
            and verb.action.is_offered(execution, backing_off)
            and self._may(endpoint, ref=execution.id)
        }

    def failures(self) -> str:
        with self._reading() as conn:
            _offer_filters(conn)
            asked, filters = chosen()
            found = failure_groups(conn, filters)
        return render_template(
            "failures.html",
            failures=found,
            most_read=MOST_READ,
            asked=asked | {"status": Status.FAILED.value},
        )

    def entity(self) -> str:
        asked = request.args
        with self._reading() as conn:
            entity = entity_info(conn, asked["name"], asked["id"], PAGE_SIZE, asked.get("after"))
        return render_template("entity.html", entity=entity, most_counted=lines.MOST_COUNTED)

    def workers(self) -> str:
        with self._reading() as conn:
            workers, now = services.list_workers(conn), lease_time(conn)
        return render_template("workers.html", workers=workers, now=now)

    def schedules(self) -> str:
        start = names.storable_text(request.args.get("start", ""))
        with self._reading() as conn:
            found = standings(conn, PAGE_SIZE + 1, start=start, troubled="troubled" in request.args)
        return render_template(
            "schedules.html",
            standings=found[:PAGE_SIZE],
            following=found[-1].schedule.name if len(found) > PAGE_SIZE else None,
        )


def _offer_filters(conn: sa.Connection, **others: list[str]) -> None:
    """Kept in `g`, so that the page of a refusal has the form too."""
    tasks, queues = excerpts.known_names(conn)
    g.choices = others | {"task": tasks, "queue": queues}
