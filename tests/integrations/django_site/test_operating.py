"""The dashboard in the admin, and the command line from Python."""

import io
import json
from urllib.parse import parse_qs, urlsplit

import pytest
from django.contrib.auth.models import Permission, User
from django.core.management import CommandError, call_command
from django.db import connection
from django.test import Client

from durable import UsageError
from durable.integrations.django import app
from durable.testing import drain

OURS = {"Sec-Fetch-Site": "same-origin"}


def signed_in(name, *permissions, is_staff=True):
    user = User.objects.create(username=name, is_staff=is_staff)
    user.user_permissions.set(Permission.objects.get(codename=each) for each in permissions)
    client = Client(enforce_csrf_checks=True)
    client.force_login(user)
    return client


@pytest.mark.django_db(transaction=True)
def test_staff_look_or_act_as_their_permissions_say(durable_app, settings):
    settings.MIDDLEWARE = [
        *settings.MIDDLEWARE,
        "django.contrib.auth.middleware.LoginRequiredMiddleware",
    ]
    handle = app.invoke("jot", "a", queue="a b/é")
    page = f"/admin/durable/executions/{handle.id}"
    viewer, actor = signed_in("viewer", "view_dashboard"), signed_in("actor", "act_on_dashboard")
    clerk, customer = signed_in("clerk"), signed_in("customer", "act_on_dashboard", is_staff=False)

    for stranger in (Client(), customer):
        assert stranger.get(page).url.startswith("/admin/login/")
    assert clerk.get(page).status_code == 403
    assert ["/admin/durable/" in it.get("/admin/").text for it in (clerk, viewer)] == [False, True]
    assert "a b/é" in viewer.get("/admin/durable/dashboard/", follow=True).text
    assert viewer.get("/admin/durable/static/style.css")["Content-Type"].startswith("text/css")
    assert [f"{page}/cancel" in it.get(page).text for it in (viewer, actor)] == [False, True]

    actor.post("/admin/durable/pause?queue=a+b/%C3%A9", headers=OURS)
    assert app.queue_stats()["a b/é"].paused
    assert viewer.post(f"{page}/cancel", headers=OURS).status_code == 403
    assert (
        actor.post(f"{page}/cancel", headers={"Origin": "http://shop.example"}).status_code == 403
    )
    assert app.get_execution(handle).status == "pending"
    assert actor.post(f"{page}/cancel", {"reason": "asked"}, headers=OURS)["Location"] == page
    assert app.get_execution(handle).error == "asked"

    listed, noted = io.StringIO(), io.StringIO()
    call_command("durable", "list", "-n", "1", stdout=listed, stderr=noted)
    assert (str(handle.id) in listed.getvalue(), "--after" in noted.getvalue()) == (True, True)


@pytest.mark.django_db(transaction=True)
def test_a_login_leads_back_to_the_question_and_a_link_back_to_the_admin(durable_app):
    handle, actor = app.invoke("jot", "a"), signed_in("actor", "act_on_dashboard")
    page = f"/admin/durable/executions/{handle.id}"
    actor.logout()
    login = actor.post(f"{page}/cancel", headers=OURS).url
    actor.force_login(User.objects.get(username="actor"))

    back = actor.get(parse_qs(urlsplit(login).query)["next"][0])
    question = actor.get(page)

    assert (back.status_code, back["Location"]) == (303, f"{page}#again")
    assert "was not carried out" in question.text
    assert "was not carried out" not in actor.get(page).text
    assert '<a href="/admin/">Back to the admin</a>' in question.text
    assert app.get_execution(handle).status == "pending"


@pytest.mark.django_db
def test_a_drain_that_could_see_nothing_names_the_fix():
    with pytest.raises(UsageError, match="WorkflowTestCase"):
        drain(app)
    with pytest.raises(CommandError, match="WorkflowTestCase"):
        call_command("durable", "worker", "--drain")


@pytest.mark.django_db
def test_the_model_without_a_table_upsets_no_command():
    dumped = io.StringIO()
    call_command("dumpdata", "durable", stdout=dumped)
    call_command("makemigrations", "--check", "--dry-run", stdout=io.StringIO())
    assert json.loads(dumped.getvalue()) == []


def test_check_refuses_a_database_that_is_not_postgresql(monkeypatch):
    call_command("check", stdout=io.StringIO())
    monkeypatch.setattr(connection, "vendor", "sqlite")
    with pytest.raises(CommandError, match=r"durable\.E001.*needs PostgreSQL"):
        call_command("check")
