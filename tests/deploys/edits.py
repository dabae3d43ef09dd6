"""The source of an app as plain data, and the edits that a release may make to it."""

from dataclasses import dataclass, replace
from functools import wraps
from itertools import count

QUEUES = ("default", "mail", "bulk")
TYPES = (int, float, str)
_numbers = count(1)


@dataclass(frozen=True)
class Field:
    identity: int  # it stays the same when the field is renamed
    name: str
    type: type
    has_default: bool
    was: tuple[str | None, ...] = ()


@dataclass(frozen=True)
class TaskSource:
    name: str
    queue: str = "default"
    parameter: str | None = "payload"
    is_optional: bool = False


@dataclass(frozen=True)
class Source:
    classes: dict[str, tuple[Field, ...]]
    tasks: dict[str, TaskSource]  # by the part that each plays
    entity: str | None
    is_pydantic: bool


def new_field(rng, has_default, was=()):
    number = next(_numbers)
    return Field(number, f"field_{number}", rng.choice(TYPES), has_default, was)


def first_source(rng):
    classes = {
        name: tuple(new_field(rng, name == "Wallet" or rng.random() < 0.7) for _ in range(3))
        for name in ("Order", "Receipt", "Price", "Wallet")
    }
    parts = ("order", "quote", "refund", "report", "deposit", "ping")
    tasks = {part: TaskSource(part, rng.choice(["default", part, part])) for part in parts}
    tasks["ping"] = replace(tasks["ping"], parameter=None)
    return Source(classes, tasks, "wallet", rng.random() < 0.5)


def _of_a_field(edit):
    """`edit` gives the fields that take one field's place."""

    @wraps(edit)
    def apply(source, rng):
        name = rng.choice([name for name, fields in source.classes.items() if fields])
        fields = list(source.classes[name])
        at = rng.randrange(len(fields))
        fields[at : at + 1] = edit(fields[at], rng, name == "Wallet")
        return replace(source, classes=source.classes | {name: tuple(fields)})

    return apply


def _of_a_task(edit):
    """`edit` gives the task as it is to be, or None to remove it."""

    @wraps(edit)
    def apply(source, rng):
        part = rng.choice(list(source.tasks))
        tasks = source.tasks | {part: edit(source.tasks[part], rng)}
        return replace(source, tasks={part: task for part, task in tasks.items() if task})

    return apply


def _other(than, choices, rng):
    return rng.choice([each for each in choices if each != than])


def _fresh(name):
    return f"{name}_{next(_numbers)}"


@_of_a_field
def add_field(field, rng, needs_default):
    was = (None,) * (rng.random() < 0.3)
    return [field, new_field(rng, needs_default or rng.random() < 0.5, was)]


@_of_a_field
def drop_field(field, rng, needs_default):
    return []


@_of_a_field
def rename_field(field, rng, needs_default):
    return [replace(field, name=_fresh("field"), has_default=True, was=())]


@_of_a_field
def rename_field_with_was(field, rng, needs_default):
    earlier = filter(None, field.was)
    return [replace(field, name=_fresh("field"), was=(*earlier, field.name))]


@_of_a_field
def retype_field(field, rng, needs_default):
    return [replace(field, type=_other(field.type, TYPES, rng))]


@_of_a_task
def change_parameter(task, rng):
    """It is added, removed, renamed, or made optional or required."""
    parameter = _other(task.parameter, (None, "payload", "given"), rng)
    return replace(task, parameter=parameter, is_optional=rng.random() < 0.4)


@_of_a_task
def move_task(task, rng):
    return replace(task, queue=_other(task.queue, (*QUEUES, _fresh("queue")), rng))


@_of_a_task
def remove_task(task, rng):
    return None


@_of_a_task
def rename_task(task, rng):
    return replace(task, name=_fresh(task.name))


def remove_entity(source, rng):
    return replace(source, entity=None)


def rename_entity(source, rng):
    return replace(source, entity=_fresh("purse"))


EDITS = (
    *(add_field, drop_field, rename_field, rename_field_with_was, retype_field),
    *(change_parameter, move_task, remove_task, rename_task, remove_entity, rename_entity),
)
