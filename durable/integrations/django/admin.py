"""A link to the dashboard on the admin's index, in a project that includes our urls."""

from typing import Any

from django.contrib import admin
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import NoReverseMatch, URLPattern, path, reverse

from durable.integrations.django.models import Dashboard
from durable.integrations.django.views import may_view


def _address() -> str | None:
    try:
        return reverse("durable:dashboard")
    except NoReverseMatch:
        return None


def _go_there(request: HttpRequest) -> HttpResponse:
    if (address := _address()) is None:
        raise Http404
    return redirect(address)


@admin.register(Dashboard)
class DashboardAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    def get_urls(self) -> list[URLPattern]:
        return [
            path("", self.admin_site.admin_view(_go_there), name="durable_dashboard_changelist")
        ]

    def has_module_permission(self, request: HttpRequest) -> bool:
        return _address() is not None and may_view(request)

    def get_model_perms(self, request: HttpRequest) -> dict[str, Any]:
        return {"view": self.has_module_permission(request)}
