"""The two pipes between the supervisor and a worker. Each message is a line of JSON.

To stop a worker, the supervisor closes its pipe rather than send a signal: systemd signals every
process, and a worker takes a second signal to mean "exit at once". The pipe also closes if the
supervisor is killed.
"""

import json
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

VARIABLE = "DURABLE_SUPERVISOR"
BEAT = 0.1  # seconds between a worker's signs of life
DUMP_SIGNAL = signal.SIGVTALRM  # has a worker write out its stacks. Apps have no use for this one


class Launch(NamedTuple):
    """How a fresh interpreter gets to the same command, with the same app."""

    arguments: Sequence[str]  # Python's
    variables: Mapping[str, str] = {}

    @classmethod
    def as_typed(cls) -> "Launch":
        return cls(sys.orig_argv[1:])

    @classmethod
    def of_module(cls, module: str, args: Sequence[str], **variables: str) -> "Launch":
        return cls(["-m", module, *args], variables | {"PYTHONPATH": os.pathsep.join(sys.path)})


class Timeout(TypedDict):
    claims: list[tuple[str, int]]  # each an execution's id and a token
    message: str
    stack: str


class Death(TypedDict):
    worker: str
    schema: str  # a process is a worker of its own in each of its cells
    timeouts: list[Timeout]  # what it was killed for, if that is known


class Orders(TypedDict):
    """The supervisor's one message, sent when the worker has loaded the app."""

    deaths: list[Death]
    only_settle: bool
    await_database: bool


def encode(message: Any) -> bytes:
    return json.dumps(message).encode() + b"\n"


def write_all(pipe: int, data: bytes) -> None:
    while data:
        data = data[os.write(pipe, data) :]
