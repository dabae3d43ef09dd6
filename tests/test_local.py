"""The private server: starting, sharing, stopping, and what it says when it cannot start."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psycopg
import pytest
import sqlalchemy as sa

from durable.errors import ConfigurationError
from durable.local import LocalPostgres


@pytest.fixture
def folder() -> Iterator[Path]:
    # Not tmp_path: under root, the server's user cannot enter its parents.
    with tempfile.TemporaryDirectory(prefix="durable-test-") as name:
        yield Path(name)


def ask(url: str, query: str) -> Any:
    with psycopg.connect(url) as conn:
        cursor = conn.execute(query.encode())
        return cursor.fetchall()[0][0] if cursor.description else None


def answers(url: str) -> bool:
    try:
        return bool(ask(url, "SELECT true"))
    except psycopg.OperationalError:
        return False


def test_it_is_durable_private_and_gone_afterwards(folder):
    with LocalPostgres(folder) as server:
        assert ask(server.url, "SHOW fsync") == "on"
        assert ask(server.url, "SHOW listen_addresses") == ""
        assert ask(server.url, "SELECT current_user") == "postgres"
        assert server.socket_folder.stat().st_mode & 0o777 == 0o700
    assert not answers(server.url)
    assert not server.socket_folder.exists()


def test_a_long_path_with_spaces_and_quotes_works_through_sqlalchemy(folder, monkeypatch):
    folder.chmod(0o755)
    monkeypatch.setenv("PGPORT", "1")
    with LocalPostgres(folder / ("long " * 30) / 'it\'s "$HOME"') as server:
        url = sa.make_url(server.url).set(drivername="postgresql+psycopg")
        with sa.create_engine(url, poolclass=sa.NullPool).connect() as conn:
            assert conn.scalar(sa.text("SHOW data_directory")) == str(server.folder / "data")


def test_commits_and_the_url_survive_a_crash(folder):
    with LocalPostgres(folder) as server:
        url = server.url
        ask(url, "CREATE TABLE kept AS SELECT 7 AS n")
        server.stop("immediate")
        assert not answers(url)
        server.start()
        assert ask(url, "SELECT n FROM kept") == 7
    assert "automatic recovery" in server.log_file.read_text()


def test_databases_are_copied_and_dropped_while_in_use(folder):
    with LocalPostgres(folder) as server:
        ask(server.create_database("original"), "CREATE TABLE kept AS SELECT 7 AS n")
        copy = server.create_database("a copy", template="original")
        assert ask(copy, "SELECT n FROM kept") == 7
        held = psycopg.connect(copy)
        server.drop_database("a copy")
        held.close()
        assert not answers(copy)


def test_settings_and_a_port_reach_the_server(folder):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    with LocalPostgres(folder, port=port, settings={"cluster_name": "two words"}) as server:
        assert ask(f"postgresql://postgres@127.0.0.1:{port}", "SHOW cluster_name") == "two words"
        assert answers(server.url)


def test_two_starters_share_one_server_until_the_last_stops(folder):
    first, second = LocalPostgres(folder), LocalPostgres(folder)
    try:
        with ThreadPoolExecutor() as threads:
            list(threads.map(LocalPostgres.start, (first, second)))
        with pytest.raises(ConfigurationError, match="is in use with"):
            LocalPostgres(folder, settings={"fsync": "off"}).start()
        first.stop()
        assert answers(second.url)
    finally:
        first.stop()
        second.stop()
    assert not answers(second.url)


def test_a_server_left_by_a_killed_process_is_replaced(folder):
    script = (
        "import os, sys; from durable.local import LocalPostgres;"
        "server = LocalPostgres(sys.argv[1]).start(); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, folder]).returncode == -signal.SIGKILL
    left_behind = LocalPostgres(folder).pid
    with LocalPostgres(folder, settings={"work_mem": "7MB"}) as server:
        assert server.pid != left_behind
        assert ask(server.url, "SHOW work_mem") == "7MB"
    assert not answers(server.url)


def test_a_bad_setting_is_reported_in_the_servers_words(folder):
    server = LocalPostgres(folder, settings={"no_such_setting": "1"})
    with pytest.raises(ConfigurationError, match=r"unrecognized .* \"no_such_setting\""):
        server.start()
    assert not server.socket_folder.exists()


def test_data_of_another_major_version_is_refused_and_kept(folder):
    (folder / "data").mkdir()
    (folder / "data" / "PG_VERSION").write_text("12\n")
    with pytest.raises(ConfigurationError, match=r"data of PostgreSQL 12.*DURABLE_PG_BIN"):
        LocalPostgres(folder).start()
    assert (folder / "data" / "PG_VERSION").read_text() == "12\n"


def test_missing_programs_are_reported_with_the_fix(folder, monkeypatch):
    monkeypatch.setenv("DURABLE_PG_BIN", str(folder))
    with pytest.raises(ConfigurationError, match=r"DURABLE_PG_BIN names.*apt-get install"):
        LocalPostgres(folder).start()


def test_a_file_in_place_of_the_folder_is_refused(folder):
    folder.chmod(0o755)
    (folder / "file").touch()
    with pytest.raises(ConfigurationError, match="Choose a folder"):
        LocalPostgres(folder / "file").start()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root runs the server as another user")
def test_a_folder_out_of_the_servers_reach_is_refused_untouched(folder):
    with pytest.raises(ConfigurationError, match=r"cannot reach .*Choose a folder"):
        LocalPostgres(folder / "inner").start()
    assert (folder.stat().st_mode & 0o777, folder.stat().st_uid) == (0o700, 0)
    assert not any(folder.iterdir())


def test_an_unknown_way_to_stop_is_refused(folder):
    with pytest.raises(ValueError, match="'fast' or 'immediate'"):
        LocalPostgres(folder).stop("smart")


def test_a_standby_is_not_made_over_kept_data(folder):
    (folder / "data").mkdir()
    with pytest.raises(ConfigurationError, match="holds data already"):
        LocalPostgres(folder).start_as_standby(LocalPostgres(folder / "primary"))


def test_a_standby_of_a_stopped_server_says_what_failed_and_keeps_no_data(folder):
    with pytest.raises(ConfigurationError, match=r"(?s)pg_basebackup failed.*connection"):
        LocalPostgres(folder).start_as_standby(LocalPostgres(folder / "primary"))
    assert not (folder / "data").exists()
