"""The dashboard in headless Chromium, against a server of the test's own."""

import os
import re
import shutil
import threading
from contextlib import contextmanager
from datetime import timedelta
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect, sync_playwright
from werkzeug import Response
from werkzeug.serving import make_server
from werkzeug.utils import redirect

from durable import Retry, Worker
from durable.dashboard import bulk, create_dashboard, listen
from tests.dashboard.scenes import LONG_QUEUE, add_worker, busy_hour, incident, order_on_its_way

QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]
expect.set_options(timeout=30_000)


@pytest.fixture
def browser():
    # For one test only: while Playwright runs, an event loop is running on this thread.
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=QUIET)
        yield browser
        browser.close()


@pytest.fixture
def orders(app, drain):
    """Two orders, each waiting on a child that waits on a grandchild that waits on an event."""

    @app.task
    def book_courier(ctx):
        ctx.wait_for_event("booked", "courier.booked")

    @app.task
    def ship(ctx):
        ctx.invoke_and_wait("courier", book_courier)

    @app.task
    def fulfil(ctx):
        ctx.step("charge", int)
        ctx.invoke_and_wait("shipping", ship)

    handles = {number: app.invoke(fulfil, meta={"order": number}) for number in (1042, 1043)}
    drain()
    return handles


def test_an_operator_finds_an_order_cancels_it_and_sees_its_tree_cancelled(app, orders, browser):
    page, complaints, fetched = browser.new_page(), [], []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("request", lambda request: fetched.append(request.url))
    tree = page.locator(".tree .badge")

    with listen(app, port=0) as url:
        page.goto(url)
        page.get_by_role("searchbox").fill("1042")
        page.keyboard.press("Enter")
        page.get_by_role("link", name="fulfil").click()
        expect(page.locator(".explanation")).to_contain_text('for event "courier.booked"')
        expect(tree).to_have_text(["waiting"] * 3)

        page.get_by_text("Cancel…").click()
        page.get_by_label("Reason").fill("The customer <b>rang</b>")
        page.get_by_role("button", name="Cancel execution").click()

        expect(tree).to_have_text(["cancelled"] * 3)
        expect(page.locator(".explanation")).to_contain_text("The customer <b>rang</b>")

    for number, status in ((1042, "cancelled"), (1043, "waiting")):
        assert [each.status for each in app.list_executions(meta={"order": number})] == [status] * 3
    assert complaints == []
    assert [each for each in fetched if not each.startswith(url.partition("?")[0])] == []


OFF_SCREEN = """[...document.querySelectorAll("a, button, input, select, td, .badge")]
    .filter(it => it.checkVisibility() && it.getBoundingClientRect().right > innerWidth)
    .map(it => it.outerHTML)"""
# A badge's background is translucent, so it is painted over what is behind it.
LEAST_CONTRAST = """() => {
    const paint = document.createElement("canvas").getContext("2d", {willReadFrequently: true});
    const luminance = (...colours) => {
        for (const colour of colours) { paint.fillStyle = colour; paint.fillRect(0, 0, 1, 1); }
        const [r, g, b] = [...paint.getImageData(0, 0, 1, 1).data].map(v => v / 255)
            .map(v => v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const behind = it =>
        it ? [...behind(it.parentElement), getComputedStyle(it).backgroundColor] : [];
    return Math.min(...[...document.querySelectorAll(".badge, .quiet, a")].map(it => {
        const ratio = luminance(getComputedStyle(it).color) / luminance(...behind(it));
        return Math.max(ratio, 1 / ratio);
    }));
}"""


class Screen:
    """A page that is checked at each `look`. SCREENSHOTS may name a folder to save it in."""

    def __init__(self, browser, width):
        # With no password to try, Chromium would not show the page that refuses it.
        guess = {"username": "me", "password": "a guess"}
        self.page = browser.new_page(
            viewport={"width": width, "height": 800}, http_credentials=guess
        )
        self._width = width

    def look(self, name):
        page = self.page
        page.wait_for_load_state()
        assert page.evaluate(OFF_SCREEN) == [], name
        assert page.evaluate("document.documentElement.scrollWidth") <= self._width, name
        for scheme in ("dark", "light"):
            page.emulate_media(color_scheme=scheme)
            assert page.evaluate(LEAST_CONTRAST) >= 4.5, (name, scheme)
        if folder := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{name}-{self._width}.png", full_page=True)

    def click(self, name, role="link"):
        self.page.get_by_role(role, name=name).first.click()

    def says(self, text):
        expect(self.page.locator("main")).to_contain_text(text)


@pytest.mark.slow
def test_it_follows_the_colour_scheme_fits_a_phone_and_refreshes_itself(app, orders, browser):
    screen, reds = Screen(browser, 390), {}
    page = screen.page
    page.clock.install()
    with listen(app, port=0) as url:
        page.goto(url)
        screen.look("calm")
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
            reds[scheme] = int(colour.removeprefix("rgb(").partition(",")[0])

        app.invoke("ship", queue=LONG_QUEUE)
        page.clock.run_for(5000)
        screen.says(f'No live worker serves queue "{LONG_QUEUE}"')
        screen.look("refreshed")
    page.clock.run_for(5000)

    expect(page.get_by_role("status")).to_contain_text("out of date")
    assert reds["dark"] < 50 < 200 < reds["light"]


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("width", [390, 1280])
def test_an_incident_is_handled_from_the_first_page_on(
    app, engine, clock, browser, width, monkeypatch
):
    scene, screen = incident(app), Screen(browser, width)
    page, click, says, look = screen.page, screen.click, screen.says, screen.look
    clock.advance("40m")
    add_worker(engine, host="worker-1", queues=["mail"], expires_in=timedelta(minutes=2))
    add_worker(engine, host="worker-2", queues=["bank"], expires_in=timedelta(minutes=-1))

    with listen(app, port=0) as link:
        home = link.partition("?")[0]

        def show(execution):
            page.goto(f"{home}executions/{execution.id}")

        assert page.goto(home).status == 401
        expect(page.locator(".card")).to_have_css("border-radius", "10px")
        look("refused")
        page.goto(link)
        assert page.url == home

        says('No live worker serves queue "bank", where 1 execution is due.')
        says("1 compensation failed")
        look("overview")
        click("Backlog")
        expect(page.locator("tbody tr")).to_have_count(1)
        click("Overview")
        click("Pause", "button")
        expect(page.locator(".badge.paused")).to_have_count(1)
        click("Resume", "button")
        expect(page.locator(".badge.paused")).to_have_count(0)
        page.evaluate("document.querySelector('td form').action += 'x'")
        click("Pause", "button")
        says('There is no queue "bankx"')

        click("Workers")
        expect(page.locator(".badge")).to_have_text(["late", "lost"])
        look("workers")

        click("Overview")
        click('Schedule "nightly" failed')
        says("03:00:00 JST")
        look("schedules")
        click("Schedules")
        click("Pause", "button")
        says("paused")
        click("Resume", "button")
        click("Run now…", "button")
        look("run-now")
        page.get_by_role("button", name="Run now", exact=True).dblclick()
        says("has been due to start")
        click("Schedules")
        click("History")
        says("2 executions")

        click("Executions")
        page.get_by_role("searchbox").fill("Order 1042")
        page.keyboard.press("Enter")
        says("81 executions")
        expect(page.locator("td.name").first).to_have_text("fulfil")
        click("fulfil")
        expect(page.locator(".explanation p").last).to_contain_text("ZeroDivisionError")
        expect(page.locator(".tree ul .badge").first).to_have_text("retrying")
        look("order")

        show(scene.gather)
        expect(page.locator(".timeline summary .badge")).to_have_text(["failed"])
        page.locator(".timeline summary").get_by_role("link", name="resell").last.click()
        says("It cannot be retried")
        expect(page.get_by_role("button", name="Retry")).to_have_count(0)
        look("undone")

        show(scene.slow_refund)
        click("Cancel…", "button")
        expect(page.get_by_role("dialog")).to_contain_text("is not undone")
        look("cancel-refund")
        page.keyboard.press("Escape")
        expect(page.get_by_role("dialog")).to_have_count(0)
        click("Cancel…", "button")
        page.get_by_role("button", name="Cancel execution").dblclick()
        says('"refund" was cancelled')

        show(scene.failed_refund)
        click("Dismiss…", "button")
        click("Dismiss failure", "button")
        expect(page.get_by_role("button", name="Dismiss…")).to_have_count(0)
        expect(page.get_by_role("button", name="Retry…")).to_have_count(0)

        show(scene.approval)
        says('for event "approved"')
        click("Send approved…", "button")
        look("send")
        page.get_by_label("Payload").fill('{"order": 7}')
        click("Send event", "button")
        says("has been sent the event")

        show(scene.charges[0])
        page.locator(".timeline .name").first.click()
        click("Retry from here…")
        says('Steps "quote", "pay" will run again')
        look("redo")
        click("Retry from this step", "button")
        says("has been due")

        click("Failures")
        page.get_by_label("from").fill("1 Day ago")
        click("Search", "button")
        expect(page).to_have_url(re.compile("since=1"))
        look("failures")
        click("Retry…")
        look("bulk-question")
        click("Retry 2 executions", "button")
        says("Retried 2 executions.")

        monkeypatch.setattr(bulk, "_SECONDS_A_REQUEST", 0)
        monkeypatch.setitem(bulk.VERBS, "cancel", bulk.VERBS["cancel"]._replace(at_a_time=30))
        page.goto(f"{home}executions?task=pack")
        click("Cancel these…")
        page.get_by_label("Reason").fill("The warehouse flooded")
        click("Cancel 80 executions", "button")
        says("Cancelled 80 executions.")
        look("bulk-outcome")
        page.goto(f"{home}executions?status=failed&since=1d")
        look("list")

    assert {each.error for each in app.list_executions(task="pack")} == {"The warehouse flooded"}
    scene.bank.is_up = True
    Worker(app).drain()
    assert [app.get_execution(each).result for each in scene.charges] == ["ch_101", "ch_102"]
    assert app.get_execution(scene.approval).result == {"order": 7}


@contextmanager
def serving(site):
    server = make_server("127.0.0.1", 0, site, threaded=True)
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}/"
    finally:
        server.shutdown()


@pytest.mark.slow
def test_a_form_on_another_site_cannot_cancel(app, browser):
    handle, page = app.invoke("fulfil"), browser.new_page()
    with listen(app, port=0) as url:
        page.goto(url)  # it is signed in
        form = f'<form method="post" action="{page.url}executions/{handle.id}/cancel"><button>Go'
        with serving(Response(form, mimetype="text/html")) as elsewhere:
            page.goto(elsewhere)
            page.get_by_role("button").click()
            expect(page.get_by_role("alert")).to_contain_text("nothing was changed")

    assert app.get_execution(handle).status == "pending"


@pytest.mark.slow
def test_no_payload_is_guessed_and_what_is_refused_stays_in_its_form(app, drain, browser):
    refund = app.task(lambda ctx, _: None, name="refund")

    @app.task
    def order(ctx):
        ctx.step("charge", int, compensate=refund)
        return ctx.wait_for_event("shipped", "shipped", match={"order": 7})["carrier"]

    handle, screen = app.invoke(order), Screen(browser, 390)
    page, mistyped = screen.page, '{\n  "order": "7",\n  "carrier": "</textarea>"\n}'
    drain()
    with listen(app, port=0) as url:
        page.goto(url)
        screen.click("Failures")
        page.get_by_label("Error").fill("HTTP 503")
        page.get_by_label("Task").select_option("order")
        page.get_by_label("from").fill("teatime")
        screen.click("Search", "button")
        expect(page.get_by_role("alert")).to_contain_text("'teatime' is not a time")
        expect(page.get_by_label("from")).to_have_value("teatime")
        screen.look("refused-filter")
        page.get_by_label("from").fill("yesterday")
        screen.click("Search", "button")
        screen.says("No failures")
        expect(page).to_have_url(re.compile(r"error=HTTP\+503&task=order.*since=yesterday"))

        page.goto(f"{url.partition('?')[0]}executions/{handle.id}")
        screen.click("Send shipped…", "button")
        expect(page.get_by_role("dialog")).to_contain_text('"refund" for "charge"')
        screen.click("Send event", "button")
        expect(page.locator("textarea:invalid")).to_have_value("")
        screen.look("send")
        page.get_by_label("Payload").fill(mistyped)
        screen.click("Send event", "button")
        expect(page.get_by_role("alert")).to_contain_text("would not wake it")
        expect(page.get_by_label("Payload")).to_have_value(mistyped)
        screen.look("refused-send")
        page.get_by_label("Payload").fill('{"order": 7, "carrier": "post"}')
        screen.click("Send event", "button")
        expect(page.locator("#notice")).to_contain_text("The event was sent")
        screen.look("sent")

    drain()
    assert (app.get_execution(handle).result, app.list_executions(task=refund)) == ("post", [])


@pytest.mark.slow
def test_a_login_leads_back_to_the_question_and_a_second_answer_does_nothing(app, browser):
    one, many, page = app.invoke("one"), app.invoke("many"), browser.new_page()
    has_expired = threading.Event()

    def authorize(request):
        if request.path == "/login":
            has_expired.clear()
            return redirect(request.args["next"])
        if has_expired.is_set() and request.method == "POST":
            return redirect("/login?" + urlencode({"next": request.full_path}))
        return True

    def confirm_through_a_login(button, handle):
        page.get_by_label("Reason").fill("The customer rang")
        has_expired.set()
        page.get_by_role("button", name=button).click()
        expect(page.locator("#notice")).to_contain_text("was not carried out")
        expect(page.get_by_label("Reason")).to_have_value("The customer rang")
        assert app.get_execution(handle).status == "pending"
        page.get_by_role("button", name=button).click()

    with serving(create_dashboard(app, authorize)) as home:
        page.goto(f"{home}executions/{one.id}")
        page.get_by_text("Cancel…").click()
        confirm_through_a_login("Cancel execution", one)
        expect(page.locator("#notice")).to_contain_text("It was cancelled")
        page.goto(f"{home}bulk/cancel?task=many")
        confirm_through_a_login("Cancel 1 execution", many)
        expect(page.locator("h1")).to_have_text("Cancelled 1 execution.")
        page.reload()
        expect(page.locator("h1")).to_have_text("Nothing was left to cancel.")

    assert [app.get_execution(each).error for each in (one, many)] == ["The customer rang"] * 2


@pytest.mark.slow
def test_the_manuals_pictures(app, engine, clock, browser):
    """With SCREENSHOTS, it saves what become docs/dashboard.png and docs/overview.png."""
    order, screen = order_on_its_way(app, clock), Screen(browser, 1280)
    with listen(app, port=0) as link:
        screen.page.goto(link)
        screen.page.goto(f"{screen.page.url}executions/{order.id}")
        screen.says('for event "courier.booked"')
        screen.look("manual-dashboard")

        busy_hour(engine, clock.now())
        screen.click("Overview")
        screen.says('No live worker serves queue "warehouse"')
        screen.look("manual-overview")


@pytest.mark.slow
def test_an_order_is_held_hurried_and_forked(app, drain, browser):
    screen, mails = Screen(browser, 390), []
    page, click, says, look = screen.page, screen.click, screen.says, screen.look
    notice, question = page.locator("#notice"), page.get_by_role("dialog")

    def send():
        mails.append("mail")
        if len(mails) == 1:
            raise ConnectionError

    @app.task(retry=Retry(delay="1h", max_delay="1h"))
    def confirm(ctx):
        ctx.step("render", int)
        ctx.step("send", send)

    handle = app.invoke(confirm)
    app.emit("adress.changed", {"city": "Oslo"}, to=handle)
    drain()

    with listen(app, port=0) as url:
        page.goto(url)
        click("Executions")
        click("confirm")
        says("Unread events")
        click("Pause…", "button")
        expect(question).to_contain_text("Nothing is undone")
        click("Pause execution", "button")
        expect(page.locator(".heading .badge")).to_have_text("paused")
        look("paused")

        click("Executions")
        page.get_by_label("Status").select_option("paused")
        click("Search", "button")
        click("Resume these…")
        click("Resume 1 execution", "button")
        says("Resumed 1 execution.")

        click("Executions")
        click("confirm")
        click("Try now…", "button")
        look("try-now")
        click("Try execution now", "button")
        expect(notice).to_contain_text("cut short")
        drain()

        page.reload()
        page.locator(".timeline summary", has_text="send").click()
        click("Fork from here…")
        says('Step "send" will run again')
        look("fork")
        page.get_by_role("button", name="Fork from this step").dblclick()
        says("Forked from")
        drain()
        page.locator("dd").get_by_title(str(handle.id)).click()
        says("Forked as")

    assert (len(mails), len(app.list_executions())) == (3, 2)


@pytest.mark.slow
def test_a_live_page_keeps_what_is_open_and_says_when_it_is_paused(app, engine, browser):
    page = browser.new_page()
    rows, paused = page.locator("tbody tr"), page.get_by_text("Refreshing is paused")
    add_worker(engine, tasks=["fulfil"])
    page.clock.install()
    with listen(app, port=0) as url:
        page.goto(url)
        page.get_by_role("link", name="Workers").first.click()
        page.locator("summary").click()
        page.locator("td.name").select_text()
        add_worker(engine)
        page.clock.run_for(5000)
        expect(paused).to_be_visible()
        expect(rows).to_have_count(1)

        page.locator("th").first.click()
        page.clock.run_for(5000)
        expect(rows).to_have_count(2)
        expect(paused).to_be_hidden()
        expect(page.get_by_role("link", name="fulfil")).to_be_visible()
