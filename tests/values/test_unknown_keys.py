import json
from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import InitVar, dataclass, field
from decimal import Decimal
from types import MappingProxyType
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from click.testing import CliRunner
from pydantic import (
    AfterValidator,
    AliasChoices,
    AliasPath,
    BaseModel,
    BeforeValidator,
    Field,
    RootModel,
    computed_field,
    model_validator,
)
from typing_extensions import TypedDict

from durable import Durable, InvalidValue, Invocation, PermanentError, Worker
from durable.cli import Host, main
from durable.values.codec import MESSAGE, RawJson, codec_for

TYPO = {"table": "users", "dryrun": True}
RIGHT = {"table": "users", "dry_run": True}


@dataclass
class Purge:
    table: str
    dry_run: bool = False


@dataclass
class NewerPurge(Purge):
    reason: str = ""


class Model(BaseModel):
    table: str
    dry_run: bool = False


@pydantic.dataclasses.dataclass
class Validating:
    table: str
    dry_run: bool = False


class Typed(TypedDict, total=False):
    table: str
    dry_run: bool


class Row(NamedTuple):
    purge: Purge


@dataclass
class Plan:
    first: Purge | None = None
    then: list["Plan"] = field(default_factory=list)


class Aliased(BaseModel):
    dry_run: bool = Field(False, alias="dryRun")


class EitherName(Aliased, populate_by_name=True):
    pass


class Plucking(BaseModel):
    purge: Purge = Field(validation_alias=AliasChoices("job", AliasPath("jobs", 0)))


class Shouting(BaseModel, alias_generator=str.upper):
    purge: Purge


class Ignoring(Model, extra="ignore"):
    pass


class Allowing(BaseModel, extra="allow"):
    purge: Model | None = None


@pydantic.with_config(pydantic.ConfigDict(extra="ignore"))
@dataclass
class IgnoringDataclass(Purge):
    pass


class Cat(BaseModel):
    kind: Literal["cat"]
    purrs: bool = False


class Dog(BaseModel):
    kind: Literal["dog"]
    barks: bool = False


@dataclass
class Refund:
    order: int
    dryrun: bool = False


class Renaming(Model):
    @model_validator(mode="before")
    @classmethod
    def take_old_names(cls, data):
        return {"table": data.get("tbl"), **data}


class Computing(Model):
    @computed_field
    def size(self) -> int:
        return len(self.table)


@dataclass
class Seeded:
    seed: InitVar[int] = 0
    made: int = field(init=False, default=0)


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
Reversed = Annotated[list[Cat | Dog], AfterValidator(lambda pets: pets[::-1])]
FromLegacy = Annotated[Purge, BeforeValidator(lambda old: {"table": "t", "dry_run": old["dryRun"]})]
PETS = [{"kind": "cat", "purrs": True}, {"kind": "dog", "barks": True}]


def refusals(annotation, given):
    """At a call that has the task, and at the worker for one that has not."""
    codec = codec_for(annotation)
    sent = MESSAGE.store(dict(given) if isinstance(given, Mapping) else given, "it").text
    return [
        codec.unknown_key(given, codec.store(given, "it").value, "it"),
        codec.unknown_key(RawJson(sent), codec.accept(sent, "it").value, "it"),
    ]


@pytest.mark.parametrize(
    ("annotation", "given", "message"),
    [
        (Purge, TYPO, "it has the key 'dryrun', which Purge does not take. Did you mean 'dry_run'"),
        (Purge, RIGHT | {"price": Decimal(1)}, "'price', which Purge does not take. Remove it"),
        (Model, MappingProxyType(TYPO), "'dryrun'"),
        (Validating, TYPO, "'dryrun'"),
        (Typed, TYPO, "'dryrun', which Typed"),
        (Purge | None, TYPO, "'dryrun'"),
        (Purge | int | list[Purge], [TYPO], "at [0] has the key 'dryrun'"),
        (Sequence[Model], [RIGHT, TYPO], "at [1] has"),
        (deque[Model], [TYPO], "at [0] has"),
        (tuple[int, Purge], [1, TYPO], "at [1] has"),
        (tuple[Purge, ...], [RIGHT, TYPO], "at [1] has"),
        (dict[str, Typed], {"a": TYPO}, "at ['a'] has"),
        (OrderedDict[str, Purge], {"a": TYPO}, "at ['a'] has"),
        (defaultdict[str, list[Purge]], {"a": [RIGHT | {"z": 1}]}, "at ['a'][0] has"),
        (RootModel[list[Purge]], [TYPO], "at [0] has"),
        (Row, [TYPO], "at ['purge'] has"),
        (Row, {"purge": TYPO}, "at ['purge'] has"),
        (Plan, {"then": [{}, {"first": TYPO}]}, "at ['then'][1]['first'] has"),
        (Plan, Plan(first=TYPO), "at ['first'] has"),
        (Aliased, {"dry_run": True}, "Did you mean 'dryRun'"),
        (Plucking, {"jobs": [TYPO]}, "'dryrun'"),
        (Shouting, {"PURGE": {"TABLE": "users", "dry_run": True}}, "Did you mean 'DRY_RUN'"),
        (Allowing, {"purge": TYPO, "more": 1}, "'dryrun'"),
        (Refund | Purge, TYPO, "which Purge"),
        (list[Refund] | list[Purge], [TYPO], "which Purge"),
        (Refund | Typed, TYPO, "which Typed"),
        (Pet, {"kind": "cat", "barks": True}, "'barks', which Cat"),
        (Reversed, [{"kind": "cat", "barks": True}, PETS[1]], "'barks', which Cat"),
        (Renaming, {"tbl": "users", "dryrun": True}, "'dryrun'"),
    ],
    ids=lambda part: str(part)[:40],
)
def test_a_key_that_would_be_ignored_is_refused(annotation, given, message):
    for refusal in refusals(annotation, given):
        assert message in str(refusal)


@pytest.mark.parametrize(
    ("annotation", "given"),
    [
        *((kind, RIGHT) for kind in (Purge, Model, Validating, Typed, Refund | Purge)),
        *((kind, TYPO) for kind in (Ignoring, IgnoringDataclass, Allowing, dict, dict[str, Any])),
        (Typed | dict[str, Any], TYPO),
        (Refund | dict, TYPO),
        (Purge | Refund, {"order": 7, "dryrun": True}),
        (Aliased, {"dryRun": True}),
        (EitherName, {"dry_run": True}),
        (Plucking, {"job": RIGHT}),
        (Shouting, {"PURGE": {"TABLE": "users", "DRY_RUN": True}}),
        (list[Pet], PETS),
        (Reversed, PETS),
        (Renaming, {"tbl": "users"}),
        (FromLegacy, {"dryRun": True}),
        (Computing, Computing(table="users").model_dump()),
        (Seeded, {"seed": 1}),
        (Plan, Plan(Purge("users"), [Plan()])),
    ],
    ids=lambda part: str(part)[:40],
)
def test_a_key_that_is_used_or_allowed_for_is_taken(annotation, given):
    assert refusals(annotation, given) == [None, None]


def test_the_values_of_a_dict_are_checked_as_a_list_is():
    codec, given = codec_for(list[Purge]), {"a": TYPO}.values()

    assert "'dryrun'" in str(codec.unknown_key(given, codec.store(given, "it").value, "it"))


@pytest.fixture
def purged():
    return []


@pytest.fixture
def purge(app, purged):
    @app.task
    def purge(ctx, order: Purge):
        purged.append(order)

    return purge


@pytest.fixture
def stranger(url):
    """Another service, which knows our tasks only by name."""
    with closing(Durable(url)) as other:
        yield other


def test_a_caller_that_has_the_task_is_refused_at_the_call(app, purge, purged, drain):
    @app.batch_task()
    def purge_all(ctx, orders: list[Purge]):
        purged.extend(orders)

    for call in (
        lambda: app.invoke(purge, TYPO),
        lambda: app.invoke("purge", TYPO),
        lambda: app.invoke(purge_all, TYPO),
        lambda: app.invoke_many(purge, [RIGHT, Invocation(TYPO, priority=1)]),
        lambda: app.schedule("nightly", purge, TYPO, cron="0 0 * * *"),
    ):
        with pytest.raises(InvalidValue, match="Did you mean 'dry_run'"):
            call()
    typed = CliRunner().invoke(main, ["invoke", "purge", json.dumps(TYPO)], obj=Host(lambda: app))
    assert (typed.exit_code, "Did you mean 'dry_run'" in typed.stderr) == (2, True)
    assert app.list_executions() == []

    ways = {
        "invoke": lambda ctx: ctx.invoke("it", purge, TYPO),
        "wait": lambda ctx: ctx.invoke_and_wait("it", "purge", TYPO),
        "map": lambda ctx: ctx.map("it", purge, [RIGHT, TYPO], concurrency=1),
        "again": lambda ctx: ctx.continue_as_new(TYPO),
    }

    @app.task
    def parent(ctx, order: Purge):
        ctx.step("charge", lambda: None)
        ways[order.table](ctx)

    parents = app.invoke_many(parent, map(Purge, ways))
    drain()

    assert all("'dryrun'" in app.get_execution(each).blocked_reason for each in parents)
    assert purged == []


def test_the_worker_refuses_it_for_a_caller_that_has_not(
    app, stranger, url, engine, clock, purge, purged, drain
):
    stranger.invoke("purge", TYPO)
    stranger.schedule("nightly", "purge", TYPO, cron="0 0 * * *")
    CliRunner(env={"DURABLE_DATABASE_URL": url}).invoke(main, ["invoke", "purge", json.dumps(TYPO)])
    with engine.begin() as conn:
        conn.execute(sa.text("SELECT durable.invoke('purge', :it)"), {"it": json.dumps(TYPO)})
    assert "it would fail" in app.check()[0].reason
    clock.advance("1d")
    drain()
    app.retry(app.list_executions()[0])
    drain()

    refused = app.list_executions()
    assert [(each.status, "'dryrun'" in each.error) for each in refused] == [("failed", True)] * 4
    assert purged == []


def test_a_field_that_only_the_next_release_has_is_never_run_without(
    app, stranger, url, purge, purged, drain
):
    newer = RIGHT | {"reason": "audit"}

    @stranger.task
    def parent(ctx):
        return ctx.invoke_and_wait("purge", "purge", newer)

    alone, waiting = stranger.invoke("purge", newer), stranger.invoke(parent)
    Worker(stranger).drain()
    drain()
    [child] = app.list_executions(task="purge", status="pending")
    assert ("'reason'" in child.blocked_reason, purged) == (True, [])
    assert "retry once that runs" in app.get_execution(alone).error

    with closing(Durable(url)) as release:

        @release.task(name="purge")
        def purge_for_a_reason(ctx, order: NewerPurge):
            return order.reason

        release.retry(alone.id)
        Worker(release).drain()
    Worker(stranger).drain()
    assert [alone.result(), waiting.result()] == ["audit"] * 2


def test_what_no_caller_gave_for_the_class_still_loads(app, stranger, clock, purge, purged, drain):
    more = RIGHT | {"reason": "audit"}

    @app.task(on_event="purged")
    def audit(ctx, order: Purge):
        purged.append(order)

    @app.task
    def typed(ctx, order: Typed):
        purged.append(Purge(order["table"], order["dry_run"]))

    @app.task(dead_letter=purge)
    def doomed(ctx, order: dict):
        purged.append(ctx.wait_for_event("event", "purged", returns=Purge))
        purged.append(ctx.step("result", lambda: order, returns=Purge))
        ctx.step("undone", lambda: order, compensate=purge)
        raise PermanentError

    @stranger.task(name="purge")
    def newer_purge(ctx, order: NewerPurge): ...

    @stranger.task(name="typed")
    def newer_typed(ctx, order: dict): ...

    drain()
    stranger.invoke(newer_purge, more)
    stranger.invoke("audit", NewerPurge(**more))
    stranger.schedule("nightly", newer_typed, more, cron="0 0 * * *")
    app.invoke(doomed, more)
    app.emit("purged", more)
    clock.advance("1d")
    drain()

    assert purged == [Purge(**RIGHT)] * 8


def test_what_was_queued_before_the_upgrade_still_runs(
    app, stranger, clock, purge, purged, drain, url, monkeypatch, pytestconfig
):
    @stranger.task
    def parent(ctx):
        ctx.map("each", "purge", [TYPO] * 2, concurrency=1)

    stranger.invoke("purge", TYPO, delay="1h")
    stranger.schedule("nightly", "purge", TYPO, cron="0 0 * * *")
    stranger.invoke(parent)
    monkeypatch.setenv("DURABLE_DATABASE_URL", url)
    command.downgrade(Config(pytestconfig.rootpath / "alembic.ini"), "0007")
    app.migrate()
    late = stranger.invoke("purge", TYPO)
    Worker(stranger).drain()
    clock.advance("1d")
    drain()

    assert purged == [Purge("users")] * 4
    assert app.get_execution(late).status == "failed"

    stranger.schedule("nightly", "purge", TYPO, cron="0 0 * * *")
    clock.advance("1d")
    drain()
    assert (len(purged), len(app.list_executions(status="failed"))) == (4, 2)
