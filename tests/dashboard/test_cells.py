from types import SimpleNamespace

from werkzeug.test import Client

from durable.dashboard import cells, create_dashboard
from durable.db.pool import Timeouts
from tests.dashboard.conftest import Operator
from tests.dashboard.reading import Page
from tests.support.cells import SCHEMAS, locked, url  # noqa: F401

TOKEN = "a token that is long enough"


def operator_of(app, schemas=SCHEMAS, authorize=lambda request: True):
    return Operator(create_dashboard(app, authorize, schemas=schemas))


def test_the_first_page_says_what_is_wrong_in_any_cell(app, engine, monkeypatch):
    monkeypatch.setattr(cells, "_TIMEOUTS", Timeouts(statement=0.5))
    app.using("south").invoke("<b>")
    operator = operator_of(app, ["durable", "east", *SCHEMAS])
    with locked(engine, "north.executions"):
        page = operator.get("/")
    assert "3 of 4 cells need attention" in page.text
    assert "durable migrate --schema east" in page.text
    assert "north cannot be read: canceling statement" in page.text
    assert [(row["Cell"], row["Backlog"]) for row in page.rows][-2:] == [
        ("south", "1"),
        ("durable", "0"),
    ]
    link = page.link('south : No worker has declared "<b>", and 1 execution is due.')
    assert [row["Task"] for row in operator.get(link).rows] == ["<b>"]


def test_pages_and_buttons_keep_to_their_cell(app):
    handle, operator = app.using("south").invoke("ship"), operator_of(app)
    page = operator.get(f"/cells/south/executions/{handle.id}")
    assert page.link("Cells › south") == "/"  # noqa: RUF001
    assert page.link("Workers") == "/cells/south/workers"
    assert "cancelled" in operator.post(page.actions("Cancel execution")[0]).text
    assert app.using("south").get_execution(handle).status == "cancelled"
    for path in (
        f"/cells/north/executions/{handle.id}",
        "/cells/durable/",
        "/cells/<b>",
        "/workers",
    ):
        assert operator.get(path).status == 404
    assert operator.post(f"/executions/{handle.id}/retry").status == 404


def test_a_search_in_vain_names_the_cells_that_have_a_match(app):
    handle = app.using("south").invoke("ship", meta={"order": 1042})
    operator, says = operator_of(app, ["east", *SCHEMAS]), "Cell south has a match"

    for path in ("executions?q=order+1042", "failures?q=1042", f"executions/{handle.id}"):
        page = operator.get(f"/cells/north/{path}")
        assert [row["Task"] for row in operator.get(page.link(says)).rows] == ["ship"]
        assert "1 other cell could not be searched" in page.text
    assert operator.get("/cells/north/executions?q=1043").link(says) is None
    kept_out = operator_of(app, authorize=lambda it: it.script_root != "/cells/south")
    assert "south" not in kept_out.get("/cells/north/executions?q=1042").html


def test_authorize_may_keep_a_visitor_to_some_cells(app):
    def authorize(request):
        schema = request.environ.get("durable.schema")
        return schema in (None, "north") and not request.path.startswith("/pause")

    app.using("north").pause_queue("default")
    app.using("north").resume_queue("default")
    operator = operator_of(app, authorize=authorize)
    assert "south" not in operator.get("/").html
    assert operator.get("/cells/south/").status == operator.get("/cells/none/").status == 403
    page = operator.get("/cells/north")
    assert (page.rows[0]["Queue"], page.actions("Pause")) == ("default", [])


def test_a_link_into_one_cell_signs_in_to_all_under_a_prefix(app):
    client = Client(create_dashboard(app, token=TOKEN, schemas=SCHEMAS))
    mounted = {"base_url": "http://localhost/ops"}
    assert client.get("/", **mounted).status_code == 401
    client.get(f"/cells/north/?token={TOKEN}", headers={"Accept": "text/html"}, **mounted)
    assert Page(client.get("/", **mounted)).link("south") == "/ops/cells/south/"
    assert client.get("/?cell=+SOU", **mounted).location == "/ops/cells/south/"


def test_more_cells_than_there_is_time_for_are_looked_at_in_turn(app, monkeypatch):
    clock, summary = SimpleNamespace(now=0), cells.Cells._summary

    def slowly(self, schema):
        clock.now += 60
        return summary(self, schema)

    monkeypatch.setattr(cells, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(cells, "_AT_A_TIME", 1)
    monkeypatch.setattr(cells.Cells, "_summary", slowly)
    app.using("south").invoke("ship")
    operator = operator_of(app, lambda: SCHEMAS)
    assert "Nothing needs attention so far 1 not yet looked at" in operator.get("/").text
    for _ in range(2):
        assert "1 of 2 cells needs attention" in operator.get("/").text
