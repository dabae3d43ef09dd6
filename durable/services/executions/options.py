"""What to invoke and how: checked in Python, so that a mistake never aborts a transaction."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import groupby
from typing import Any, Generic, NamedTuple, TypeAlias, TypedDict, TypeVar, Unpack
from uuid import UUID

from uuid_utils.compat import uuid7

from durable.errors import ConfigurationError, InvalidValue
from durable.tasks import OMITTED, BoundTask, Task, TaskRef, payload_or_arguments, task_name
from durable.values import names
from durable.values.arguments import NO_ARGUMENTS, Arguments, marked
from durable.values.codec import MESSAGE
from durable.values.durations import (
    Duration,
    duration,
    moment,
    optional_duration,
    positive_duration,
)
from durable.values.names import EntityId

P = TypeVar("P", covariant=True)


class InvokeOptions(TypedDict, total=False):
    queue: str | None
    priority: int
    run_at: datetime | None
    delay: Duration | None
    dedupe_key: str | None
    supersede: bool
    throttle: Duration | None
    debounce: Duration | None
    group: str | None
    meta: Mapping[str, Any] | None
    entity_id: EntityId | None
    deadline: Duration | datetime | None


class Invocation(Generic[P]):
    """An item of `invoke_many` or `map`, with options of `invoke` that apply to it alone.

    It holds a payload, a bound task or `arguments`.
    """

    def __init__(
        self,
        payload: P = OMITTED,
        *,
        arguments: Mapping[str, Any] | None = None,
        **options: Unpack[InvokeOptions],
    ) -> None:
        self.payload: P = payload_or_arguments(payload, arguments)
        self.options = options


Items: TypeAlias = Iterable[BoundTask[P] | Invocation[BoundTask[P]]]


@dataclass(frozen=True, slots=True)
class Invoked:
    """An execution's id, and whether this call created it."""

    id: UUID
    created: bool


class Request(NamedTuple):
    """A checked invocation. `row` is a member of the batch that `insert_executions` takes."""

    row: dict[str, Any]
    supersede: bool = False
    throttle: timedelta | None = None
    debounce: bool = False
    invokers: tuple[UUID, ...] = ()  # the execution whose handler asks, or the members of a batch

    @property
    def is_for_later(self) -> bool:
        return "delay" in self.row or "run_at" in self.row

    @property
    def is_plain(self) -> bool:
        """It always creates an execution, and needs no lock."""
        return self.throttle is None and "holds_key" not in self.row


def new_id() -> UUID:
    return uuid7()


def task_and_items(task: Any, items: Iterable[Any]) -> tuple[TaskRef | None, Iterable[Any]]:
    """For a call that takes many. Bound tasks may come alone, and None says that they differ."""
    if items is not OMITTED:
        return task, items
    if isinstance(task, str) or not isinstance(task, Iterable):
        raise InvalidValue("give a task and a list of payloads, or a list of bound tasks")
    items = list(task)
    tasks = set(map(_task_of, items))
    return tasks.pop() if len(tasks) == 1 else None, items


def _task_of(item: Any) -> Task[..., Any]:
    bound = item.payload if isinstance(item, Invocation) else item
    if not isinstance(bound, BoundTask):
        raise InvalidValue(
            f"a {type(bound).__name__} does not say which task it is for: "
            "give the task before the list, or use task.bind(...)"
        )
    return bound.task


def requests(
    task: TaskRef | None,
    payloads: Iterable[Any],
    options: InvokeOptions,
    inherited: Mapping[str, Any] | None = None,
) -> list[Request]:
    """`inherited` holds row values that the options add to, such as a parent's `meta`."""
    if task is None:
        runs = groupby(payloads, _task_of)
        return [each for its, run in runs for each in requests(its, run, options, inherited)]
    if isinstance(payloads, str | bytes | Mapping | BoundTask):
        raise InvalidValue(f"give a list of payloads, not a {type(payloads).__name__}")
    base: dict[str, Any] = {"task": task_name(task), **(inherited or {})}
    if isinstance(task, Task):
        base |= {"queue": task.queue, "queue_given": False, "checked": True}
    shared = _template(base, options)
    is_call = bool(task.entity) if isinstance(task, Task) else None
    made = []
    for item in payloads:
        template, payload = shared, item
        if isinstance(item, Invocation):
            template, payload = _template(base, {**options, **item.options}), item.payload
        if is_call is not None and is_call != ("entity" in template.row):
            raise _entity_mismatch(base["task"], is_call)
        row = {**template.row, "id": uuid7(), "payload": store_payload(task, payload)}
        if (template.debounce or template.throttle is not None) and row["payload"] not in _NOTHING:
            _require_key(template, "payloads")
        made.append(Request(row, *template[1:]))
    return made


def store_payload(task: TaskRef, payload: Any) -> str | None:
    """It also takes `Arguments`, and the same task when it is bound."""
    if type(payload) is BoundTask:
        if payload.task.name != task_name(task):
            raise InvalidValue(
                f'{payload!r} was given to "{task_name(task)}": leave out the latter'
            )
        task, payload = payload.task, payload.payload
    if isinstance(task, Task):
        return task.store_payload(payload)
    if payload is OMITTED:
        return None
    if type(payload) is Arguments:
        return marked(MESSAGE.store(payload.values, f'the call of "{task}"').text)
    return MESSAGE.store(payload, f'the payload of "{task}"').text


_NOTHING = (None, "null", NO_ARGUMENTS)
_EXCLUSIVE = (("run_at", "delay", "debounce"), ("supersede", "throttle", "debounce"))


def _template(base: dict[str, Any], options: InvokeOptions) -> Request:
    if not options:
        return Request(base)
    if unknown := options.keys() - InvokeOptions.__annotations__.keys():
        known = ", ".join(InvokeOptions.__annotations__)
        raise ConfigurationError(f"{min(unknown)}= is not an option of invoke: use {known}")
    given: dict[str, Any] = {k: v for k, v in options.items() if v is not None and v is not False}
    for rivals in _EXCLUSIVE:
        if len(both := [name for name in rivals if name in given]) > 1:
            raise ConfigurationError(f"{both[0]}= and {both[1]}= contradict each other: give one")
    if "supersede" in given and "dedupe_key" not in given:
        raise ConfigurationError("supersede=True needs a dedupe_key= to say what it replaces")

    row = dict(base)
    if "queue" in given:
        row |= {"queue": names.label(given["queue"], "queue"), "queue_given": True}
    for option in ("group", "dedupe_key"):
        if option in given:
            row[option] = names.name(given[option], option)
    if "entity_id" in given:
        entity, dot, _ = row["task"].partition(".")
        if not (entity and dot):
            raise _entity_mismatch(row["task"], is_call=False)
        if "priority" in given:
            raise ConfigurationError("calls to an entity run in order, so leave out priority=")
        row |= {"entity": entity, "entity_id": names.entity_id(given["entity_id"]), "in_line": True}
    if "priority" in given:
        row["priority"] = names.whole_number(given["priority"], "priority", least=1 - 2**31)
    if "run_at" in given:
        row["run_at"] = moment(given["run_at"], "run_at")
    if isinstance(deadline := given.get("deadline"), datetime):
        row["deadline"] = moment(deadline, "deadline")
    elif deadline is not None:
        row["lasts"] = positive_duration(deadline, "deadline").total_seconds()
    for option in ("delay", "debounce"):
        if option in given:
            row["delay"] = duration(given[option], option).total_seconds()
    if row.get("delay", 0) >= row.get("lasts", float("inf")):
        raise InvalidValue(
            "deadline= counts from now, and would pass before the delay: lengthen it"
        )
    if meta := names.meta(given.get("meta")):
        row["meta"] = (row.get("meta") or {}) | meta
    if "debounce" in given:
        row.setdefault("dedupe_key", "")
    if "dedupe_key" in row and "throttle" not in given:
        row["holds_key"] = True
    throttle = optional_duration(given.get("throttle"), "throttle")
    request = Request(row, "supersede" in given, throttle, "debounce" in given)
    if "group" in given or meta:
        _require_key(request, "groups" if "group" in given else "meta")
    return request


def _entity_mismatch(task: str, is_call: bool) -> Exception:
    if is_call:
        return InvalidValue(
            f'"{task}" is a task of an entity: say which one with entity_id=, as in '
            "app.invoke(task.bind(...), entity_id=7). From another of its tasks, that may be "
            "entity_id=ctx.entity_id"
        )
    return InvalidValue(
        f'"{task}" is no task of an entity: name one as "ENTITY.{task}", or leave out entity_id='
    )


def _require_key(request: Request, differing: str) -> None:
    is_scoped = request.row.get("dedupe_key") or "entity" in request.row
    if (request.debounce or request.throttle is not None) and not is_scoped:
        raise InvalidValue(
            f"{'debounce' if request.debounce else 'throttle'}= would merge calls that have "
            f"different {differing}: give a dedupe_key= that says which calls are the same, "
            "such as the tenant's id"
        )
