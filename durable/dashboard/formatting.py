"""The templates' filters."""

import json
import re
from datetime import datetime, timedelta
from typing import Any

from flask import g, url_for
from markupsafe import Markup
from rich.pretty import pretty_repr

from durable.models import Role
from durable.services.queries.excerpts import LONGEST_VALUE
from durable.values import display
from durable.values.durations import spell
from durable.values.encoding import tagged

# After a task's name or one of these words: any other id may be one of the user's own.
_NAMED_EXECUTION = re.compile(
    r'(?:(?<=" )|(?<=execution )|(?<=its parent ))([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})'
)
_TIME = Markup('<time datetime="{}" title="{}">{}</time>')


def made_inert(output: Any) -> Any:
    """Applied to all that a template prints: escaping leaves characters that reorder a line."""
    if isinstance(output, str) and not isinstance(output, Markup):
        return display.inert_lines(output)
    return output


def when(moment: datetime, now: datetime | None = None) -> Markup:
    age = _spaced(display.relative(moment, now or g.now))
    return _TIME.format(moment.isoformat(), display.clock_time(moment), age)


def at(moment: datetime) -> Markup:
    """For a column whose heading says UTC."""
    age = _spaced(display.relative(moment, g.now))
    return _TIME.format(moment.isoformat(), age, utc(moment))


def utc(moment: datetime) -> str:
    return display.clock_time(moment).removesuffix(" UTC")


def span(length: timedelta) -> str:
    if length < timedelta(milliseconds=1):
        return "<1ms"
    if length < timedelta(seconds=1):
        return spell(length)
    return _spaced(display.roughly(length))


def _spaced(text: str) -> str:
    return re.sub(r"(?<=[a-z])(?=\d)", " ", text)


def stored_value(text: str, width: int = 44) -> str:
    """A payload or a result, from the text that `excerpting` gives."""
    if len(text) > LONGEST_VALUE:
        return f"{text[:LONGEST_VALUE]}\n[cut short: the command line's --json prints all of it]"
    return pretty_repr(tagged.loads(text), max_width=width, indent_size=2)


def meta_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def linked(sentence: str) -> Markup:
    """With each execution that it names as a link."""
    parts = _NAMED_EXECUTION.split(display.inert(sentence))
    link = Markup('<a class="id" href="{}" title="{}">…{}</a>')
    return Markup().join(
        link.format(url_for("execution", ref=part), part, part[-8:]) if index % 2 else part
        for index, part in enumerate(parts)
    )


def role(name: str) -> str:
    return "linked child" if name == Role.LINKED else name.replace("_", " ")


def trace_id(origin: dict[str, Any] | None) -> str | None:
    """From a W3C `traceparent`, to look up in a tracing tool."""
    found = re.search("[0-9a-f]{32}", (origin or {}).get("trace", {}).get("traceparent", ""))
    return found[0] if found else None


FILTERS = {
    "clipped": display.clipped,
    "at": at,
    "utc": utc,
    "plain_json": display.as_plain_json,
    "clock_time": display.clock_time,
    "counted": display.counted,
    "linked": linked,
    "meta_value": meta_value,
    "number": "{:,}".format,
    "role": role,
    "span": span,
    "stored_value": stored_value,
    "trace_id": trace_id,
    "when": when,
}
