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
        "Order.objects.create(id=7, cents=450); Order.objects.create(id=8, cents=900)"
    )
    python("manage.py", "shell", "-c", set_up, cwd=DJANGO_AGENT, **variables)
    (tmp_path / "hasty.py").write_text(HASTY_SITE)
    variables["PYTHONPATH"] = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", ".")])
    replies = page.locator(".assistant")

    def approve(order):
        admin.get_by_role("row", name=order).get_by_role("checkbox").check()
        admin.locator("[name=action]").select_option("approve")
        admin.locator("[name=index]").click()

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

        eventually(lambda: app.list_executions(task=turn.task, status="waiting"))
        admin = page.context.browser.new_page()
        admin.goto(f"{url}/admin/agent/order/")
        admin.get_by_label("Username").fill("staff")
        admin.get_by_label("Password").fill("a password")
        admin.get_by_role("button", name="Log in").click()
        approve("Order 7")

        whole = [SORRY, "Thank you for waiting. Order 7 has been refunded."]
        expect(page.locator("[data-stream]")).to_have_count(0)
        expect(replies).to_have_text(whole)
        page.screenshot(path=tmp_path / "chat.png")
        page.reload()  # now from the entity's state
        expect(page.locator("main p")).to_have_text(["Please <b>refund</b> order 7", *whole])

        # An operator cancels a turn that has paid, while the model is slow to say so.
        model.think = (tokens := threading.Semaphore(0)).acquire
        page.get_by_label("Question").fill("Refund order 8")
        page.get_by_role("button", name="Send").click()
        tokens.release(len(SORRY.split()))
        [turn] = eventually(lambda: app.list_executions(task=turn.task, status="waiting"))
        approve("Order 8")
        tokens.release(1)
        expect(replies.last).to_have_text("Thank")
        app.cancel(turn)
        tokens.release(100)
        expect(replies.last).to_have_text("Order 8 has been refunded.")
        page.reload()
        said = ["Please <b>refund</b> order 7", *whole, "Refund order 8"]
        expect(page.locator("main p")).to_have_text([*said, "Order 8 has been refunded."])
        admin.close()
        page.close()


def test_the_shops_import_page_names_bad_rows_shows_progress_cancels_and_resumes(
    empty_url, tmp_path, page
):
    variables = {
        "FLASK_APP": "shop",
        "FLASK_SQLALCHEMY_DATABASE_URI": for_sqlalchemy(empty_url),
        "HOME": str(tmp_path),
    }
    rows = "".join(f"s{n};Thé {n};$4,50\r\n" for n in range(2_000))
    prices = f"SKU;Name;Price\r\na;;1\r\nb;Pot;<b>\r\nc;Pot;1.234\r\n{rows}".encode("cp1252")
    status, alert, buttons = (page.get_by_role(role) for role in ("status", "alert", "button"))

    def upload(data, encoding="UTF-8"):
        (file := tmp_path / "prices.csv").write_bytes(data)
        page.goto(f"{url}/sellers/acme/uploads")
        page.get_by_label("File").set_input_files(file)
        page.get_by_label("Encoding").select_option(label=encoding)
        click("Import")

    def click(button):
        page.get_by_role("button", name=button).click()

    with serving("shop:create_app()", log=tmp_path / "web.log", variables=variables) as url:
        upload(b"x" * 20_000_000)
        message = page.get_by_label("File").evaluate("input => input.validationMessage")
        assert message == "The file must be under 20 MB. Split it into parts."
        upload(b"PK\x03\x04")
        expect(alert).to_contain_text('Save its sheet as "CSV UTF-8"')
        upload(prices)
        expect(alert).to_contain_text('Row 5 is not in the encoding "UTF-8"')

        upload(prices, "Windows, Western")
        expect(alert.get_by_role("listitem")).to_contain_text(
            ["Row 2: the name is missing", 'Row 3: "<b>" is not a price', "Row 4: the mark"]
        )
        expect(status).to_have_text("Not started: 0 of 2,000 rows")
        expect(buttons).to_have_text(["Import the good rows"])
        page.screenshot(path=tmp_path / "import.png")
        click("Import the good rows")
        expect(status).to_have_text("Importing: 0 of 2,000 rows")
        click("Cancel")
        expect(status).to_have_text("Cancelled: 0 of 2,000 rows")
        expect(buttons).to_have_text(["Resume"])
        older = page.url

        with running(
            "flask", "durable", "worker", log=tmp_path / "worker.log", variables=variables
        ):
            upload(b"sku,name,price\ns0,Tea,5\ns1,Tea,5")
            expect(status).to_have_text("Done: 2 of 2 rows")
            page.goto(older)
            click("Resume")
            expect(status).to_have_text(
                "Done: 2,000 of 2,000 rows, of which 2 kept the price from a newer file"
            )
        expect(page.get_by_role("progressbar")).to_have_attribute("value", "2000")
        expect(buttons).to_have_count(0)
        page.close()
