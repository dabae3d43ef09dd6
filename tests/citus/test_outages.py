"""Losing the cell's node is an outage, though the connection to the coordinator stays."""

import pytest
import sqlalchemy as sa

from durable import Retry
from durable.db.pool import is_transient
from tests.citus.cluster import ask


def on_first_insert(url, table, action):
    """The cell's node does this at the first insert. A sequence there counts the tries."""
    ask(url, "CREATE TABLE durable.tries (n bigserial)")  # so that every node has the sequence
    ask(
        url,
        f"""CREATE FUNCTION trouble() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                IF mod(nextval('durable.tries_n_seq'), 65536) = 1 THEN {action}; END IF;
                RETURN NEW;
            END $$""",
    )
    each_row = "FOR EACH ROW EXECUTE FUNCTION trouble()"
    ask(url, f"CREATE TRIGGER trouble BEFORE INSERT ON durable.{table} {each_row}")


HANG_UP = "PERFORM pg_terminate_backend(pg_backend_pid()), pg_sleep(30)"


@pytest.mark.parametrize(("action", "is_outage"), [(HANG_UP, True), ("RAISE 'no'", False)])
def test_a_lost_node_is_told_from_a_refused_row(app, url, action, is_outage):
    on_first_insert(url, "executions", action)
    with pytest.raises(sa.exc.DBAPIError) as raised:
        app.invoke("job")
    assert is_transient(raised.value) == is_outage
    assert app.list_executions() == []


def test_a_step_is_stored_when_the_node_is_back(app, url, drain):
    calls = []
    job = app.task(lambda ctx: ctx.step("charge", calls.append, 1), name="job", retry=Retry(1))
    handle = app.invoke(job)
    on_first_insert(url, "steps", HANG_UP)
    drain()
    assert (app.get_execution(handle).status, calls) == ("completed", [1])


def test_a_transactional_step_is_rerun_without_spending_an_attempt(app, url, shop, drain):
    calls = []

    def write(session):
        calls.append(session.execute(sa.text("INSERT INTO shop.orders VALUES (1)")))

    job = app.task(lambda ctx: ctx.transaction("write", write), name="job", retry=Retry(1))
    handle = app.invoke(job)
    on_first_insert(url, "steps", HANG_UP)
    drain()
    assert (app.get_execution(handle).status, len(calls), shop()) == ("completed", 2, [1])
