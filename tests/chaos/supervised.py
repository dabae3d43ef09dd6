"""A worker under `durable worker`, which loads its app from this module."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from tests.chaos import bank
from tests.faults.processes import Journal
from tests.support.barriers import PATIENCE

_VARIABLE = "CHAOS_BANK"


class SupervisedProcess:
    """It takes what a `WorkerProcess` does, with `build` a partial of one of the bank's."""

    def __init__(self, build, log, *, lease, concurrency, schemas=None):
        url, journal, release = build.args
        given = json.dumps([build.func.__name__, url, str(journal.path), release])
        options = [f"--lease={lease}", f"--concurrency={concurrency}"]
        options += [f"--schema={schema}" for schema in schemas or ()]
        with open(log, "a") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "durable", "worker", f"{__name__}:app", *options],
                cwd=Path(__file__).parents[2],
                env=os.environ | {_VARIABLE: given},
                stdout=output,
                stderr=output,
            )
        self.pid = self._process.pid

    @property
    def exit_code(self):
        return self._process.poll()

    def signal(self, number):
        self._process.send_signal(number)

    def kill(self):
        """At a second signal it kills its worker, which SIGKILL would leave behind."""
        self.signal(signal.SIGTERM)
        self.signal(signal.SIGINT)
        self._process.wait(PATIENCE)


if _VARIABLE in os.environ:
    _build, _url, _journal, _release = json.loads(os.environ[_VARIABLE])
    app = getattr(bank, _build)(_url, Journal(_journal), _release)
