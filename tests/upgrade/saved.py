"""Saving a database as SQL, and opening it again. Earlier releases run the first two functions."""

import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from socket import gethostname

import psycopg

from durable.local import LocalPostgres, find_programs

FOLDER = Path(__file__).parent


@contextmanager
def new_database():
    with tempfile.TemporaryDirectory() as folder, LocalPostgres(folder) as server:
        yield server.url


def save(url, revision):
    pg_dump = next(iter(find_programs().values())) / "pg_dump"
    options = ("--schema=durable", "--column-inserts", "--no-owner", "--no-privileges")
    lines = subprocess.check_output([pg_dump, *options, url], text=True).split("\n")
    noise = ("--", "\\", "SET ", "SELECT pg_catalog.set_config")
    text = "".join(f"{each}\n" for each in lines if each and not each.startswith(noise))
    text = text.replace(str(Path.cwd()), ".").replace(gethostname(), "localhost")
    (FOLDER / f"{revision}.sql").write_text(text)


def restore(url, revision):
    with psycopg.connect(url) as conn:
        conn.execute("SET check_function_bodies = off")
        conn.execute((FOLDER / f"{revision}.sql").read_bytes())
        # The clock goes on from where it stood, however long ago that was.
        conn.execute("""
            UPDATE durable.settings
            SET clock_offset = (SELECT max(emitted_at) FROM durable.events) - now()
        """)
        conn.execute("UPDATE durable.leases SET expires_at = now()")


def restore_and_migrate(url, revision):
    restore(url, revision)
    migrate = [sys.executable, "-m", "durable", "migrate", "--database-url", url]
    subprocess.run(migrate, check=True, capture_output=True)
    return url
