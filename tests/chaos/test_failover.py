"""A URL that lists two hosts, and says nothing more, leads every connection to the primary."""

import socket
import threading
from contextlib import closing, suppress
from functools import partial

import pytest
import sqlalchemy as sa

from durable import DatabaseUnavailable, Durable
from durable.db.urls import parse_url
from tests.chaos import bank
from tests.chaos.customer import insist
from tests.chaos.servers import Pair, ask, listing
from tests.chaos.supervised import SupervisedProcess
from tests.faults.processes import Journal
from tests.faults.proxy import Proxy
from tests.support.barriers import eventually

_IS_STANDBY = "SELECT pg_is_in_recovery()"
_SESSIONS = "SELECT count(*) FROM pg_stat_activity WHERE datname = 'bank' AND query LIKE %s"


@pytest.fixture(scope="module")
def shared_pair():
    with Pair() as pair, closing(Durable(pair.primary.url_for("bank"))) as app:
        app.migrate()
        bank.open_accounts(app.database.engine)
        yield pair


@pytest.fixture
def pair(shared_pair):
    """Its standby comes first, whatever the last test did."""
    shared_pair.urls = [each.url_for("bank") for each in (shared_pair.standby, shared_pair.primary)]
    return shared_pair


def reaches_a_standby(source):
    with closing(Durable(source)) as app, app.database.connect() as raw:
        return raw.execute(_IS_STANDBY).fetchone()[0]


@pytest.mark.slow
def test_calls_leases_and_a_worker_find_the_primary_and_follow_it(pair, start_worker):
    with closing(Durable(listing(pair.urls))) as app:

        @app.task
        def look(ctx):
            return ctx.transaction("look", lambda session: session.scalar(sa.text(_IS_STANDBY)))

        def all_works():
            eventually(lambda: ask(pair.primary.url, _SESSIONS, "LISTEN%"), "a listener")
            with app.lease("vault"):
                assert insist(app.invoke, look).result(timeout="30s") is False
            assert ask(pair.standby.url, _SESSIONS, "%") == 0

        worker = start_worker(app)
        all_works()
        for _ in range(2):  # so that each host has been the standby
            pair.fail_over(0)
            pair.await_calm()
            all_works()
        worker.stop()


@pytest.mark.slow
def test_a_supervised_worker_finds_the_primary_and_follows_it(pair, tmp_path):
    build = partial(bank.build, listing(pair.urls), Journal(tmp_path / "journal"), bank.NEW)
    worker = SupervisedProcess(build, tmp_path / "log", lease="5s", concurrency=2)
    try:
        with closing(build()) as app:
            assert (
                app.invoke("part", arguments={"number": 1, "nth": 1}).result(timeout="30s")
                == "part 1"
            )
            pair.fail_over(0)
            pair.await_calm()
            assert (
                app.invoke("part", arguments={"number": 1, "nth": 2}).result(timeout="30s")
                == "part 2"
            )
    finally:
        worker.kill()
    assert (tmp_path / "log").read_text().count(" serves ") == 1


def test_our_connections_find_the_primary_though_the_hosts_engine_does_not(pair):
    engine = sa.create_engine(parse_url(listing(pair.urls)), poolclass=sa.NullPool)
    assert not reaches_a_standby(engine)
    with engine.connect() as conn:
        assert conn.scalar(sa.text(_IS_STANDBY))


def test_a_standby_is_used_if_it_is_asked_for_or_named_alone(pair, monkeypatch):
    assert reaches_a_standby(pair.urls[0])
    assert reaches_a_standby(f"{listing(pair.urls)}&target_session_attrs=any")
    monkeypatch.setenv("PGTARGETSESSIONATTRS", "standby")
    assert reaches_a_standby(listing(reversed(pair.urls)))


def test_hosts_in_the_environment_lead_to_the_primary(pair, monkeypatch):
    monkeypatch.setenv("PGHOST", f"{pair.standby.socket_folder},{pair.primary.socket_folder}")
    assert not reaches_a_standby("postgresql://postgres@/bank")


def test_a_role_that_may_only_read_can_use_the_same_url(pair):
    assert not reaches_a_standby(
        f"{listing(pair.urls)}&options=-cdefault_transaction_read_only%3Don"
    )


def test_with_only_standbys_the_error_says_so(pair):
    with pytest.raises(DatabaseUnavailable, match="hot standby"):
        reaches_a_standby(listing([pair.urls[0]] * 2))


def test_a_lost_host_is_not_tried_again_while_the_primary_answers(pair):
    """Each try could take the whole `connect_timeout`."""
    tries = []

    def turn_away():
        with suppress(OSError):
            while True:
                with lost.accept()[0]:
                    tries.append(True)

    with socket.create_server(("127.0.0.1", 0)) as lost, Proxy(pair.urls[1]) as primary:
        threading.Thread(target=turn_away, daemon=True).start()
        first = sa.make_url(primary.url).set(port=lost.getsockname()[1])
        with closing(Durable(listing([first, primary.url]))) as app:
            for connect in (app.database.connect, app.database.engine.connect) * 2:
                connect().close()
        assert len(tries) == 1
        lost.shutdown(socket.SHUT_RDWR)
