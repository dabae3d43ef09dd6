"""Races for an entity's turn, a permit and a place in a map, forced at every point."""

from datetime import timedelta
from itertools import count
from uuid import uuid4

import pytest
import sqlalchemy as sa

from durable.limits import Limit
from durable.models import Execution, StepKind
from durable.services import clock
from durable.services.entities.lines import advance, lines_to_advance
from durable.services.executions import maps
from durable.services.executions.cancel import cancellation
from durable.services.executions.fence import Fence, Verdict
from durable.services.executions.finish import end
from durable.services.executions.invoke import invoke, try_submit
from durable.services.executions.options import requests
from durable.services.executions.turns import NewState
from durable.services.permits.grant import Ask, Decision, GiveBack, check_due, decide
from durable.services.steps.wait import Wait, evaluate_waits
from durable.sql.contention import Busy
from durable.sql.tables import entities
from durable.tasks import EndPolicy
from tests.support.interleaving import every_interleaving
from tests.support.invariants import broken_invariants

_numbers = count()


@pytest.fixture
def race(engine):
    def run(set_up):
        every_interleaving(engine, set_up)
        with engine.connect() as conn:
            assert broken_invariants(conn) == {}

    return run


@pytest.fixture
def commits(puppeteer):
    """Makes one transaction of an actor."""
    return lambda action: lambda: puppeteer.do(None, action)


@pytest.fixture
def ready(engine):
    def ready(*conditions):
        with engine.connect() as conn:
            return conn.scalars(sa.select(Execution.id).where(Execution.ready, *conditions)).all()

    return ready


@pytest.mark.parametrize("rival", ["holder ends", "next is cancelled"])
def test_one_call_gets_the_turn_whatever_ends_while_turns_are_given(
    race, puppeteer, commits, ready, rival
):
    @commits
    def give_turns(conn):
        return Verdict.BUSY if advance(conn, lines_to_advance(conn)).is_contended else None

    def set_up():
        entity_id = str(next(_numbers))
        call = commits(lambda c: invoke(c, "till.ring", queue="stage", entity_id=entity_id).id)
        first = call()
        give_turns()
        holder = puppeteer.do(None, lambda conn: puppeteer.claim(conn, first))
        second, third = call(), call()
        if rival == "holder ends":
            ends, due = (lambda: puppeteer.settle(holder.completion())), [second]
        else:
            puppeteer.settle(holder.completion())
            ends, due = commits(lambda conn: end(conn, [cancellation(second, None)])), [third]

        def check():
            give_turns()
            assert ready(Execution.entity_id == entity_id) == due

        return [give_turns], [ends, give_turns], check

    race(set_up)


@pytest.mark.parametrize("rival", ["nobody", "a call", "an earlier call", "a cancel"])
def test_a_call_that_passes_its_turn_on_leaves_it_with_one_call(
    race, engine, puppeteer, commits, ready, rival
):
    @commits
    def give_turns(conn):
        return Verdict.BUSY if advance(conn, lines_to_advance(conn)).is_contended else None

    def set_up():
        entity_id, calls = str(next(_numbers)), []

        def call(conn):
            calls.append(invoke(conn, "till.ring", queue="stage", entity_id=entity_id).id)

        commits(call)()
        give_turns()
        holder = puppeteer.do(None, lambda conn: puppeteer.claim(conn, calls.pop()))
        ending = holder.completion()._replace(has_a_turn=True, end_policy=EndPolicy())
        if rival == "an earlier call":
            call(slow := engine.connect())
        if rival != "a call":
            commits(call)()
            commits(call)()
        first = {
            "nobody": lambda: None,
            "a call": commits(call),
            "an earlier call": lambda: (slow.commit(), slow.close()),
            "a cancel": commits(lambda conn: end(conn, [cancellation(calls[0], None)])),
        }[rival]

        def check():
            give_turns()
            due = {"an earlier call": calls[:2], "a cancel": calls[1:]}.get(rival, calls[:1])
            [has_it] = ready(Execution.entity_id == entity_id)
            assert has_it in due

        return [lambda: puppeteer.settle(ending)], [first, give_turns], check

    race(set_up)


@pytest.mark.parametrize("rival", ["debounce", "supersede", "the same again"])
def test_a_turn_and_its_state_are_passed_on_once(race, puppeteer, commits, ready, rival):
    @commits
    def give_turns(conn):
        return Verdict.BUSY if advance(conn, lines_to_advance(conn)).is_contended else None

    def set_up():
        entity_id = str(next(_numbers))

        def call(**options):
            its = {"queue": "stage", "entity_id": entity_id} | options
            return puppeteer.do(None, lambda conn: invoke(conn, "till.ring", **its).id)

        def replace(conn):
            how = {"debounce": "1h"} if rival == "debounce" else {"supersede": True}
            [request] = requests("till.ring", [None], {"entity_id": entity_id, **keyed, **how})
            try:
                with conn.begin_nested():
                    try_submit(conn, [request])
            except Busy:
                return Verdict.BUSY

        keyed, first = {"queue": "stage", "dedupe_key": "k"}, call()
        give_turns()
        holder = puppeteer.do(None, lambda conn: puppeteer.claim(conn, first))
        ending = holder.completion()._replace(
            has_a_turn=True, end_policy=EndPolicy(), state=NewState("7")
        )
        call(**keyed), call()

        def settle():
            return puppeteer.settle(ending)

        def check():
            give_turns()
            assert len(ready(Execution.entity_id == entity_id)) == 1
            its = sa.select(entities.c.version).where(entities.c.id == entity_id)
            assert puppeteer.do(None, lambda conn: conn.scalar(its)) == first

        other = settle if rival == "the same again" else commits(replace)
        return [settle], [other, give_turns], check

    race(set_up)


def test_a_step_that_asks_while_the_permit_is_given_back_gets_it(race, puppeteer, commits, ready):
    def set_up():
        limit = Limit(str(next(_numbers)), None, 1)
        holder, asker = puppeteer.running(), puppeteer.running()
        held, asked = (
            Ask(Fence(it.id, it.token), limit, "s", "s", uuid4()) for it in (holder, asker)
        )
        answers = commits(lambda conn: decide(conn, [held])[0])()

        def ask(conn):
            answers[:] = decide(conn, [asked])[0]
            return answers

        def suspend():
            return answers == [Decision.GRANTED] or puppeteer.settle(asker.suspension("s"))

        def check():
            # An offer that found the asker's row locked is made by a check that is due in 10 ms.
            commits(lambda conn: (clock.advance(conn, timedelta(seconds=0.01)), check_due(conn)))()
            assert answers == [Decision.GRANTED] or ready(Execution.id == asker.id)

        return [commits(ask), suspend], [commits(lambda c: decide(c, [GiveBack(held)])[0])], check

    race(set_up)


@pytest.mark.parametrize("rival", ["sibling", "cancel"])
def test_a_map_starts_one_child_for_each_that_ends_and_none_outlives_it(
    race, puppeteer, commits, ready, rival
):
    def set_up():
        parent = puppeteer.running()
        family = {"parent_id": parent.id, "role": "linked"}
        rows = [it.row for it in requests("puppet", [None] * 5, {"queue": "stage"}, family)]
        ids = [row["id"] for row in rows]
        fence, branches = Fence(parent.id, parent.token), {str(id_): id_ for id_ in ids}
        wait = Wait(fence, "wait", 0, StepKind.WAIT_FOR_ALL, None, branches, None, frozenset(ids))

        def start(conn):
            maps.insert_items(conn, maps.items(parent.id, "wait", 2, rows))
            evaluate_waits(conn, [wait])
            return [puppeteer.claim(conn, id_) for id_ in ids[:2]]

        one, other = commits(start)()
        puppeteer.settle(parent.suspension())
        if rival == "sibling":
            second, due = (lambda: puppeteer.settle(other.completion())), ids[2:4]
        else:
            second, due = commits(lambda conn: end(conn, [cancellation(parent.id, None)])), []

        def check():
            assert sorted(ready(Execution.parent_id == parent.id)) == due

        return [lambda: puppeteer.settle(one.completion())], [second], check

    race(set_up)
