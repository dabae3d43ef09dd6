"""A server that seems to be across a network."""

import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import sqlalchemy as sa

from benchmarks.support.workers import wait_until, worker_process


def _pass_on(source: socket.socket, sink: socket.socket, seconds: float) -> None:
    with suppress(OSError):
        while data := source.recv(1 << 20):
            if seconds:
                time.sleep(seconds)
            sink.sendall(data)
        sink.shutdown(socket.SHUT_RDWR)


def _relay(front: Path, back: Path, seconds: float) -> None:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(front.with_name("starting")))
    listener.listen(128)
    front.with_name("starting").rename(front)
    while True:
        client, server = listener.accept()[0], socket.socket(socket.AF_UNIX)
        server.connect(str(back))
        for ends in ((client, server, seconds), (server, client, 0)):
            threading.Thread(target=_pass_on, args=ends).start()


@contextmanager
def delayed(url: str, seconds: float) -> Iterator[str]:
    """A URL for the same local database, on which each round trip takes so much longer."""
    direct = sa.make_url(url)
    [back] = Path(str(direct.query["host"])).glob(".s.PGSQL.*[0-9]")
    with tempfile.TemporaryDirectory() as folder:
        front = Path(folder, back.name)
        with worker_process(_relay, front, back, seconds) as relay:
            wait_until(relay, front.exists, "the relay")
            yield direct.update_query_dict({"host": folder}).render_as_string(hide_password=False)
