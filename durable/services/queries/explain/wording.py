"""The small phrases that explanations share."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

from durable.services.queries.overview import WorkerInfo
from durable.values.display import as_plain_json, clipped


def quoted(name: str) -> str:
    return f'"{name}"'


def brief(text: str, most: int = 300) -> str:
    """Free text, such as an error's, cut to suit the middle of a sentence."""
    return clipped(" ".join(text.split()).rstrip("."), most)


def awaited_event(name: str, match: Any = None) -> str:
    matching = "" if match is None else f" matching {brief(as_plain_json(match))}"
    return f"event {quoted(name)}{matching}"


def limit_name(name: str, key: str | None) -> str:
    return f"limit {quoted(name)}" + (f" of {quoted(key)}" if key else "")


def worker_name(worker: WorkerInfo) -> str:
    return f"worker {worker.pid} on {worker.host}"


def nearest(name: str, known: Iterable[str]) -> str:
    """A hint in brackets, or nothing if no known name is like this one."""
    spellings = {each.lower(): each for each in sorted(known) if each != name}
    for wanted in (name.lower(), name.lower().rpartition(".")[2]):
        if near := get_close_matches(wanted, spellings, 1):
            return f" (the nearest known name is {quoted(spellings[near[0]])})"
    return ""
