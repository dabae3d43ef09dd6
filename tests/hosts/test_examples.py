import hmac
import json
import socket
import subprocess
import sys
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import pytest

from durable import Durable
from tests.support.barriers import PATIENCE, eventually
from tests.support.projects import (
    ROOT,
    environment,
    for_sqlalchemy,
    libpq_variables,
    python,
    run_pytest,
)

FLASK_SHOP, DJANGO_SHOP = ROOT / "examples/flask_shop", ROOT / "examples/django_shop"
DJANGO_AGENT = ROOT / "examples/django_agent"


def django_variables(url):
    return libpq_variables(url) | {"SHOP_SECRET": "s", "SHOP_WEBHOOK_SECRET": "w"}


LONG = "three_years or 20000_rows"


@pytest.mark.slow
@pytest.mark.parametrize(("chosen", "count"), [(f"not ({LONG})", 27), (LONG, 2)])
def test_the_flask_shops_own_tests_pass(postgres, chosen, count):
    output = run_pytest("-k", chosen, cwd=FLASK_SHOP, DURABLE_TEST_SERVER_URL=postgres.url)

    assert f"{count} passed" in output


@pytest.mark.slow
def test_the_agents_own_tests_pass(empty_url):
    pytest.importorskip("pydantic_ai")
    variables = libpq_variables(empty_url) | {"AGENT_SECRET": "s"}

    assert "Ran 4 tests" in python("manage.py", "test", cwd=DJANGO_AGENT, **variables)


@pytest.mark.slow
def test_the_django_shops_own_tests_pass_and_leave_the_real_database_alone(empty_url):
    output = python("manage.py", "test", cwd=DJANGO_SHOP, **django_variables(empty_url))

    assert "Ran 5 tests" in output
    assert "Destroying test database" in output
    with closing(Durable(empty_url)) as app:
        assert app.migrate()[0] == "0001"


@contextmanager
def running(*arguments, log, variables, cwd=FLASK_SHOP, **options):
    command = [sys.executable, "-m", *arguments]
    with log.open("w") as output:
        process = subprocess.Popen(
            command, cwd=cwd, env=environment(**variables), stderr=output, **options
        )
    try:
        yield process
    finally:
        process.terminate()
        status = process.wait(PATIENCE)
    assert status == 0, log.read_text()
    assert "Traceback" not in log.read_text()


def request(listener, method, path, body=None, headers=None):
    with closing(HTTPConnection(*listener.getsockname(), timeout=PATIENCE)) as http:
        http.request(method, path, body, headers or {})
        response = http.getresponse()
        text = response.read()
    assert response.status < 300, text
    return json.loads(text or "null")


@pytest.mark.slow
def test_the_flask_shop_serves_orders_under_gunicorn_preload(empty_url, tmp_path, threads):
    variables = {
        "FLASK_APP": "shop",
        "FLASK_SQLALCHEMY_DATABASE_URI": for_sqlalchemy(empty_url),
        "FLASK_WEBHOOK_SECRET": "secret",
        "HOME": str(tmp_path),  # gunicorn keeps a control socket there
    }
    python("-m", "flask", "shop", "stock", "tea", "450", "40", cwd=FLASK_SHOP, **variables)

    def buy(_):
        order = request(listener, "POST", "/products/tea/checkout")["id"]
        body = json.dumps({"id": order, "order": order}).encode()
        signed = {"Signature": hmac.new(b"secret", body, "sha256").hexdigest()}
        signed["Content-Type"] = "application/json"
        request(listener, "POST", "/webhooks/payments", body, signed)
        eventually(lambda: request(listener, "GET", f"/orders/{order}")["status"] == "paid")
        request(listener, "POST", f"/orders/{order}/cancel")

    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        running(
            *("gunicorn", "--preload", "--workers=4", f"--bind=fd://{listener.fileno()}"),
            "shop:create_app()",
            pass_fds=[listener.fileno()],
            log=tmp_path / "gunicorn.log",
            variables=variables,
        ),
        running("flask", "durable", "worker", log=tmp_path / "worker.log", variables=variables),
        closing(Durable(empty_url)) as app,
    ):
        list(threads.map(buy, range(8)))
        eventually(lambda: len(app.list_executions(task="put_back", status="completed")) == 8)
        assert len(app.list_executions(task="refund", status="completed")) == 8
        assert len(app.list_executions(task="fulfil", status="cancelled")) == 8
