"""URLs are read as libpq reads them, or called bad configuration."""

from contextlib import closing

import pytest
import sqlalchemy as sa
from psycopg.conninfo import conninfo_to_dict

from durable import ConfigurationError, DatabaseUnavailable, Durable
from durable.db.urls import parse_url


def given_to_the_driver(text):
    url = parse_url(text)
    _, params = sa.create_engine(url).dialect.create_connect_args(url)
    return {name: str(value) for name, value in params.items() if name != "context"}


@pytest.mark.parametrize(
    "text",
    [
        "postgresql://db.invalid:5432/shop?user=app&password=p@ssw0rd",
        "postgresql://db.invalid/shop?password=p@ss:w@rd&user=app",
        "postgresql://app@db.invalid/shop?password=a+b@c",
        "postgresql://app:pw@db.invalid/shop?application_name=me@home",
        "postgresql:///shop?host=db.invalid&user=app@tenant",
        "postgresql://app:what?a=b@db.invalid/shop?sslmode=require",
        "postgresql://[::1]:5432/shop",
        "host=a.invalid,b.invalid port=1,2 password='p@ss?user=a@b'",
    ],
)
def test_a_url_means_what_it_does_to_libpq(text):
    assert given_to_the_driver(text) == conninfo_to_dict(text)


@pytest.mark.parametrize(
    ("text", "ports"),
    [
        ("host=a.invalid,b.invalid port=5433", "5433,5433"),
        ("host=a.invalid,b.invalid", ","),
        ("postgresql:///shop?host=a.invalid,b.invalid&port=5433", "5433,5433"),
        ("postgresql+psycopg://a.invalid:1,b.invalid:2/shop", "1,2"),
    ],
)
def test_several_hosts_each_get_a_port(text, ports):
    given = given_to_the_driver(text)
    assert (given["host"], given["port"]) == ("a.invalid,b.invalid", ports)


def test_a_password_in_the_query_reaches_no_message(tmp_path):
    url = f"postgresql://:5432/shop?host={tmp_path}&user=app&password=p@ssw0rd"
    with pytest.raises(DatabaseUnavailable, match=str(tmp_path)) as raised:
        Durable(url).invoke("task")
    assert "ssw0rd" not in str(raised.value)


@pytest.mark.parametrize(
    "parameter",
    ["pgbouncer=true", "sslmode=yes", "connect_timeout=soon", "target_session_attrs=rw"],
)
def test_a_parameter_that_libpq_refuses_is_bad_configuration(url, parameter):
    with pytest.raises(ConfigurationError, match=parameter.partition("=")[0]):
        Durable(f"{url}&{parameter}").invoke("task")


@pytest.mark.parametrize("source", ["url", "engine"])
def test_a_connect_timeout_in_the_environment_is_kept(request, monkeypatch, source):
    monkeypatch.setenv("PGCONNECT_TIMEOUT", "30")
    with closing(Durable(request.getfixturevalue(source))) as app, app.database.connect() as raw:
        assert {each.keyword: each.val for each in raw.pgconn.info}[b"connect_timeout"] == b"30"
