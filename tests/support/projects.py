"""Running hosts' projects as their users would: in processes of their own."""

import os
import subprocess
import sys
from pathlib import Path

from psycopg.conninfo import conninfo_to_dict

from durable.db.urls import parse_url

ROOT = Path(__file__).resolve().parents[2]


def run(*command, cwd, **variables):
    """Its output. Only `variables` can point it at a database."""
    finished = subprocess.run(
        command,
        cwd=cwd,
        env=environment(**variables),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert finished.returncode == 0, finished.stdout
    return finished.stdout


def python(*arguments, **options):
    return run(sys.executable, *arguments, **options)


def run_pytest(*arguments, **options):
    return python("-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments, **options)


def environment(**variables):
    foreign = ("PG", "DURABLE_DATABASE", "DURABLE_TEST", "PYTEST_", "DJANGO_", "FLASK_")
    return {k: v for k, v in os.environ.items() if not k.startswith(foreign)} | variables


def libpq_variables(url):
    names = {"dbname": "PGDATABASE", "host": "PGHOST", "port": "PGPORT", "user": "PGUSER"}
    return {names[name]: value for name, value in conninfo_to_dict(url).items()}


def for_sqlalchemy(url, driver="psycopg"):
    return parse_url(url).set(drivername=f"postgresql+{driver}").render_as_string(False)
