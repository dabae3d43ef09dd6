"""Serving the dashboard by itself."""

import re
import secrets
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from waitress import wasyncore
from waitress.server import create_server

from durable.app import Durable
from durable.dashboard.wsgi import LARGEST_FORM, create_dashboard
from durable.db.schemas import GivenSchemas
from durable.errors import ConfigurationError

HOST, PORT = "127.0.0.1", 8321


def serve(
    app: Durable,
    host: str = HOST,
    port: int = PORT,
    token: str | None = None,
    on_listening: Callable[[str], object] | None = None,
    prefix: str = "",
    schemas: GivenSchemas = None,
) -> None:
    """Serve until interrupted. `on_listening` is given the URL once the port is open."""
    with listen(app, host, port, token, prefix, schemas) as url:
        if on_listening:
            on_listening(url)
        threading.Event().wait()


@contextmanager
def listen(
    app: Durable,
    host: str = HOST,
    port: int = PORT,
    token: str | None = None,
    prefix: str = "",
    schemas: GivenSchemas = None,
) -> Iterator[str]:
    """Serve the dashboard in the background for a `with` block, which is given the URL.

    With no `token`, one is made, and the URL holds it. Port 0 picks a free one. `prefix` is the
    path that a proxy serves it under.
    """
    host = host.strip().strip("[]")
    prefix = f"/{prefix.strip().strip('/')}".rstrip("/")
    if not re.fullmatch(r"(/[\w.~-]+)*", prefix, re.ASCII):
        raise ConfigurationError(
            f"the dashboard's prefix must be a path like /ops/durable, not {prefix!r}"
        )
    path = f"{prefix}/"
    if token is None:  # even on loopback, where a proxy would make anyone look like a local user
        token = secrets.token_urlsafe(24)
        path += f"?token={token}"
    site = create_dashboard(app, token=token, schemas=schemas)
    # A wrong URL fails now, and not on the first page. One cell among several may be away.
    if only := app.schemas_or(schemas).only:
        app.home.using(only).checked_pool(None)
    else:
        app.home.connect().close()
    channels: dict[int, Any] = {}
    server: Any = create_server(
        site,
        channels,
        sockets=[_bind(host, port)],
        max_request_body_size=LARGEST_FORM,
        url_prefix=prefix,
    )
    thread = threading.Thread(target=server.run, name="durable-dashboard", daemon=True)
    thread.start()
    try:
        yield f"http://{f'[{host}]' if ':' in host else host}:{server.effective_port}{path}"
    finally:
        server.task_dispatcher.shutdown()
        # The server's thread ends when it has no channel left. It closes none, or the trigger's
        # pipe might be gone before we have written to it.
        left: dict[int, Any] = {}

        def take_channels() -> None:
            left.update(channels)
            channels.clear()

        server.trigger.pull_trigger(take_channels)
        thread.join()
        wasyncore.close_all(left)


def _bind(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise ConfigurationError(
            f"the dashboard cannot listen on {host}, port {port}: {error}. Choose another"
        ) from None
