"""A PgBouncer in transaction mode, on a private socket."""

import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import PGconn, Ping

from durable.errors import ConfigurationError

PROGRAM = shutil.which("pgbouncer") or shutil.which("/usr/sbin/pgbouncer")
CONFIG = """
[databases]
* = host={host} port={port} user={user}

[pgbouncer]
unix_socket_dir = {folder}
auth_type = any
pool_mode = transaction
default_pool_size = {pool_size}
log_connections = 0
log_disconnections = 0
"""


@contextmanager
def pgbouncer(url: str, pool_size: int) -> Iterator[str]:
    """The URL that leads through it to this database of a `LocalPostgres`."""
    if PROGRAM is None:
        raise ConfigurationError("This needs PgBouncer: apt-get install pgbouncer")
    server = conninfo_to_dict(url)
    # The server's own user: PgBouncer refuses root, and nobody else can reach that socket.
    owner = Path(str(server["host"])).stat().st_uid
    with tempfile.TemporaryDirectory(prefix="durable-bouncer-", dir="/tmp") as folder:
        os.chown(folder, owner, -1)
        config = Path(folder, "pgbouncer.ini")
        config.write_text(CONFIG.format(**server, folder=folder, pool_size=pool_size))
        config.chmod(0o644)
        bounced = f"postgresql://{server['user']}@/{server['dbname']}?host={folder}&port=6432"
        with subprocess.Popen([PROGRAM, config], user=owner) as process:
            try:
                # Its socket exists a moment before it listens there.
                while PGconn.ping(bounced.encode()) != Ping.OK:
                    if process.poll() is not None:
                        raise ConfigurationError("PgBouncer did not start")
                    time.sleep(0.01)
                yield bounced
            finally:
                process.terminate()
