"""The small phrases that explanations share."""

from collections.abc import Iterable
from difflib import get_close_matches

from durable.services.queries.overview import WorkerInfo
from durable.values.display import clipped


def quoted(name: str) -> str:
    return f'"{name}"'


def brief(text: str, most: int = 300) -> str:
    """Free text, such as an error's, cut to suit the middle of a sentence."""
    return clipped(" ".join(text.split()).rstrip("."), most)


def worker_name(worker: WorkerInfo) -> str:
    return f"worker {worker.pid} on {worker.host}"


def nearest(name: str, known: Iterable[str]) -> str:
    """A hint in brackets, or nothing if no known name is like this one."""
    spellings = {each.lower(): each for each in sorted(known) if each != name}
    for wanted in (name.lower(), name.lower().rpartition(".")[2]):
        if near := get_close_matches(wanted, spellings, 1):
            return f" (the nearest known name is {quoted(spellings[near[0]])})"
    return ""
