"""The last release and today's code, each of which runs the last release's chaos workload."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

LAST_RELEASE = "2f8a2c4"  # 0.2.0
ROOT = Path(__file__).parents[3]


def check_out(folder):
    """Returns the folder that the last release runs in, and the one that today's code does."""
    old, new = folder / "old", folder / "new"
    old.mkdir()
    new.mkdir()
    archive = ["git", "archive", LAST_RELEASE, "durable", "alembic", "tests"]
    found = subprocess.run(archive, cwd=ROOT, capture_output=True)
    assert not found.returncode, f"this needs a clone with commit {LAST_RELEASE}: {found.stderr}"
    subprocess.run(["tar", "-x"], input=found.stdout, cwd=old, check=True)
    shutil.rmtree(old / "tests/upgrade/rehearsal", ignore_errors=True)
    (old / "tests/upgrade/rehearsal").symlink_to(Path(__file__).parent)
    (new / "tests").symlink_to(old / "tests")
    (new / "durable").symlink_to(ROOT / "durable")
    return old, new


class Release(ExitStack):
    """Starts Python on one release's code, and kills what is left of it at the end."""

    def __init__(self, folder, url, logs):
        super().__init__()
        self._folder, self._logs = folder, logs
        self._env = os.environ | {
            "PYTHONPATH": str(folder),
            "PYTHONDONTWRITEBYTECODE": "",
            "DURABLE_DATABASE_URL": url,
            "REHEARSAL_JOURNAL": str(logs / "journal.jsonl"),
            "REHEARSAL_RELEASE": folder.name,
        }

    def start(self, name, module, *arguments, **env):
        with self._log(name).open("a") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", module, *map(str, arguments)],
                cwd=self._folder,
                env=self._env | env,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.callback(_kill, process)
        return process

    def run(self, name, module, *arguments):
        assert not self.start(name, module, *arguments).wait(), self.read_log(name)

    def read_log(self, name):
        return self._log(name).read_text()

    def _log(self, name):
        return self._logs / f"{self._folder.name}-{name}.log"


def _kill(process):
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with the workers of a supervisor
        process.wait()
