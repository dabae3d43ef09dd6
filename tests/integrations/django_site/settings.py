import json
import os

from durable import Retry

SECRET_KEY = "test"
INSTALLED_APPS = ["notes", "durable.integrations.django"]
INSTALLED_APPS += [
    f"django.contrib.{each}" for each in ("admin", "auth", "contenttypes", "sessions", "messages")
]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
PROCESSORS = [
    "django.template.context_processors.request",
    "django.contrib.auth.context_processors.auth",
    "django.contrib.messages.context_processors.messages",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {"context_processors": PROCESSORS},
    }
]
MIGRATION_MODULES = dict.fromkeys(("admin", "auth", "contenttypes", "sessions"))  # for speed
ROOT_URLCONF, STATIC_URL = "urls", "static/"
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": os.environ["PGDATABASE"],
        "CONN_MAX_AGE": None,
    }
}
DATABASES["twin"] = DATABASES["default"] | {"TEST": {"MIRROR": "default"}}
DATABASES["other"] = DATABASES["default"] | {"NAME": os.environ["PGDATABASE"] + "_other"}
DURABLE = {"SCHEMA": "jobs"}
BACKEND = "durable.integrations.django.backend.DurableBackend"
TASKS = {
    "default": {"BACKEND": BACKEND, "QUEUES": ["default", "mail"]},
    "patient": {"BACKEND": BACKEND, "OPTIONS": {"retry": Retry(attempts=3)}},
}

globals().update(json.loads(os.environ.get("SITE_SETTINGS", "{}")))
