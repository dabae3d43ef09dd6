"""The dashboard, for staff. In your urls.py, before the admin's own line:

path("admin/durable/", include("durable.integrations.django.urls")),
"""

from django.contrib import admin
from django.contrib.auth.decorators import login_not_required
from django.urls import path
from django.views.generic import RedirectView

from durable.integrations.django import views

app_name = "durable"

_dashboard = login_not_required(admin.site.admin_view(views.dashboard))  # it has the admin's login
urlpatterns = [
    path("", _dashboard, name="dashboard"),
    # Under the admin's prefix, this is where its index links to.
    path("dashboard/", RedirectView.as_view(pattern_name="durable:dashboard")),
    path("<path:path>", _dashboard),
]
