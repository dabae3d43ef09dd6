"""The dashboard as a Django view, behind the admin's login."""

from functools import lru_cache
from wsgiref.types import WSGIApplication

from django.core.exceptions import ImproperlyConfigured, PermissionDenied
from django.http import HttpRequest, HttpResponse
from django.urls import reverse
from django.utils.encoding import escape_uri_path
from django.views.decorators.csrf import csrf_exempt

from durable.cli.commands.dashboard import NO_DASHBOARD, has_dashboard
from durable.db.database import Database
from durable.integrations.django import app

_MAY_ACT = "durable.may_act"


def may_act(request: HttpRequest) -> bool:
    return request.user.has_perm("durable.act_on_dashboard")  # type: ignore[union-attr, unused-ignore]


def may_view(request: HttpRequest) -> bool:
    return may_act(request) or request.user.has_perm("durable.view_dashboard")  # type: ignore[union-attr, unused-ignore]


@lru_cache(maxsize=1)
def _site(_: Database) -> WSGIApplication:
    if not has_dashboard():
        raise ImproperlyConfigured(NO_DASHBOARD)
    from durable.dashboard import create_dashboard

    return create_dashboard(app, lambda it: it.method in ("GET", "HEAD") or it.environ[_MAY_ACT])


@csrf_exempt  # the dashboard refuses a post from any page but its own
def dashboard(request: HttpRequest, path: str = "") -> HttpResponse:
    if not may_view(request):
        raise PermissionDenied
    site = _site(app.home)
    from werkzeug.test import EnvironBuilder, run_wsgi_app

    # Built afresh, since under ASGI there is no WSGI environment to pass on.
    environ = EnvironBuilder(
        path=escape_uri_path(f"/{path}"),
        base_url=request.build_absolute_uri(escape_uri_path(request.path.removesuffix(path))),
        query_string=request.META.get("QUERY_STRING", ""),
        method=request.method or "GET",
        headers=[it for it in request.headers.items() if it[0].lower() != "host"],
        data=request.body,
        environ_overrides={_MAY_ACT: may_act(request), "durable.admin": reverse("admin:index")},
    ).get_environ()
    body, status, headers = run_wsgi_app(site, environ, buffered=True)
    cookies = headers.getlist("Set-Cookie")
    headers.remove("Set-Cookie")
    response = HttpResponse(b"".join(body), status=int(status[:3]), headers=dict(headers))
    for cookie in cookies:
        response.cookies.load(cookie)
    return response
