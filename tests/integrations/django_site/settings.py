import json
import os

from durable import Retry

SECRET_KEY = "test"
INSTALLED_APPS = ["notes", "durable.integrations.django"]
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
