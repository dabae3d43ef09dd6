"""Workers in processes of their own, and a record that outlives them."""

import faulthandler
import json
import logging
import multiprocessing
import os
import signal
import threading
from contextlib import suppress
from pathlib import Path

from durable import Worker
from tests.support.barriers import PATIENCE

# Forking from a server that has done the imports saves a second on every start.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [
        "durable.app",
        "durable.runtime.worker.worker",
        "sqlalchemy.dialects.postgresql.psycopg",
        "pytest",
    ]
)
SHOW_STACKS = signal.SIGUSR2  # it has a worker write them to its log


class Journal:
    """Lines that any process appends. Unlike a table, no rollback can take one back."""

    def __init__(self, path):
        self.path = Path(path)
        self.path.touch()

    def note(self, *entry):
        with self.path.open("ab", buffering=0) as file:
            file.write(json.dumps(entry, default=str).encode() + b"\n")

    def read(self, kind):
        """The rest of each entry that starts with `kind`."""
        lines, start = self.path.read_text().split("\n")[:-1], json.dumps([kind])[:-1]
        return [tuple(json.loads(line)[1:]) for line in lines if line.startswith(start)]


class WorkerProcess:
    """Runs `Worker(build(), **options).run()`, with its output appended to `log`."""

    def __init__(self, build, log, **options):
        self.log = Path(log)
        self._process = FORKS.Process(target=_work, args=(build, log, options))
        self._process.start()
        self.pid = self._process.pid

    @property
    def exit_code(self):
        return self._process.exitcode

    def signal(self, number):
        if self.exit_code is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def wait(self):
        self._process.join(PATIENCE)
        assert self.exit_code is not None, "the worker did not exit"
        return self.exit_code

    def kill(self):
        self.signal(signal.SIGKILL)
        self.wait()


def _work(build, log, options):
    with open(log, "a") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    faulthandler.register(SHOW_STACKS, 2)
    logging.basicConfig(format="%(asctime)s %(process)d %(levelname)s %(message)s", level="INFO")
    threading.Thread(target=_follow_parent, daemon=True).start()
    Worker(build(), **options).run()


def _follow_parent():
    multiprocessing.parent_process().join()
    os._exit(1)
