from django.contrib import admin
from django.urls import path

from agent import views

urlpatterns = [
    path("", views.begin),
    path("chats/<uuid:chat_id>", views.chat, name="chat"),
    path("chats/<uuid:chat_id>/turns/<uuid:turn_id>", views.tokens, name="tokens"),
    path("admin/", admin.site.urls),
]
