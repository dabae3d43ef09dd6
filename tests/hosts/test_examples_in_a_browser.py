"""The examples' pages in headless Chromium, served and worked as their READMEs say."""

import os
import signal
import socket
import threading
from contextlib import closing, contextmanager

import pytest
import sqlalchemy as sa
from playwright.sync_api import expect

from durable import Durable
from durable.models import WorkerRecord
from examples.django_agent.agent.mock_model import MockModel
from tests.dashboard.test_browser import browser  # noqa: F401
from tests.hosts.test_examples import DJANGO_AGENT, running
from tests.support.barriers import eventually
from tests.support.projects import for_sqlalchemy, libpq_variables, python

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

SORRY = "I am sorry about order 7. I will ask a colleague to approve a refund."
# Its streams end sooner, so that the browser has to reconnect.
HASTY_SITE = """
from django.core.wsgi import get_wsgi_application

application = get_wsgi_application()

from agent import views

views.STREAM_TIMEOUT = "1s"
"""


@pytest.fixture
def page(browser):  # noqa: F811
    page, errors = browser.new_page(viewport={"width": 800, "height": 500}), []
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    assert errors == []


@contextmanager
def serving(wsgi, **options):
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        running(
            *("gunicorn", "--threads=8", f"--bind=fd://{listener.fileno()}", wsgi),
            pass_fds=[listener.fileno()],
            **options,
        ),
    ):
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


@pytest.fixture
def model():
    """It sends a token only when the test has released one."""
    tokens = threading.Semaphore(0)
    with MockModel(port=0, think=tokens.acquire) as model:
        threading.Thread(target=model.serve_forever, args=[0.01]).start()
        model.release = tokens.release
        yield model
        tokens.release(1000)
        model.shutdown()


def test_the_agents_page_shows_each_token_once_across_a_killed_worker(
    empty_url, tmp_path, model, page
):
    pytest.importorskip("pydantic_ai")
    variables = libpq_variables(empty_url) | {
        "AGENT_MODEL_URL": f"http://127.0.0.1:{model.server_port}",
        "AGENT_SECRET": "s",
        "DJANGO_SETTINGS_MODULE": "config.settings",
        "HOME": str(tmp_path),  # gunicorn keeps a control socket there
    }
    site = {"cwd": DJANGO_AGENT, "variables": variables}
    set_up = (
        "from django.core.management import call_command; call_command('migrate');"
        "User.objects.create_superuser('staff', password='a password');"
        "Order.objects.create(id=7, cents=450)"
    )
    python("manage.py", "shell", "-c", set_up, cwd=DJANGO_AGENT, **variables)
    (tmp_path / "hasty.py").write_text(HASTY_SITE)
    variables["PYTHONPATH"] = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", ".")])
    replies = page.locator(".assistant")

    with (
        serving("hasty:application", log=tmp_path / "web.log", **site) as url,
        running("manage", "durable", "worker", log=tmp_path / "worker.log", **site),
        closing(Durable(empty_url)) as app,
    ):
        page.goto(url)
        page.get_by_label("Question").fill("Please <b>refund</b> order 7")
        page.get_by_role("button", name="Send").click()
        model.release(3)
        expect(replies).to_have_text(["I am sorry"])

        # The browser reconnects with its Last-Event-ID, and is sent none of those again.
        with page.expect_response("**/turns/*") as reconnected:
            pass
        assert reconnected.value.request.header_value("Last-Event-ID")
        model.release(2)
        expect(replies).to_have_text(["I am sorry about order"])

        with app.database.engine.connect() as conn:
            os.kill(conn.scalars(sa.select(WorkerRecord.pid)).one(), signal.SIGKILL)
        model.release(100)
        expect(replies).to_have_text([SORRY])
        [turn] = app.list_executions(task="conversation.answer")
        assert turn.runs > 1

        eventually(lambda: app.list_executions(task="refund", status="waiting"))
        admin = page.context.browser.new_page()
        admin.goto(f"{url}/admin/agent/order/")
        admin.get_by_label("Username").fill("staff")
        admin.get_by_label("Password").fill("a password")
        admin.get_by_role("button", name="Log in").click()
        admin.locator(".action-select").check()
        admin.locator("[name=action]").select_option("approve")
        admin.locator("[name=index]").click()

        whole = [SORRY, "Thank you for waiting. Order 7 has been refunded."]
        expect(page.locator("[data-stream]")).to_have_count(0)
        expect(replies).to_have_text(whole)
        page.screenshot(path=tmp_path / "chat.png")
        page.reload()  # now from the entity's state
        expect(page.locator("main p")).to_have_text(["Please <b>refund</b> order 7", *whole])
        admin.close()
        page.close()


def test_the_shops_import_page_refuses_a_bad_file_shows_progress_and_cancels(
    empty_url, tmp_path, page
):
    variables = {
        "FLASK_APP": "shop",
        "FLASK_SQLALCHEMY_DATABASE_URI": for_sqlalchemy(empty_url),
        "HOME": str(tmp_path),
    }
    rows = "".join(f"s{n};Thé {n};4,50\r\n" for n in range(20_000))
    (prices := tmp_path / "prices.csv").write_bytes(f"SKU;Name;Price\r\n{rows}".encode("cp1252"))
    status = page.get_by_role("status")

    def upload(encoding):
        page.goto(f"{url}/sellers/acme/uploads")
        page.get_by_label("File").set_input_files(prices)
        page.get_by_label("Encoding").select_option(label=encoding)
        page.get_by_role("button", name="Import").click()

    with serving("shop:create_app()", log=tmp_path / "web.log", variables=variables) as url:
        upload("Unicode")
        expect(page.get_by_role("alert")).to_contain_text("Row 2 is not Unicode text")

        upload("Windows, Western")
        expect(status).to_have_text("Importing: 0 of 20,000 rows")
        page.get_by_role("button", name="Cancel").click()
        expect(status).to_have_text("Cancelled: 0 of 20,000 rows")

        with running(
            "flask", "durable", "worker", log=tmp_path / "worker.log", variables=variables
        ):
            upload("Windows, Western")
            expect(page.get_by_role("progressbar")).not_to_have_attribute("value", "0")
            page.screenshot(path=tmp_path / "import.png")
            expect(status).to_have_text("Done: 20,000 of 20,000 rows")
        expect(page.get_by_role("button", name="Cancel")).to_be_hidden()
        page.close()
