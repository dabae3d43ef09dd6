"""The page of limits."""

import pytest

from durable.dashboard import create_dashboard
from durable.testing import drain as skip
from tests.dashboard.conftest import Operator

KEY = '<b a="1">&/?#'


@pytest.fixture(autouse=True)
def work(app):
    crm = app.limit("crm", rate=(2, "1h"))
    job = app.task(lambda ctx: ctx.step("call", int, limit=crm.per(KEY)), name="job")
    app.invoke_many(job, [None] * 5)
    skip(app)


def figures(page):
    return [(row["Status"], row["Allows"], row["Started"], row["Waiting"]) for row in page.rows]


@pytest.mark.slow
def test_a_limit_is_shown_changed_and_reset(app, operator):
    page = operator.get("/limits")
    assert page.rows[1]["Limit"] == f"crm {KEY} a key of the shared limit"
    assert figures(page) == [
        ("open", "2 starts in 1h", "0", "0"),
        ("full", "2 starts in 1h", "2", "3"),
    ]

    change = page.root.findall(".//tbody/tr")[1].find(".//a").get("href")
    [save] = operator.get(change).actions("Save")
    operator.post(save, rate="4/1h", concurrency=" ")
    skip(app)
    expected = ("full", "4 starts in 1h set to 4 starts in 1h", "4", "1")
    assert figures(operator.get("/limits"))[1] == expected

    form = operator.get(change)
    assert form.root.find(".//input[@name='rate']").get("value") == "4/1h"
    page = operator.post(form.root.find(".//form[@id='reset']").get("action"))
    assert figures(page)[1] == ("full", "2 starts in 1h", "4", "1")


def test_a_task_with_no_limit_is_paused(app, operator):
    choice = operator.get(operator.get("/limits").link("Limit another task, group or key"))
    assert choice.texts("option") == ["crm", "job"]
    [save] = operator.get("/limit", name="job", key="").actions("Save")
    assert operator.post(save, concurrency="0").rows[-1]["Status"] == "paused"
    assert (
        operator.get("/limit", name="job").root.find(".//input[@id='concurrency']").get("value")
        == "0"
    )
    handle = app.invoke("job")
    skip(app)
    assert app.get_execution(handle).runs == 0


def test_a_refused_setting_keeps_what_was_typed(operator):
    [save] = operator.get("/limit", name="crm").actions("Save")
    page = operator.post(save, concurrency="3", rate="fast")
    assert (page.status, "like 100/1m" in page.texts("p[@role='alert']")[0]) == (400, True)
    assert [it.get("value") for it in page.root.iterfind(".//main//input")] == ["3", "fast"]
    assert "needs a concurrency or a rate" in operator.post(save).text
    assert [operator.get("/limit", name=it).status for it in ("nothing", "\0")] == [404, 400]
    assert "set to" not in operator.get("/limits").text


def test_one_who_may_only_look_is_offered_no_change(app):
    viewer = Operator(create_dashboard(app, authorize=lambda request: request.method == "GET"))
    page = viewer.get("/limits")
    assert (len(page.rows), page.texts("main//a")) == (2, [])
    assert viewer.post("/limit/set?name=crm", concurrency="0").status == 403
