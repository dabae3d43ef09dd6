from uuid import uuid4

import pytest
import sqlalchemy as sa

from durable import ExecutionNotFound, services
from durable.services.queries import executions


@pytest.fixture
def conn(engine):
    with engine.connect() as conn:
        yield conn


def test_an_execution_is_found_by_whatever_a_person_has_in_hand(app, conn):
    reference, odd = uuid4(), 'é "\\ ) || (@ > 0\n%'
    number = app.invoke("a", meta={"order": 1042, "rush": True, "total": 9.5})
    text = app.invoke("a", meta={"ticket": "1042", "ref": str(reference), "zip": "007"})
    keyed = app.invoke("a", dedupe_key="k=1", meta={odd: odd, "parcels": [77, 78]})
    app.invoke("a", meta={"order": 10420, "1042": 7})

    for typed, expected in [
        ("1042", [text, number]),
        (" #1042 ", [text, number]),
        ("order=1042", [number]),
        ('ticket = "1042"', [text]),
        ("rush=True", [number]),
        ("9.50", [number]),
        ("007", [text]),
        (str(reference).upper(), [text]),
        (number.id.hex, [number]),
        ("k=1", [keyed]),
        ("78", [keyed]),
        (odd, [keyed]),
        (f"{odd}={odd}", [keyed]),
        *((nothing, []) for nothing in ("104", "=", "*=1042", "\x00\ud800", "9" * 5000, "-")),
    ]:
        found = services.find_executions(conn, typed)
        assert [each.id for each in found] == [each.id for each in expected], typed


@pytest.mark.parametrize(("recent", "sortable"), [(99, 99), (5, 99), (1, 99), (1, 2)])
def test_pages_are_the_same_however_they_are_found(app, conn, monkeypatch, recent, sortable):
    monkeypatch.setattr(executions, "_RECENT", recent)
    monkeypatch.setattr(executions, "_MOST_SORTED", sortable)
    newest_first = [each.id for each in app.invoke_many("a", range(7), meta={"shop": "x"})][::-1]
    app.invoke("a")
    first = services.find_executions(conn, "x", 3, status=iter(["pending"]))
    rest = services.find_executions(conn, "x", 9, after=first[-1])
    assert (len(first), [each.id for each in first + rest]) == (3, newest_first)


def test_a_search_can_use_an_index_for_every_way_of_matching(app, conn, monkeypatch):
    monkeypatch.setattr(executions, "_RECENT", 0)
    app.invoke("a")
    plans = []

    @sa.event.listens_for(conn, "before_cursor_execute")
    def plan(_conn, cursor, statement, parameters, *_):
        if "matches" in statement:
            plans.append(str(cursor.execute(f"EXPLAIN {statement}", parameters).fetchall()))

    services.find_executions(conn, "order=1042")
    conditions = [line for line in plans[0].split("), (") if "Index Cond" in line]
    assert sum("meta @?" in line for line in conditions) == 2
    assert sum("dedupe_key =" in line for line in conditions) == 1


def test_a_tree_keeps_the_nearest_and_counts_the_rest(app, conn, drain):
    @app.task
    def branch(ctx, depth: int):
        ctx.invoke_many("children", branch, [depth - 1] * 3 if depth else [])

    def shape(tree):
        return [*map(shape, tree.children), *[tree.omitted] * bool(tree.omitted)]

    root = app.invoke(branch, 2)
    drain()
    assert shape(services.execution_tree(conn, root)) == [[[], [], []]] * 3
    assert shape(services.execution_tree(conn, root, 5)) == [[[], 2], [3], [3]]
    assert shape(services.execution_tree(conn, root, 3, brief=True)) == [[3], [3], 1]
    assert shape(services.execution_tree(conn, root, 1)) == [3]
    with pytest.raises(ExecutionNotFound):
        services.execution_tree(conn, uuid4())
