"""The plugin, as a user's own pytest run meets it."""

import pytest

from durable.testing import plugin
from tests.support.projects import run_pytest

SHOP = """
from durable import Durable

app = Durable(schema="jobs")  # there is no DURABLE_DATABASE_URL

@app.task
def remind(ctx, name):
    ctx.sleep("wait", "30m")
    return f"hello, {name}"
"""
TESTS = """
import pytest
from durable import ConfigurationError
from durable.testing.factories import ExecutionFactory
from shop import app, remind

@pytest.mark.parametrize("name", ["first", "second"])
def test_each_has_a_database_and_a_clock_of_its_own(name, durable_clock, durable_drain):
    assert app.list_executions() == []
    handle = app.invoke(remind, name)
    durable_drain()
    durable_clock.advance("30m")
    durable_drain()
    assert handle.result(timeout=0) == f"hello, {name}"

def test_factories_save_there(durable_session):
    ExecutionFactory(failed=True)
    durable_session.commit()
    assert [each.status for each in app.list_executions()] == ["failed"]

def test_afterwards_the_app_is_as_it_was():
    with pytest.raises(ConfigurationError, match="no database is configured"):
        app.list_executions()
"""


@pytest.mark.slow
def test_one_setting_gives_a_private_server_and_binds_the_app(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\ndurable_app = shop:app\n")
    (tmp_path / "shop.py").write_text(SHOP)
    (tmp_path / "test_shop.py").write_text(TESTS)

    assert "4 passed" in run_pytest("-W", "error", cwd=tmp_path)


def test_a_project_that_does_not_use_it_pays_nothing(tmp_path):
    (tmp_path / "test_other.py").write_text(
        "import sys\n"
        "def test_it(request):\n"
        "    assert request.config.pluginmanager.has_plugin('durable')\n"
        "    assert not {'sqlalchemy', 'psycopg', 'pydantic', 'factory'} & sys.modules.keys()\n"
        "    assert not [name for name in request.fixturenames if 'durable' in name]\n"
    )
    assert "1 passed" in run_pytest(cwd=tmp_path)


@pytest.mark.parametrize(
    ("setting", "message"), [("", "name your app"), ("os", "names a module, not a Durable")]
)
def test_a_missing_or_wrong_setting_names_the_fix(setting, message):
    with pytest.raises(pytest.fail.Exception, match=message):
        plugin._app_at(setting)
