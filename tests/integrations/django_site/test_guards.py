import pytest
from django.apps import apps
from django.core.exceptions import ImproperlyConfigured
from django.db.utils import ConnectionHandler

from durable import ConfigurationError
from durable.integrations.django import app, connections
from durable.testing import reset


@pytest.mark.django_db
def test_the_fixtures_refuse_a_test_that_could_not_commit(request):
    with pytest.raises(pytest.fail.Exception, match=r"transaction=True"):
        request.getfixturevalue("durable_drain")


def test_a_test_without_a_database_cannot_reach_the_real_one_through_us():
    for call in (lambda: app.invoke("jot", "stray"), lambda: reset(app)):
        with pytest.raises(RuntimeError, match="Database access not allowed"):
            call()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"SHEMA": "x"}, 'no option "SHEMA": use DATABASE, SCHEMA'),
        ({"DATABASE": "main"}, "which settings.DATABASES lacks: use default"),
    ],
)
def test_wrong_settings_name_their_fix(settings, given, message):
    settings.DURABLE = given
    with pytest.raises(ImproperlyConfigured, match=message):
        apps.get_app_config("durable").ready()


def test_the_default_dead_letter_covers_tasks_that_were_imported_early(settings, monkeypatch):
    for name in ("database", "_dead_letter"):
        monkeypatch.setattr(app, name, getattr(app, name))
    monkeypatch.setattr(app, "tasks", dict(app.tasks))
    settings.DURABLE = settings.DURABLE | {"DEAD_LETTER": "report"}
    apps.get_app_config("durable").ready()

    assert app.tasks["jot"].end_policy.dead_letter == "report"


def test_another_kind_of_database_is_named(monkeypatch):
    sqlite = ConnectionHandler({"default": {"ENGINE": "django.db.backends.sqlite3"}})
    monkeypatch.setattr(connections, "connections", sqlite)
    with pytest.raises(ConfigurationError, match=r"DATABASES\['default'\] is sqlite"):
        connections.engine_like("default")
