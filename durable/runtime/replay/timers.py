"""`ctx.schedule` and `ctx.unschedule`, which only note what the call's completion is to do."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from durable.errors import UsageError
from durable.runtime.replay.run import Run
from durable.services.executions.options import requests
from durable.services.executions.timers import Timer, TimerChanges
from durable.services.timetables import run_columns
from durable.tasks import Task, TaskRef, task_name
from durable.values import names
from durable.values.durations import Duration, moment, optional_duration
from durable.values.timetables import TimetableOptions, timetable

_KINDS = ("every", "cron", "delay", "run_at")


class TimerOptions(TimetableOptions, total=False):
    delay: Duration | None
    run_at: datetime | None
    timezone: str
    queue: str | None
    group: str | None
    meta: Mapping[str, Any] | None


def schedule(run: Run, name: str, task: TaskRef, payload: Any, options: TimerOptions) -> None:
    changes, name = _changes(run, "schedule", name), names.name(name, "a timer's name")
    assert run.state is not None
    if run.state.value is None:
        raise UsageError(
            f'timer "{name}" would be removed with the state, which this call has deleted: '
            "give ctx.state a value first"
        )
    when = _timing(name, options)
    of_runs: Any = {key: options.get(key) for key in ("queue", "group", "meta")}
    of_runs["entity_id"] = changes.entity_id
    [tick] = requests(_own_task(run, task), [payload], of_runs, {"meta": run.claim.meta})
    changes.wanted[name] = Timer(
        timetable(when, "all"),
        run_columns(tick.row),
        optional_duration(options.get("delay"), "delay"),
        backfills=options.get("catch_up") is not None,
    )


def unschedule(run: Run, name: str) -> None:
    changes, name = _changes(run, "unschedule", name), names.name(name, "a timer's name")
    changes.wanted.pop(name, None)
    changes.removed.add(name)


def _changes(run: Run, call: str, name: str) -> TimerChanges:
    if step := run.open_steps.current:
        raise UsageError(
            f'ctx.{call}({name!r}) was called inside step "{step.key}", which a replay skips: '
            "move the call out into the handler"
        )
    return run.timer_changes()


def _timing(name: str, options: TimerOptions) -> Mapping[str, Any]:
    if unknown := options.keys() - (known := TimerOptions.__annotations__).keys():
        raise UsageError(f"{min(unknown)}= is no option of a timer: use {', '.join(known)}")
    given = [kind for kind in _KINDS if options.get(kind) is not None]
    if len(given) != 1:
        raise UsageError(
            f'timer "{name}" needs just one of every=, cron=, delay= and run_at=. '
            "To say when a repeating timer begins, use start="
        )
    if given[0] in ("delay", "run_at") and options.get("start") is not None:
        raise UsageError(f'timer "{name}" ticks once, by its {given[0]}=: leave out start=')
    run_at = options.get("run_at")
    return options if run_at is None else {**options, "start": moment(run_at, "run_at")}


def _own_task(run: Run, ref: TaskRef) -> Task[..., Any]:
    task = run.app.resolve(ref)
    if isinstance(task, Task) and task.entity is run.task.entity:
        return task
    own = sorted(name for name, it in run.app.tasks.items() if it.entity is run.task.entity)
    raise UsageError(
        f'a timer calls its own entity, and "{task_name(task)}" is no task of that: '
        f"use one of {', '.join(own)}"
    )
