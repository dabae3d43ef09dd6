"""Restate with its default durability, and its Python SDK on granian. Linux only.

Its server looks for updates as it starts, so all of it runs in a network that has only loopback.
"""

import http.client
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import restate

from benchmarks.support.callers import Crowd, Served
from benchmarks.support.database import ON_DISK
from benchmarks.support.workers import PATIENCE_SECONDS, RunFailed

VERSION = "1.8.1"
_INGRESS, _ADMIN, _SERVICE = 8080, 9070, 9080

flows, counter = restate.Service("flows"), restate.VirtualObject("counter")


async def _identity(number: int) -> int:
    return number


@flows.handler()
async def steps(ctx: restate.Context) -> int:
    return sum([await ctx.run_typed(f"step-{n}", _identity, number=n) for n in range(5)])


@counter.handler()
async def add(ctx: restate.ObjectContext) -> int:
    count: int = (await ctx.get("count", type_hint=int) or 0) + 1
    ctx.set("count", count)
    return count


app = restate.app([flows, counter])


def measure(task: str, callers: int, seconds: float) -> Served:
    offline = ["unshare", "--user", "--map-root-user", "--net"]
    arguments = [str(it) for it in (_installed_server(), task, callers, seconds)]
    command = [*offline, sys.executable, "-m", __name__, *arguments]
    return Served(*json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout))


def _installed_server() -> Path:
    folder, pattern = Path(sys.prefix, f"restate-{VERSION}"), "node_modules/*/*/bin/restate-server"
    if not any(folder.glob(pattern)):
        package = f"@restatedev/restate-server@{VERSION}"
        command = ["npm", "install", "--silent", "--ignore-scripts", f"--prefix={folder}", package]
        subprocess.run(command, check=True)
    return next(folder.glob(pattern))


@contextmanager
def _running(*command: str) -> Iterator[int]:
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            yield process.pid
        finally:
            process.terminate()


def _post(conn: http.client.HTTPConnection, path: str, body: object = None) -> Any:
    headers = {"content-type": "application/json"} if body else {}
    conn.request("POST", path, json.dumps(body) if body else None, headers)
    text = (response := conn.getresponse()).read()
    if response.status >= 300:
        raise RunFailed(f"Restate answered {response.status}: {text!r}")
    return json.loads(text)


def _post_once_up(port: int, path: str, body: object = None) -> Any:
    give_up = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < give_up:
        with suppress(OSError, RunFailed):
            return _post(http.client.HTTPConnection("127.0.0.1", port), path, body)
        time.sleep(0.2)
    return _post(http.client.HTTPConnection("127.0.0.1", port), path, body)


def _measure_here(binary: str, task: str, callers: int, seconds: float) -> Served:
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    granian = ("--interface=asgi", "--http=2", f"--port={_SERVICE}", f"{__spec__.name}:app")
    with (
        tempfile.TemporaryDirectory(prefix="durable-bench-", dir=ON_DISK) as folder,
        _running(sys.executable, "-m", "granian", *granian) as service,
        _running(binary, f"--base-dir={folder}", "--log-filter=error") as server,
    ):
        _post_once_up(_ADMIN, "/deployments", {"uri": f"http://127.0.0.1:{_SERVICE}"})
        path = "/flows/steps" if task == "steps" else "/counter/{}/add"
        for number in range(64):  # until its partitions have all started
            _post_once_up(_INGRESS, path.format(number))
        conns = [http.client.HTTPConnection("127.0.0.1", _INGRESS) for _ in range(callers)]
        crowd = Crowd(callers, seconds, {"worker": service, "server": server})
        return crowd.on_threads(lambda number: _post(conns[number], path.format(number)))


if __name__ == "__main__":
    binary, task, callers, seconds = sys.argv[1:]
    print(json.dumps(_measure_here(binary, task, int(callers), float(seconds))))
