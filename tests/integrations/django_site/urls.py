from django.contrib import admin
from django.urls import include, path

urlpatterns = [
    path("admin/durable/", include("durable.integrations.django.urls")),
    path("admin/", admin.site.urls),
]
