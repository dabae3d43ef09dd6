"""Watching the project's code."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import watchfiles


@contextmanager
def watching_code(on_change: Callable[[], object]) -> Iterator[None]:
    """Any Python file under the current folder."""
    stop = threading.Event()

    def watch() -> None:
        for _ in watchfiles.watch(
            ".",
            watch_filter=watchfiles.PythonFilter(),
            stop_event=stop,
            ignore_permission_denied=True,
        ):
            on_change()

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
