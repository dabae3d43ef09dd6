from contextlib import closing
from datetime import timedelta

import pytest

from durable import Durable
from durable.testing import Clock, drain, reset
from tests.support.cells import SCHEMAS, tasks_in, url  # noqa: F401
from tests.support.projects import run_pytest


def test_the_clocks_of_all_cells_move_together(url):  # noqa: F811
    with closing(Durable(url, schemas=SCHEMAS)) as app:
        north, south = map(app.using, SCHEMAS)
        woken, began = [], Clock(app).now()

        @app.task
        def nap(ctx, hours: int):
            ctx.sleep("nap", f"{hours}h")
            woken.append(hours)

        for cell, hours in ((north, 3), (south, 2), (north, 1), (south, 9), (south, 5)):
            cell.invoke(nap, hours)
        drain(app, skip_ahead="4h")
        assert woken == [1, 2, 3]
        Clock(app).advance("1h")
        drain(north)
        assert woken == [1, 2, 3]
        drain(app, skip_ahead=True)
        assert woken == [1, 2, 3, 5, 9]
        assert timedelta(hours=9) <= Clock(north).now() - began < timedelta(hours=10)
        reset(app)
        assert tasks_in(north) == tasks_in(south) == []
        assert Clock(south).now() - began < timedelta(hours=1)


def test_what_is_blocked_in_any_cell_is_warned_of(app):
    @app.task
    def twice(ctx):
        ctx.step("same", int)
        ctx.step("same", int)

    app.using("south").invoke(twice)
    with pytest.warns(UserWarning, match="is blocked"):
        drain(app, schemas=SCHEMAS)


@pytest.mark.slow
def test_the_fixtures_have_the_cells_that_the_settings_name(tmp_path):
    (tmp_path / "pytest.ini").write_text(
        "[pytest]\ndurable_app = shop:app\ndurable_schemas = a, b\n"
    )
    (tmp_path / "shop.py").write_text(
        "from durable import Durable\n"
        "app = Durable(schemas=lambda: 1 / 0)\n"
        "nap = app.task(lambda ctx: ctx.sleep('nap', '1h') or ctx.schema, name='nap')\n"
    )
    (tmp_path / "test_shop.py").write_text(
        "from shop import app\n"
        "def test_it(durable_drain, durable_clock, durable_session):\n"
        "    handles = [app.using(schema).invoke('nap') for schema in 'ab']\n"
        "    durable_drain()\n"
        "    durable_clock.advance('1h')\n"
        "    durable_drain()\n"
        "    assert [each.result(0) for each in handles] == ['a', 'b']\n"
    )
    assert "1 passed" in run_pytest("-W", "error", cwd=tmp_path)
