"""A private PostgreSQL server in a folder, for demos, tests and benchmarks."""

import fcntl
import hashlib
import json
import os
import pwd
import re
import shutil
import socket
import stat
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from glob import glob
from pathlib import Path
from typing import IO, Any, Literal, Self
from urllib.parse import quote

import psycopg
from psycopg import sql

from durable.errors import ConfigurationError

__all__ = ["LocalPostgres", "find_programs"]

OLDEST_MAJOR = 14
PATIENCE_SECONDS = 120
# Not "durable": a role named like the schema would make it the default one, through "$user".
SUPERUSER = "postgres"
# Debian, Red Hat and Homebrew keep the server's programs off PATH.
VERSIONED_FOLDERS = (
    "/usr/lib/postgresql/*/bin",
    "/usr/pgsql-*/bin",
    "/opt/homebrew/opt/postgresql*/bin",
    "/usr/local/opt/postgresql*/bin",
)
HOW_TO_INSTALL = (
    "Install them (`apt-get install postgresql`, `brew install postgresql@18` or "
    "`conda install -c conda-forge postgresql`), or set DURABLE_PG_BIN to the folder "
    "that holds initdb."
)


def find_programs() -> dict[int, Path]:
    """The folders that hold PostgreSQL's server programs, by major version, preferred first."""
    if chosen := os.environ.get("DURABLE_PG_BIN"):
        folders = [Path(chosen).absolute()]
        where = f"in {chosen}, which DURABLE_PG_BIN names"
    else:
        folders = [Path(sys.prefix, "postgresql", "bin").resolve()]  # Where `make` links its own.
        if on_path := shutil.which("initdb"):
            folders.append(Path(on_path).resolve().parent)
        for pattern in VERSIONED_FOLDERS:
            folders += map(Path, sorted(glob(pattern), reverse=True))
        where = "on PATH or in the usual places"
    found: dict[int, Path] = {}
    for folder in dict.fromkeys(folders):
        if (major := _major_version(folder)) >= OLDEST_MAJOR:
            found.setdefault(major, folder)
    if not found:
        raise ConfigurationError(
            f"The server programs of PostgreSQL {OLDEST_MAJOR} or newer (initdb, postgres, pg_ctl) "
            f"are not {where}. {HOW_TO_INSTALL}"
        )
    return found


def _major_version(folder: Path) -> int:
    """0 if the folder holds no working server."""
    if not all(os.access(folder / name, os.X_OK) for name in ("initdb", "postgres", "pg_ctl")):
        return 0
    answer = subprocess.run([folder / "postgres", "--version"], capture_output=True, text=True)
    match = re.search(r"\(PostgreSQL\) (\d+)", answer.stdout)
    return int(match[1]) if match else 0


class LocalPostgres:
    """A server that keeps its data in `folder` and listens on a private unix socket.

        with LocalPostgres(".durable") as server:
            app = Durable(server.url)

    The data and the URL outlive a stop. Processes that start the same folder share one server, and
    the last to stop it ends it. Under root it runs as `postgres` or `nobody`, who must be able to
    reach the folder. `port` also opens it on 127.0.0.1, to any local user and with no password.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        settings: Mapping[str, str] | None = None,
        port: int | None = None,
    ) -> None:
        self.folder = Path(folder).expanduser().resolve()
        self.settings = dict(settings or {})
        self.port = port
        self.log_file = self.folder / "postgres.log"
        # A socket's path holds about 100 bytes, so it can live neither in `folder` nor in TMPDIR.
        digest = hashlib.sha256(os.fsencode(self.folder)).hexdigest()[:16]
        self.socket_folder = Path("/tmp", f"durable-pg-{os.geteuid()}-{digest}")
        self._data = self.folder / "data"
        self._programs = Path()
        self._account: pwd.struct_passwd | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._membership: IO[str] | None = None
        self._primary: LocalPostgres | None = None  # to copy the data from

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    @property
    def url(self) -> str:
        """The `postgres` database, as libpq and SQLAlchemy both read it."""
        return self.url_for("postgres")

    def url_for(self, database: str) -> str:
        address = f"host={self.socket_folder}&port={self._socket_port}"
        return f"postgresql://{SUPERUSER}@/{quote(database, safe='')}?{address}"

    @property
    def pid(self) -> int:
        """The running server's main process."""
        return int(self._pid_file()[0])

    def start(self) -> Self:
        """Return once the server accepts connections, creating its data first if there is none."""
        if self._membership is not None:
            if self._is_listening():
                return self
            self.stop()
        try:
            self._account = self._choose_account()
            self._programs = self._choose_programs()
            self._make_folder()
            with self._turn():
                self._join()
        except OSError as error:
            raise ConfigurationError(
                f"Cannot run PostgreSQL in {self.folder}: {error}. Choose a folder of your own."
            ) from error
        return self

    def stop(self, mode: Literal["fast", "immediate"] = "fast") -> None:
        """End the server, unless others share it. "immediate" ends it as a crash would."""
        if mode not in ("fast", "immediate"):
            raise ValueError(f"mode must be 'fast' or 'immediate', not {mode!r}")
        membership, self._membership = self._membership, None
        if membership is None:
            return
        with self._turn(), membership:
            if _is_alone(membership):
                self._shut_down(mode)
            fcntl.flock(membership, fcntl.LOCK_UN)  # A forked child would keep it past the close.

    def start_as_standby(self, primary: "LocalPostgres") -> Self:
        """Start as a streaming copy of `primary`, in a folder that has no data yet."""
        if self._data.exists():
            raise ConfigurationError(
                f"{self._data} holds data already: delete it, or give the standby another folder"
            )
        self._primary = primary
        try:
            return self.start()
        finally:
            self._primary = None

    def create_database(self, name: str, template: str | None = None) -> str:
        """Create a database, as a copy of `template` if given, and return its URL."""
        statement = sql.SQL("CREATE DATABASE {} TEMPLATE {}")
        self._execute(statement.format(*map(sql.Identifier, (name, template or "template1"))))
        return self.url_for(name)

    def drop_database(self, name: str) -> None:
        """Drop a database if it exists, ending its connections."""
        statement = sql.SQL("DROP DATABASE IF EXISTS {} WITH (FORCE)")
        self._execute(statement.format(sql.Identifier(name)))

    def _execute(self, statement: sql.Composed) -> None:
        with psycopg.connect(self.url, autocommit=True) as conn:
            conn.execute(statement)

    @property
    def _socket_port(self) -> int:
        return self.port or 5432

    def _choose_account(self) -> pwd.struct_passwd | None:
        """Whom to run the server as, since PostgreSQL refuses root. None is the current user."""
        if os.geteuid() != 0:
            return None
        if self._data.exists() and (owner := self._data.stat().st_uid) != 0:
            with suppress(KeyError):
                return pwd.getpwuid(owner)
        for name in ("postgres", "nobody"):
            with suppress(KeyError):
                return pwd.getpwnam(name)
        raise ConfigurationError(
            "PostgreSQL refuses to run as root, and there is no user `postgres` or `nobody` to run "
            "it as. Run this as an ordinary user."
        )

    def _choose_programs(self) -> Path:
        installed = find_programs()
        programs = next(iter(installed.values()))
        if (version_file := self._data / "PG_VERSION").exists():
            kept = version_file.read_text().strip()
            if not kept.isdigit() or int(kept) not in installed:
                raise ConfigurationError(
                    f"{self._data} holds data of PostgreSQL {kept}, but the programs found are "
                    f"version {', '.join(map(str, installed))}. Set DURABLE_PG_BIN to the programs "
                    f"of version {kept}, or delete that folder to start afresh."
                )
            programs = installed[int(kept)]
        self._require_reach(
            programs / "postgres", "Set DURABLE_PG_BIN to a copy that every user can read"
        )
        return programs

    def _make_folder(self) -> None:
        advice = "Choose a folder that every user can reach, such as one directly under /var/tmp"
        self._require_reach(next(p for p in self.folder.parents if p.exists()), advice)
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._turn():
            if not self._can_reach(self.folder) and not any(self.folder.iterdir()):
                self._hand_over(self.folder)  # As mkdtemp makes it: private, and meant for us.
        self._require_reach(self.folder, advice)

    def _can_reach(self, path: Path) -> bool:
        return self._account is None or self._run("test", "-x", path).returncode == 0

    def _require_reach(self, path: Path, advice: str) -> None:
        if self._account and not self._can_reach(path):
            raise ConfigurationError(
                f"PostgreSQL refuses to run as root, so it runs as `{self._account.pw_name}`, who "
                f"cannot reach {path}. {advice}, or run this as an ordinary user."
            )

    def _hand_over(self, path: Path) -> None:
        if self._account:
            os.chown(path, self._account.pw_uid, self._account.pw_gid, follow_symlinks=False)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Let one process at a time start or stop this folder's server."""
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)

    def _join(self) -> None:
        # Each user holds a shared lock on this file, which the system releases if the user dies.
        membership = (self.folder / "users.lock").open("a+")
        wanted = json.dumps({"port": self.port, "settings": self.settings}, sort_keys=True)
        try:
            if _is_alone(membership) or not self._is_listening():
                self._shut_down("fast")  # One left by a killed process may have other settings.
                self._create_data()
                self._launch()
                membership.truncate(0)
                print(wanted, file=membership, flush=True)
            membership.seek(0)
            if (running := membership.read().strip()) != wanted:
                raise ConfigurationError(
                    f"The server in {self.folder} is in use with {running}, not {wanted}. "
                    "Stop its other users, or choose another folder."
                )
            fcntl.flock(membership, fcntl.LOCK_SH)
        except BaseException:
            membership.close()
            raise
        self._membership = membership

    def _create_data(self) -> None:
        if self._data.exists():
            return
        # Renamed when whole, so that an interrupted initdb is never taken for kept data.
        draft = self.folder / "data.initdb"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(mode=0o700)
        self._hand_over(draft)
        program, options = "initdb", ["--encoding=UTF8", "--locale=C", "--auth=trust"]
        if self._primary:
            program = "pg_basebackup"
            options = ["-d", self._primary.url, "--write-recovery-conf", "--checkpoint=fast"]
        options += ["--no-sync", "-U", SUPERUSER, "-D", str(draft)]
        if (answer := self._run(self._programs / program, *options)).returncode != 0:
            raise ConfigurationError(f"{program} failed in {self.folder}:\n{answer.stderr.strip()}")
        draft.rename(self._data)

    def _make_socket_folder(self) -> None:
        with suppress(FileExistsError):
            self.socket_folder.mkdir(mode=0o700)
            self._hand_over(self.socket_folder)
        # The socket asks for no password and its name can be guessed: the folder is the guard.
        found = self.socket_folder.lstat()
        owner = self._account.pw_uid if self._account else os.geteuid()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != owner or found.st_mode & 0o077:
            raise ConfigurationError(
                f"{self.socket_folder} is not a private folder of the server's user. Delete it."
            )

    def _launch(self) -> None:
        self._make_socket_folder()
        settings = self.settings | {
            "listen_addresses": "127.0.0.1" if self.port else "",
            "port": str(self._socket_port),
            "unix_socket_directories": str(self.socket_folder),
        }
        flags = [f"--{name}={value}" for name, value in settings.items()]
        with self.log_file.open("ab") as log:
            log_start = log.tell()
            self._process = subprocess.Popen(
                [self._programs / "postgres", "-D", self._data, *flags],
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C must let clients finish before their server goes.
                **self._process_options(),
            )
        try:
            if not self._becomes_ready(self._process):
                said = self.log_file.read_bytes()[log_start:].decode(errors="replace").strip()
                raise ConfigurationError(f"PostgreSQL did not start in {self.folder}:\n{said}")
        except BaseException:
            self._process.terminate()
            self._shut_down("immediate")
            raise

    def _becomes_ready(self, process: subprocess.Popen[bytes]) -> bool:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(FileNotFoundError):
                lines = self._pid_file()
                if lines[:1] == [str(process.pid)] and lines[7:8] == ["ready"]:
                    return True
            time.sleep(0.01)
        return False

    def _pid_file(self) -> list[str]:
        text = (self._data / "postmaster.pid").read_text(errors="replace")
        return [line.strip() for line in text.splitlines()]

    def _is_listening(self) -> bool:
        """Asks the socket, because after a reboot the pid file may name a stranger's process."""
        for path in self.socket_folder.glob(".s.PGSQL.*"):
            with socket.socket(socket.AF_UNIX) as probe:
                if probe.connect_ex(str(path)) == 0:
                    return True
        return False

    def _shut_down(self, mode: str) -> None:
        if self._is_listening():
            options = (f"--mode={mode}", f"--timeout={PATIENCE_SECONDS}")
            answer = self._run(self._programs / "pg_ctl", "stop", *options, "-D", self._data)
            if self._is_listening():
                raise ConfigurationError(
                    f"PostgreSQL did not stop in {self.folder}:\n{answer.stderr.strip()}"
                )
        if self._process is not None:
            self._process.wait(PATIENCE_SECONDS)
            self._process = None
        shutil.rmtree(self.socket_folder, ignore_errors=True)

    def _run(self, *command: str | Path) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            command, capture_output=True, text=True, errors="replace", **self._process_options()
        )

    def _process_options(self) -> dict[str, Any]:
        # PG* variables describe some other server. Without LC_ALL, macOS's server will not start.
        env = {name: value for name, value in os.environ.items() if not name.startswith("PG")}
        options = {"cwd": "/", "env": env | {"LC_ALL": "C"}, "stdin": subprocess.DEVNULL}
        if account := self._account:
            return options | {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}
        return options


def _is_alone(membership: IO[str]) -> bool:
    try:
        fcntl.flock(membership, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
