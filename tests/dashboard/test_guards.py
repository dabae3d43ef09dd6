"""Who gets in, which requests may act, and that users' text stays text."""

import base64
import http.client
import re
import signal
import socket
import subprocess
import sys
import threading
from contextlib import closing
from urllib.parse import urlsplit

import pytest
from werkzeug.test import Client
from werkzeug.utils import redirect

from durable import ConfigurationError, PermanentError, Retry
from durable.dashboard import create_dashboard, listen
from tests.dashboard.reading import text_of

TOKEN = "a-token=for:these-tests"
BEARER = {"Authorization": f"Bearer {TOKEN}"}


def basic(password):
    return {"Authorization": f"Basic {base64.b64encode(f'me:{password}'.encode()).decode()}"}


def status_of(url, headers, path="/workers"):
    with closing(http.client.HTTPConnection(urlsplit(url).netloc)) as connection:
        connection.request("GET", path, headers=headers)
        return connection.getresponse().status


@pytest.mark.parametrize(
    ("guards", "says"),
    [
        ({}, "pass authorize="),
        ({"token": ""}, "at least 16"),
        ({"token": " " * 20}, "at least 16"),
        ({"authorize": True}, "takes a function"),
    ],
)
def test_it_is_not_made_without_a_guard(app, guards, says):
    with pytest.raises(ConfigurationError, match=says):
        create_dashboard(app, **guards)


def test_with_no_token_given_one_is_made_and_its_link_signs_a_browser_in(app):
    with listen(app, port=0) as url, listen(app, port=0) as another:
        made, other = (urlsplit(each).query.removeprefix("token=") for each in (url, another))
        for headers in ({}, {"Host": "localhost"}, basic(other)):
            assert status_of(url, headers) == 401
        assert status_of(url, basic(made)) == 200

    client, browser = Client(create_dashboard(app, token=made)), {"Accept": "text/html"}
    assert client.get(f"/?token={other}", headers=browser).status_code == 401
    assert client.post(f"/pause?queue=q&token={made}").status_code == 401
    signed_in = client.get(f"/executions?token={made}&task=a", headers=browser)
    assert signed_in.location == "/executions?task=a"
    assert made not in signed_in.headers["Set-Cookie"]
    assert "HttpOnly" in signed_in.headers["Set-Cookie"]
    assert client.get("/workers").status_code == 200
    assert client.post("/pause?queue=q", headers={"Sec-Fetch-Site": "same-site"}).status_code == 403


def test_with_a_token_it_answers_to_any_name_but_only_with_the_token(app):
    with listen(app, port=0, token=f"{TOKEN}\n") as url:
        assert status_of(url, BEARER | {"Host": "ops.example"}) == 200
        assert status_of(url, basic(f" {TOKEN}")) == 200
        for wrong in ({}, basic(""), basic(TOKEN[:-1]), basic("é"), {"Authorization": "Basic !"}):
            assert status_of(url, wrong) == 401, wrong


def test_a_taken_port_is_named_and_is_free_again_afterwards(app):
    with listen(app, port=0) as url:
        port = urlsplit(url).port
        with pytest.raises(ConfigurationError, match=f"port {port}"), listen(app, port=port):
            pass
    assert "durable-dashboard" not in [thread.name for thread in threading.enumerate()]
    with listen(app, port=port) as again:
        assert status_of(again, {}, f"/?{urlsplit(again).query}") == 200


@pytest.mark.slow
def test_serve_blocks_until_it_is_interrupted(url):
    program = """
import signal, sys
from durable import Durable
from durable.dashboard import serve

signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    serve(Durable(sys.argv[1]), port=0, on_listening=lambda url: print(url, flush=True))
except KeyboardInterrupt:
    print("stopped")
"""
    command = [sys.executable, "-c", program, url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            link = server.stdout.readline().strip()
            assert status_of(link, {}, f"/?{urlsplit(link).query}") == 200
        finally:
            server.send_signal(signal.SIGINT)
        assert (server.stdout.read(), server.wait()) == ("stopped\n", 0)


@pytest.mark.parametrize(
    ("guards", "status"), [({"token": TOKEN}, 401), ({"authorize": lambda request: None}, 403)]
)
def test_a_stranger_is_refused_at_every_address(app, guards, status):
    handle = app.invoke("fulfil", queue="orders")
    site = create_dashboard(app, **guards)
    rules = list(site.url_map.iter_rules())
    assert len(rules) >= 10

    for rule in rules:
        path = rule.rule.replace("<ref>", str(handle.id)).replace("<path:filename>", "style.css")
        path = re.sub(r"<any\((\w+).*>", r"\1", path)
        for method in rule.methods:
            headers = {"Sec-Fetch-Site": "same-origin"}
            answer = Client(site).open(f"{path}?queue=orders", method=method, headers=headers)
            assert (answer.status_code, "fulfil" in answer.text) == (status, False), rule

    assert app.get_execution(handle).status == "pending"
    assert not app.queue_stats()["orders"].paused


def test_authorize_sees_the_request_and_may_send_its_own_answer(app):
    def authorize(request):
        if "X-Role" not in request.headers:
            return redirect("/login")
        return request.method == "GET" or request.headers["X-Role"] == "admin"

    client, headers = Client(create_dashboard(app, authorize)), {"Sec-Fetch-Site": "same-origin"}

    app.resume_queue("q")
    assert client.get("/").location == "/login"
    assert client.get("/", headers={"X-Role": "viewer"}).status_code == 200
    for role, status in (("viewer", 403), ("admin", 303)):
        answer = client.post("/pause?queue=q", headers=headers | {"X-Role": role})
        assert answer.status_code == status


@pytest.mark.parametrize("authorize", [lambda request: request.close, lambda request: 1 / 0])
def test_a_faulty_authorize_lets_nobody_in(app, authorize):
    assert Client(create_dashboard(app, authorize)).get("/").status_code == 500


def test_given_both_guards_neither_is_enough(app):
    client = Client(create_dashboard(app, lambda request: "X-Role" in request.headers, TOKEN))
    role = {"X-Role": "admin"}

    statuses = [client.get("/", headers=each).status_code for each in (role, BEARER, role | BEARER)]

    assert statuses == [401, 403, 200]


def test_only_its_own_pages_and_scripts_with_the_token_may_act(app):
    client = Client(create_dashboard(app, token=TOKEN))
    for headers, is_done in [
        ({"Sec-Fetch-Site": "cross-site"}, False),
        ({"Sec-Fetch-Site": "same-site", "Origin": "http://localhost"}, False),
        ({"Origin": "http://shop.example"}, False),
        ({"Origin": "http://localhost:8000"}, False),
        ({"Origin": "null"}, False),
        ({}, False),
        ({"Sec-Fetch-Site": "same-origin"}, True),
        ({"Origin": "http://localhost"}, True),
        (BEARER, True),
    ]:
        handle = app.invoke("fulfil")
        answer = client.post(f"/executions/{handle.id}/cancel", headers=basic(TOKEN) | headers)
        outcome = (answer.status_code, app.get_execution(handle).status)
        assert outcome == ((303, "cancelled") if is_done else (403, "pending")), headers


def test_pages_may_not_be_framed_or_cached_and_run_only_their_own_script(app):
    headers = Client(create_dashboard(app, token=TOKEN)).get("/", headers=BEARER).headers

    assert headers["Cache-Control"] == "no-store"
    assert "default-src 'none'" in headers["Content-Security-Policy"]
    assert "script-src 'self';" in headers["Content-Security-Policy"]
    assert "frame-ancestors 'none'" in headers["Content-Security-Policy"]


def marked(place):
    """Markup, an end of quotes, a template's braces, and a character that reverses the line."""
    return f"\"'><x-{place} x-y>{{{{7*7}}}}&amp;\u202e"


@pytest.mark.slow
def test_users_text_stays_text_in_every_place(app, operator, drain, start_worker, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: marked("host"))

    def fail():
        raise PermanentError(marked("error") + "\ud800\x00")

    @app.task(name=marked("child"), queue=marked("queue"))
    def child(ctx):
        ctx.wait_for_event(marked("wait"), marked("event"), match={"k": marked("match")})

    @app.task(name=marked("task"), queue=marked("queue"), retry=Retry(attempts=1))
    def task(ctx, payload):
        ctx.step(marked("step"), lambda: marked("value"), compensate=marked("undo"))
        ctx.emit("emit", "go")
        ctx.wait_for_any("race", {marked("branch"): ctx.subscribe("go", "go")})
        ctx.invoke("start", child)
        return marked("result") if payload is None else ctx.step("fail", fail)

    options = {"meta": {marked("key"): marked("meta")}, "group": marked("group")}
    app.invoke(task, marked("payload") + "\ud800", dedupe_key=marked("dedupe"), **options)
    app.invoke(task, None)
    app.cancel(app.invoke(child), reason=marked("reason"))
    app.schedule(marked("schedule"), child, cron="0 0 1 1 *")
    drain()
    start_worker()

    pages = [operator.get(path) for path in ("/", "/executions", "/workers", "/schedules")]
    pages += [operator.get(path) for path in ("/failures", "/bulk/retry?status=failed")]
    pages += [operator.open(execution) for execution in app.list_executions()]
    pages.append(operator.get("/executions", q=marked("search"), task=marked("filter")))
    pages.append(operator.post(*pages[0].actions("Pause")))
    assert {page.status for page in pages} == {200}
    pages.append(operator.get(f"/executions/{marked('address')}"))
    pages.append(operator.get("/executions", status=marked("status")))

    elements = [element for page in pages for element in page.root.iter()]
    assert [e.tag for e in elements if e.tag.startswith("x-") or "x-y" in e.attrib] == []
    assert not any("\u202e" in page.html for page in pages)
    shown = " ".join(
        [text_of(page.root) for page in pages] + [e.get("value", "") for e in elements]
    )
    places = """host error child queue wait event match task step value undo branch result key meta
        group payload dedupe reason schedule search filter address status"""
    assert [place for place in places.split() if f"<x-{place} x-y>{{{{7*7}}}}" not in shown] == []
    assert app.queue_stats()[marked("queue")].paused
