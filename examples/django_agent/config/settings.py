import os

SECRET_KEY = os.environ["AGENT_SECRET"]
MODEL_URL = os.environ.get("AGENT_MODEL_URL", "http://127.0.0.1:8001")
ALLOWED_HOSTS = ["localhost", "127.0.0.1"]
ROOT_URLCONF = "agent.urls"

INSTALLED_APPS = ["durable.integrations.django", "agent"]
DATABASES = {
    # libpq reads the rest from PGHOST, PGUSER and so on.
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": os.environ.get("PGDATABASE", "agent"),
    }
}

# The rest is what Django's admin needs.
STATIC_URL = "static/"
INSTALLED_APPS += [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]
