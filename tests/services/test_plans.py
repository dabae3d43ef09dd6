"""A plan made while the tables are nearly empty must still suit them when they are not."""

import pkgutil
from contextlib import closing
from datetime import timedelta
from importlib import import_module

import pytest
import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import psycopg

from durable import services
from durable.models import StepKind
from durable.runtime.worker.connections import worker_pool
from durable.services.entities.lines import advance, lines_to_advance
from durable.services.executions.fence import Verdict
from durable.services.runs.claim import claim
from durable.services.steps.wait import Undecided, evaluate_waits
from durable.tasks import EndPolicy
from tests.support.claims import Puppet, Puppeteer

LARGE_TABLES = {"executions", "steps", "subscriptions", "receipts", "events"}
WRITES = {
    f"{module.name}.{name}": statement
    for module in pkgutil.walk_packages(services.__path__, "durable.services.")
    for name, statement in vars(import_module(module.name)).items()
    if isinstance(statement, sa.Update | sa.Delete | sa.Insert | sa.Select)
    and any(
        verb in str(statement.compile(dialect=psycopg.dialect())) for verb in ("UPDATE ", "DELETE ")
    )
}


def parts(plan):
    yield plan
    for part in plan.get("Plans", ()):
        yield from parts(part)


def whole_scans(plan, partial_indexes):
    for part in parts(plan):
        is_scan = part.get("Relation Name") in LARGE_TABLES and "Scan" in part["Node Type"]
        is_lookup = "Index Cond" in part or "TID Cond" in part
        if is_scan and not is_lookup and part.get("Index Name") not in partial_indexes:
            yield part.get("Index Name", part["Relation Name"])


def reruns_a_union(plan):
    """Rechecking a row that has changed since the snapshot would run a UNION's arms again."""
    if plan["Node Type"] == "Subquery Scan":
        return False  # its row is kept for the recheck
    inputs = [p for p in plan.get("Plans", ()) if p["Parent Relationship"] in ("Outer", "Inner")]
    return plan["Node Type"] == "Append" or any(map(reruns_a_union, inputs))


@pytest.fixture
def pool(app):
    with closing(worker_pool(app, timedelta(minutes=1))) as pool:
        yield pool


def plans_of_writes(raw):
    plans = {}
    for name, statement in WRITES.items():
        compiled = statement.compile(dialect=psycopg.dialect(paramstyle="numeric_dollar"))
        raw.execute(f'PREPARE "{name}" AS {compiled}')
        nulls = ", ".join(["NULL"] * len(compiled.positiontup))
        explain = f'EXPLAIN (FORMAT JSON) EXECUTE "{name}"{nulls and f"({nulls})"}'
        [([explained],)] = raw.execute(explain)
        plans[name] = explained["Plan"]
    assert len(plans) > 20
    return plans


@pytest.mark.parametrize("rows", [0, 3])
def test_no_write_reads_a_whole_table(app, drain, pool, rows):
    app.invoke_many(app.task(lambda ctx: ctx.wait_for_event("w", "e"), name="t"), [None] * rows)
    drain()
    with pool.statement() as conn:
        raw = conn.connection.dbapi_connection
        raw.execute("VACUUM ANALYZE")
        partial = "SELECT indexname FROM pg_indexes WHERE indexdef LIKE '% WHERE %'"
        partial_indexes = {name for (name,) in raw.execute(partial)}
        plans = plans_of_writes(raw)

    found = {name: list(whole_scans(plan, partial_indexes)) for name, plan in plans.items()}
    assert {name: scans for name, scans in found.items() if scans} == {}


def test_no_write_is_fed_by_a_bare_union(pool):
    with pool.statement() as conn:
        plans = plans_of_writes(conn.connection.dbapi_connection)

    assert [
        name
        for name, plan in plans.items()
        for part in parts(plan)
        if part.get("Operation") in ("Update", "Delete") or part["Node Type"] == "LockRows"
        if reruns_a_union(part)
    ] == []


@pytest.mark.parametrize(("waiters", "targets"), [(1, 1000), (1000, 1)])
def test_an_ending_reads_only_the_subscriptions_that_await_it(app, engine, pool, waiters, targets):
    puppeteer = Puppeteer(engine)

    def running(count):
        ids = [handle.id for handle in app.invoke_many("puppet", [None] * count, queue="stage")]
        claims = claim(pool, puppeteer.claimant, 1, [], count, ids)
        return [Puppet(puppeteer, each.id, each.token) for each in claims]

    awaited = running(targets)
    waits = [each.wait(*awaited, kind=StepKind.WAIT_FOR_ALL) for each in running(waiters)]
    with pool.transaction() as conn:
        assert set(evaluate_waits(conn, waits)) == {Undecided.SUSPEND}

    rows_read = sa.text(
        "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables "
        "WHERE relname = 'subscriptions'"
    )
    with pool.transaction() as conn:
        before = conn.scalar(rows_read)
        verdicts = puppeteer.settle(*(each.completion() for each in awaited), conn=conn)
        read = conn.scalar(rows_read) - before

    assert set(verdicts) == {Verdict.OK}
    assert waiters * targets <= read <= 10 * waiters * targets


@pytest.mark.parametrize("passes_it_on", [True, False])
def test_a_turn_reads_little_of_a_long_line_that_was_never_analysed(
    app, engine, pool, passes_it_on
):
    def give_turns(conn):
        return advance(conn, lines_to_advance(conn))

    puppeteer = Puppeteer(engine)
    rows_read = sa.text(
        "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables "
        "WHERE relname = 'executions'"
    )
    pool.run(
        lambda c: c.exec_driver_sql("ALTER TABLE durable.executions SET (autovacuum_enabled = off)")
    )
    first, second, *_ = app.invoke_many("till.ring", [None] * 20_000, entity_id=1, queue="stage")
    while pool.run(give_turns).progress:
        pass
    holder = pool.run(lambda conn: puppeteer.claim(conn, first.id))
    ending = holder.completion()._replace(has_a_turn=passes_it_on, end_policy=EndPolicy())
    with pool.transaction() as conn:
        before = conn.scalar(rows_read)
        puppeteer.settle(ending, conn=conn)
        given = give_turns(conn).given
        read = conn.scalar(rows_read) - before

    assert app.get_execution(second).ready
    assert list(given) == ([] if passes_it_on else [second.id])
    assert read < 50
