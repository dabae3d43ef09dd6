"""Database URLs as people have them. No message here repeats one, as it may hold a password."""

import os
import re
from collections.abc import Mapping
from urllib.parse import unquote

import psycopg
import sqlalchemy as sa
from psycopg.conninfo import conninfo_to_dict

from durable.errors import ConfigurationError

URL_VARIABLE = "DURABLE_DATABASE_URL"
_DRIVER = "postgresql+psycopg"
_FORM = "postgresql://user:password@host:5432/database"

_KEYWORDS = "|".join(option.keyword.decode() for option in psycopg.pq.Conninfo.parse(b""))
# A password before the host may hold a "?" too, but hardly one of libpq's keywords after it.
_QUERY = re.compile(rf"\?(?:[^@]*&)?(?:{_KEYWORDS})=.*")
_QUERY_PASSWORD = re.compile("[?&](?:ssl)?password=[^&]*")


def url_from_environment() -> sa.URL:
    if not (text := os.environ.get(URL_VARIABLE, "").strip()):
        raise ConfigurationError(f"no database is configured: set {URL_VARIABLE} to {_FORM}")
    return parse_url(text)


def parse_url(given: str | sa.URL) -> sa.URL:
    try:
        url = given if isinstance(given, sa.URL) else _read(given.strip())
    except (psycopg.Error, ValueError):
        raise ConfigurationError(
            f"the database URL cannot be read: write it as {_FORM}, "
            "with any special characters in the password percent-encoded"
        ) from None
    if (backend := url.get_backend_name().lower()) not in ("postgres", "postgresql", "postgis"):
        raise ConfigurationError(f"durable needs PostgreSQL, not {backend}: use {_FORM}")
    if "@" in f"{url.host}{url.database}":
        raise ConfigurationError("the database URL has a second @: in a password, write it as %40")
    if url.host and url.host.lower().startswith("%2f"):  # libpq's way to name a socket's folder
        url = url._replace(host=None).update_query_dict({"host": unquote(url.host)})
    return _with_a_port_for_each_host(url.set(drivername=_DRIVER))


def from_keywords(keywords: Mapping[str, object]) -> sa.URL:
    """The URL for libpq's connection parameters."""
    query = {name: str(value) for name, value in keywords.items()}
    user, password, database = (query.pop(name, None) for name in ("user", "password", "dbname"))
    url = sa.URL.create(_DRIVER, user, password, database=database, query=query)
    return _with_a_port_for_each_host(url)


def _with_a_port_for_each_host(url: sa.URL) -> sa.URL:
    """libpq lets one port, or none, serve several hosts. SQLAlchemy wants as many of each."""
    hosts, port = url.query.get("host"), url.query.get("port", "")
    if isinstance(hosts, str) and "," in hosts and isinstance(port, str) and "," not in port:
        ports = [port or str(url.port or "")] * len(hosts.split(","))
        return url.update_query_dict({"port": ",".join(ports)})
    return url


def _read(text: str) -> sa.URL:
    if text.startswith(("'", '"')):  # as some .env loaders leave it
        text = text.strip(text[0])
    if re.match(r"[\w+]+://", text):
        # SQLAlchemy would take an @ in the query for the end of a password, and a + for a space.
        text = _QUERY.sub(lambda query: query[0].replace("@", "%40"), text)
    if re.match(r"\w+://", text):
        text = _QUERY_PASSWORD.sub(lambda password: password[0].replace("+", "%2B"), text)
    try:
        return sa.make_url(text)
    except (sa.exc.ArgumentError, ValueError):
        # libpq's other forms: "host=... dbname=...", and a URL with several hosts.
        text = re.sub(r"(?i)^postgres(ql)?(\+\w+)?://", "postgresql://", text)
        if not (keywords := conninfo_to_dict(text)) or "@" in str(keywords.get("host")):
            raise ValueError from None
        if not re.fullmatch("[0-9,]*", str(keywords.get("port", ""))):
            raise ValueError from None
        return from_keywords(keywords)


def describe(url: sa.URL) -> str:
    host = url.host or url.query.get("host") or "the default socket"
    return f"{host}{f':{url.port}' if url.port else ''}"


def without_password(text: str, url: sa.URL) -> str:
    for secret in (url.password, url.query.get("password")):
        if isinstance(secret, str) and secret:
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
    return text
