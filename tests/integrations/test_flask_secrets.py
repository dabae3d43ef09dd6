import pytest
from cryptography.fernet import Fernet
from flask import Flask
from pydantic import SecretStr

from durable import ConfigurationError, InvalidValue, Worker
from durable.integrations.flask import FlaskDurable


def site(durable, **config):
    app = Flask("site")
    app.config.update(config)
    durable.init_app(app)
    return app


def test_each_flask_app_has_the_keys_of_its_configuration(url):
    durable = FlaskDurable()
    one, other = (
        site(durable, DURABLE_DATABASE_URL=url, DURABLE_SECRET_KEYS=[Fernet.generate_key()])
        for _ in range(2)
    )

    @durable.task
    def echo(ctx, password: SecretStr):
        return password

    with one.app_context():
        handle = durable.invoke(echo, "hunter2")
        Worker(durable).drain()
        assert handle.result() == SecretStr("hunter2")
        durable.close()
    with other.app_context():
        with pytest.raises(InvalidValue, match="none of its keys fits"):
            handle.result()
        durable.close()


def test_the_extensions_own_keys_come_first_and_a_bad_one_is_refused_at_once():
    durable = FlaskDurable(secret_keys=[key := Fernet.generate_key()])
    site(durable, DURABLE_SECRET_KEYS=Fernet.generate_key())
    assert Fernet(key).decrypt(durable.keys.encrypt(b"x")) == b"x"
    with pytest.raises(ConfigurationError, match="key 1 of DURABLE_SECRET_KEYS"):
        site(FlaskDurable(), DURABLE_SECRET_KEYS="short")
