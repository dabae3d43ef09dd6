"""The supervisor, as one of its workers sees it."""

import faulthandler
import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import click

from durable.cli.errors import Exit, plain_errors
from durable.cli.supervisor import link

_LONGEST_EXIT = 5.0  # an abandoned step may have threads, which Python would await for ever


class Parent:
    def __init__(self, pipes: str) -> None:
        self._orders, self._reports = map(int, pipes.split(","))
        self._writing = threading.Lock()
        self._nowhere = os.open(os.devnull, os.O_WRONLY)
        for pipe in (self._orders, self._reports):
            os.set_inheritable(pipe, False)
        faulthandler.register(link.DUMP_SIGNAL, self._reports, all_threads=True)

    def tell(self, *message: Any) -> None:
        with self._writing, suppress(BrokenPipeError):
            link.write_all(self._reports, link.encode(message))

    def ask_for_orders(self) -> link.Orders:
        self.tell("loaded")
        with open(self._orders, "rb", closefd=False) as pipe:
            line = pipe.readline()
        os.set_blocking(self._orders, False)
        if not line.endswith(b"\n"):
            return link.Orders(deaths=[], only_settle=True, await_database=False)
        orders: link.Orders = json.loads(line)
        return orders

    def has_let_go(self) -> bool:
        try:
            return not os.read(self._orders, 1)
        except BlockingIOError:
            return False

    def exit_unless_called_again(self, seconds: float) -> None:
        """The timer needs no GIL, so it ends even a frozen worker whose supervisor has gone."""
        faulthandler.dump_traceback_later(seconds, file=self._nowhere, exit=True)


@contextmanager
def reporting(pipes: str) -> Iterator[Parent]:
    """Tells the supervisor how the block ended, and exits. It is the one to show an error."""
    parent = Parent(pipes)
    code, message = int(Exit.REFUSED), None
    try:
        with plain_errors():
            yield parent
        code = 0
    except click.ClickException as error:
        code, message = error.exit_code, error.format_message()
    finally:
        parent.tell("done", code, message)
        parent.exit_unless_called_again(_LONGEST_EXIT)
    raise click.exceptions.Exit(code)
