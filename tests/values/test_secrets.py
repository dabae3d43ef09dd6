import asyncio
import base64
import contextvars
import hashlib
import html
import json
import logging
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial
from typing import Annotated, Any, NamedTuple

import pytest
import sqlalchemy as sa
from click.testing import CliRunner
from cryptography.fernet import Fernet
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic import (
    AfterValidator,
    BaseModel,
    RootModel,
    Secret,
    SecretBytes,
    SecretStr,
    field_serializer,
)
from werkzeug.test import Client

from durable import ConfigurationError, Durable, InvalidValue, PermanentError, Retry, Worker
from durable.cli import Host, main
from durable.dashboard import create_dashboard
from durable.integrations.otel import instrument
from durable.models import Entity
from durable.testing import drain, replay_history, save_history
from durable.values import matching
from durable.values.codec import MESSAGE, PLAIN, codec_for
from durable.values.encoding import secrets, tagged
from durable.values.encoding.keys import Keys
from durable.values.failures import describe
from tests.support.catalogue import every_row, tables_with

OLD, NEW = Fernet.generate_key().decode(), Fernet.generate_key().decode()
CLEAR = "hunter" + "2"  # so that no traceback has it from this file
SECRET = SecretStr(CLEAR)


class Login(BaseModel):
    user: str = "ada"
    password: SecretStr


class Revealing(BaseModel):
    password: SecretStr

    @field_serializer("password", when_used="json")
    def reveal(self, password):
        return password.get_secret_value()


class Strict(BaseModel, strict=True):
    password: SecretStr
    at: datetime


class Pair(NamedTuple):
    name: str
    key: SecretBytes


@dataclass
class Vault:
    password: SecretStr | None = None
    others: dict[str, Any] = field(default_factory=dict)


class Declined(PermanentError):
    pass


@pytest.fixture
def keys():
    with Keys([OLD]).in_use():
        yield


@pytest.fixture
def app(url):
    with closing(Durable(url, secret_keys=[OLD])) as app:
        yield app


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (SecretStr, SECRET),
        (Any, SECRET),
        (SecretBytes, SecretBytes(b"\0\xff" + CLEAR.encode())),
        (Any, {"a": [SECRET, SecretStr(""), SecretStr("\ud800é")], SECRET: {SECRET}}),
        (list[SecretStr], [SECRET]),
        (Login, Login(password=SECRET)),
        (Revealing, Revealing(password=SECRET)),
        (Strict, Strict(password=SECRET, at=datetime(2030, 1, 1, tzinfo=UTC))),
        (RootModel[SecretStr], RootModel[SecretStr](SECRET)),
        (Pair, Pair("a", SecretBytes(CLEAR.encode()))),
        (Vault, Vault(None, {"deep": (SECRET,)})),
    ],
    ids=repr,
)
def test_a_secret_comes_back_from_anywhere_and_is_shown_masked(keys, annotation, value):
    codec = codec_for(annotation)
    for classes in (False, True):
        text, first = codec.store(value, "it", classes=classes)
        assert codec.load(text, classes=classes) == (text, value)
        assert first == value
    sent = MESSAGE.store(value, "it").text
    assert codec.accept(sent, "it").value == value
    with Keys([]).in_use():
        shown = repr(tagged.loads(text))
        assert "**********" in shown
        assert CLEAR not in text + sent + shown
        with pytest.raises(InvalidValue, match=r"is a Secret\w+, and there is no key"):
            codec.store(value, "it", classes=True)
    with Keys([NEW]).in_use(), pytest.raises(InvalidValue, match="none of its keys fits"):
        codec.load(text, classes=True)


def test_a_field_may_become_a_secret_but_not_stop_being_one(keys):
    class Before(BaseModel):
        password: str

    plain = codec_for(Before).store(Before(password=CLEAR), "it").text
    text, value = codec_for(Login).load(plain)
    assert (value.password, CLEAR in text) == (SECRET, False)
    assert codec_for(Login).load(text).text == text
    with pytest.raises(InvalidValue, match="valid string"):
        codec_for(Before).load(text)


def test_what_is_refused_does_not_quote_the_secret(keys):
    for codec, value, message in [
        (codec_for(Login), {"password": CLEAR, "user": 5}, "valid string"),
        (codec_for(Strict), {"password": CLEAR}, "Field required"),
        (PLAIN, Secret[str](CLEAR), "Use SecretStr"),
        (PLAIN, SecretStr(CLEAR.encode()), "holds a bytes"),
    ]:
        with pytest.raises(InvalidValue, match=message) as raised:
            codec.store(value, "it")
        assert CLEAR not in "".join(traceback.format_exception(raised.value))
    with pytest.raises(InvalidValue, match="match holds a secret"):
        matching.pattern("login", {"password": SECRET})


def test_an_events_tags_need_no_key_and_hold_no_hash_of_a_secret(keys):
    texts = [MESSAGE.store(Login(password=SECRET), "it").text for _ in range(2)]
    with Keys([]).in_use():
        one, other = (matching.tags_of("login", text).items() for text in texts)
    assert one & other == matching.pattern("login", {"user": "ada"}).tags.items()


def test_keys_are_taken_as_people_give_them_and_a_bad_one_is_never_quoted(monkeypatch):
    token = Keys([OLD]).encrypt(b"x")
    monkeypatch.setenv("DURABLE_SECRET_KEYS", f" {NEW}, {OLD}\n")
    for given in (None, OLD, OLD.encode(), (NEW, SecretStr(OLD)), f"{NEW},{OLD}"):
        assert Durable(secret_keys=given).keys.decrypt(token) == b"x"
    assert Durable(secret_keys=[]).keys.decrypt(token) is None
    for given in ([OLD, CLEAR], [None], 5, "é"):
        with pytest.raises(ConfigurationError, match="secret_keys") as raised:
            Durable(secret_keys=given)
        assert CLEAR not in "".join(traceback.format_exception(raised.value))
    monkeypatch.setenv("DURABLE_SECRET_KEYS", CLEAR)
    with pytest.raises(ConfigurationError, match="key 1 of DURABLE_SECRET_KEYS"):
        Durable()
    monkeypatch.setitem(sys.modules, "cryptography.fernet", None)
    with pytest.raises(ConfigurationError, match=r"pip install cryptography$"):
        Durable(secret_keys=[OLD])


def spread(app):
    """Declares tasks that put a secret wherever a value can go."""
    vaults = app.entity("vault", Vault)

    @vaults.task
    def keep(ctx, password: SecretStr):
        ctx.step("look", lambda: None)
        ctx.state.password = password

    @app.task
    def echo(ctx, password: SecretStr) -> SecretStr:
        return password

    @app.task(on_event="login", match={"user": "ada"})
    def audit(ctx, login: Login):
        return login.password == SECRET

    @app.batch_task(wait="0s")
    def many(ctx, logins: list[Login]):
        return [login.password for login in logins]

    @app.task
    def nap(ctx, password: SecretStr):
        ctx.sleep("nap", "1d")
        return password

    def decline(password):
        raise Declined(f"bad {password.get_secret_value()}", password)

    @app.task
    def sign_in(ctx, login: Login):
        password = login.password
        app.invoke(keep, password, entity_id=1)
        app.emit("login", login)
        ctx.publish(login)
        ctx.step("progress", lambda: ctx.set_progress(password))
        [fetched] = ctx.parallel("fetch", [lambda: login])
        with pytest.raises(Declined) as declined:
            ctx.step("decline", decline, password)
        assert declined.value.args == (f"bad {CLEAR}", SECRET)
        assert ctx.wait_for_event("event", "login", returns=Login) == fetched == login
        assert ctx.invoke_and_wait("batch", many, login) == SECRET
        quick, slow = ctx.invoke("quick", echo, password), ctx.invoke("slow", nap, password)
        return ctx.wait_for_all("both", [quick, slow]) + ctx.map(
            "map", nap, [password] * 2, concurrency=1
        )

    return sign_in, vaults


def test_a_secret_is_in_no_table_page_log_or_file(app, url, engine, caplog, tmp_path):
    caplog.set_level(logging.DEBUG, "durable")
    sign_in, vaults = spread(app)

    @app.task(retry=Retry(attempts=1), dead_letter="audit")
    def careless(ctx, login: Login):
        ctx.logger.info("trying %s", login.password.get_secret_value())
        try:
            ctx.step("model", lambda: Strict(password="never-wrap" + "ped"))
        except Exception as error:
            raise ValueError({"token": login.password.get_secret_value()}) from error

    drain(app)
    handle = app.invoke(sign_in, {"password": CLEAR})
    failed = app.invoke(careless, Login(password=SECRET))
    app.schedule("nightly", "echo", SECRET, cron="0 0 1 1 *")
    with closing(Durable(url)) as caller:  # which has no key, and does not know the task
        in_the_clear = caller.invoke("echo", CLEAR)
    drain(app, replay=True)
    assert app.check() == []
    save_history(app, handle, file := tmp_path / "history.json")
    replay_history(app, file)
    rows = every_row(engine)
    drain(app, skip_ahead=True)

    assert [*handle.result(), app.wait_for_result(in_the_clear.id)] == [SECRET] * 5
    assert app.get_state(vaults, 1) == Vault(SECRET)
    assert [item.value for item in app.stream(handle)] == [Login(password=SECRET)]
    assert asyncio.run(anext(app.astream(handle))).value == Login(password=SECRET)
    assert [each.result for each in app.list_executions(task="audit")] == [True, True]
    assert len(app.list_executions(task="vault.keep")) == 1
    assert app.get_execution(failed).error == "ValueError: {'token': '**********'}"
    assert "trying **********" in caplog.text
    assert "Traceback" in caplog.text

    site = Client(create_dashboard(app, authorize=lambda request: True))
    cli = CliRunner(env={"DURABLE_DATABASE_URL": url})
    shown = [site.get(f"/executions/{each}").text for each in (handle, failed)]
    shown += [cli.invoke(main, ["show", str(handle), *how]).output for how in ([], ["--json"])]
    assert [each for each in shown if "**********" not in each] == []
    for text in (*shown, caplog.text, file.read_text(), str(rows | every_row(engine))):
        assert CLEAR not in text
        assert "never-wrapped" not in text


def test_a_state_whose_secret_is_the_same_is_not_written_again(app, engine):
    spread(app)
    calls = app.invoke_many("vault.keep", ["another", CLEAR, CLEAR], entity_id=1)
    drain(app)

    with engine.connect() as conn:
        assert conn.scalar(sa.select(Entity.version)) == calls[1].id


def test_the_wrong_key_blocks_and_rotation_frees_the_old_one(app, url, engine, clock):
    def release(*keys):
        other = Durable(url, secret_keys=keys)
        spread(other)
        return closing(other)

    sign_in, _ = spread(app)
    drain(app)
    handle = app.invoke(sign_in, Login(password=SECRET))
    app.schedule("nightly", "echo", SECRET, cron="0 0 1 1 *")
    drain(app)
    clock.advance("1d")
    with closing(Durable(url, secret_keys=[OLD])) as caller:
        by_name = caller.invoke("echo", SECRET)
    with release(NEW) as wrong:
        Worker(wrong).drain()
        for each in (by_name, *app.list_executions(task="nap")):
            assert "none of its keys fits" in app.get_execution(each).blocked_reason
        with pytest.raises(ConfigurationError, match=r"no key fits \d+ stored secrets"):
            wrong.rotate_secrets()

    assert tables_with(engine, "durable-secret:") >= {
        *("executions", "steps", "subscriptions", "events", "entities", "schedules"),
    }
    cli = CliRunner(env={"DURABLE_DATABASE_URL": url, "DURABLE_SECRET_KEYS": f"{NEW},{OLD}"})
    assert json.loads(cli.invoke(main, ["rotate-secrets", "--json"]).stdout)["rotated"] > 10

    with release(NEW) as new:
        assert new.rotate_secrets() == 0
        drain(new, skip_ahead=True)
        assert [*new.wait_for_result(handle.id), new.wait_for_result(by_name.id)] == [SECRET] * 5
    with pytest.raises(InvalidValue, match="none of its keys fits"):
        handle.result()


def test_spans_threads_and_commands_use_the_apps_keys(app, start_worker):
    provider, spans = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    instrument(app, tracer_provider=provider)
    vaults = app.entity("vault", Vault)

    @vaults.task
    def keep(ctx, password: SecretStr):
        def publish_and_fail():
            with ThreadPoolExecutor() as pool:
                pool.submit(ctx.publish, password).result()
            raise Declined(password.get_secret_value())

        with pytest.raises(Declined):
            ctx.step("try", publish_and_fail)
        ctx.state.password = password
        return password

    start_worker()
    run = partial(CliRunner().invoke, main, obj=Host(lambda: app))
    given = ["vault.keep", json.dumps(CLEAR), "--entity-id", "1", "--wait"]

    assert run(["invoke", *given]).stdout == '"**********"\n'
    assert run(["check"]).exit_code == 0
    recorded = "".join(span.to_json() for span in spans.get_finished_spans())
    assert "Declined: **********" in recorded
    assert CLEAR not in recorded


# Built from parts, so that no traceback has it from this file.
LONG = "sk_live_" + "".join(hashlib.sha256(bytes([n])).hexdigest() for n in range(6))
AWKWARD = "it's" + ' "é" \\ <a&b>\n/+%'


def shows_a_part(text, secret=LONG):
    return any(secret[n : n + 8] in text for n in range(len(secret) - 7))


@pytest.mark.parametrize(
    ("secret", "spell"),
    [
        (LONG, lambda s: s[:20]),
        (LONG, lambda s: s[100:140].upper()),
        (LONG, lambda s: f"{s[:5]}..."),
        (LONG, lambda s: f"...{s[-4:]}"),
        (LONG * 100, str),
        (LONG, lambda s: s.encode().hex()),
        (AWKWARD, lambda s: base64.urlsafe_b64encode(s.encode()).decode()[:-4]),
        (AWKWARD, lambda s: base64.b64encode(f"ada:{s}".encode()).decode()[6:-4]),
        (AWKWARD, lambda s: ascii(s)[1:-1]),
        (AWKWARD, lambda s: repr(json.dumps(s)[1:-1])[1:-1]),
        (AWKWARD, lambda s: repr(json.dumps(s)[1:-1].encode())[2:-1]),
        (AWKWARD, lambda s: s.replace("'", "''")),
        (AWKWARD, html.escape),
        ("it's" + "a", lambda s: repr(f'"{s}')[2:-1]),
    ],
    ids=range(14),
)
def test_a_secret_is_masked_however_it_was_cut_or_encoded(keys, secret, spell):
    def quote_it():
        secrets.watch()
        PLAIN.store(SecretStr(secret), "it")
        return describe(ValueError(f"refused [{spell(secret)}] today")).error

    assert contextvars.copy_context().run(quote_it) == "ValueError: refused [**********] today"


def test_a_secret_that_the_database_cuts_short_is_masked(app, engine, caplog):
    with engine.begin() as conn:
        conn.exec_driver_sql("CREATE TABLE logins (token text, blob bytea, n int CHECK (n > 0))")

    @app.task(retry=Retry(attempts=1, unless=(sa.exc.DataError,)))
    def save(ctx, token: SecretStr):
        def insert(session, n):
            row = {"token": (clear := token.get_secret_value()), "blob": clear.encode(), "n": n}
            session.execute(sa.text("INSERT INTO logins VALUES (:token, :blob, :n)"), row)

        with pytest.raises(sa.exc.DataError):
            ctx.transaction("kept", insert, "x", retry=Retry(unless=(sa.exc.DataError,)))
        ctx.transaction("save", insert, 0)

    handle = app.invoke(save, LONG)
    drain(app)

    assert "Failing row contains (**********" in app.get_execution(handle).error
    for text in (str(app.explain(handle)), caplog.text, str(every_row(engine))):
        assert not shows_a_part(text)
        assert not shows_a_part(text, LONG.encode().hex())


def test_a_secret_is_masked_on_its_other_ways_to_a_log_or_a_span(app, url, engine, caplog):
    provider, spans = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    instrument(app, tracer_provider=provider)

    @app.task(retry=Retry(attempts=1))
    def chatter(ctx, token: SecretStr):
        clear = token.get_secret_value()
        with ThreadPoolExecutor() as pool:
            pool.submit(lambda: ctx.logger.warning("helper %s", clear)).result()
        ctx.logger.warning("extra", extra={"token": clear, "headers": {"auth": clear}})
        ctx.logger.warning("no placeholder", clear)
        raise ValueError("-" * 30_000 + clear + "-" * 30_000)

    def refuse(token):
        raise ValueError(f"{token.get_secret_value()} has expired")

    @app.task
    def picky(ctx, token: Annotated[SecretStr, AfterValidator(refuse)]): ...

    app.invoke(chatter, LONG)
    with closing(Durable(url, secret_keys=[OLD])) as caller:
        caller.invoke("picky", SecretStr(LONG))
    [finding] = app.check()
    drain(app)

    assert "********** has expired" in finding.reason
    assert "helper **********" in caplog.text
    assert "no placeholder" in caplog.text
    recorded = [span.to_json() for span in spans.get_finished_spans()]
    for text in (*recorded, *(str(vars(each)) for each in caplog.records), str(every_row(engine))):
        assert not shows_a_part(text)


def test_text_that_looks_like_a_stored_secret_is_only_text(app, url):
    with Keys([Fernet.generate_key()]).in_use():
        foreign = PLAIN.store(SECRET, "it").text
    texts = ["durable-secret:v2", json.loads(foreign)["value"], foreign]

    @app.task
    def echo(ctx, note):
        return ctx.wait_for_event("same", "noted", match={"text": note["text"]})["text"]

    @app.task
    def each(ctx):
        return ctx.map("all", echo, [{"text": t, "key": SECRET} for t in texts], concurrency=1)

    handle = app.invoke(each)
    drain(app)
    with (
        closing(Durable(url, secret_keys=[NEW])) as wrong,
        pytest.raises(ConfigurationError, match="no key fits 3 stored secrets"),
    ):
        wrong.rotate_secrets()
    with closing(Durable(url, secret_keys=[NEW, OLD])) as rotating:
        assert rotating.rotate_secrets() == 3
    with closing(Durable(url, secret_keys=[NEW])) as new:
        for task in (echo, each):
            new.add_task(task)
        for text in texts:
            new.emit("noted", {"text": text})
            drain(new)
    assert handle.result(timeout="0s") == texts


def test_such_text_does_not_loosen_validation(keys):
    class Count(BaseModel, strict=True):
        note: str
        number: int

    sent = MESSAGE.store({"note": "durable-secret:v2", "number": Decimal(7)}, "it").text
    with pytest.raises(InvalidValue, match="valid integer"):
        codec_for(Count).accept(sent, "it")
