"""`GET /health`: a status, and nothing else."""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

from durable.cli.errors import Failure


@contextmanager
def serving_health(host: str, port: int, is_healthy: Callable[[], bool]) -> Iterator[int]:
    """Yields the port, which the system chooses if 0 is given."""

    class Probe(BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            if self.path.partition("?")[0].rstrip("/") != "/health":
                self.send_error(HTTPStatus.NOT_FOUND)
            else:
                self._reply(HTTPStatus.OK if is_healthy() else HTTPStatus.SERVICE_UNAVAILABLE)

        do_HEAD = do_GET

        def send_error(self, code: int, *_: object, **__: object) -> None:
            self._reply(code)

        def log_message(self, format: str, *args: object) -> None:
            pass

        def _reply(self, code: int) -> None:
            self.send_response_only(code)
            self.send_header("Content-Length", "0")
            self.end_headers()

    class Server(ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        allow_reuse_address = daemon_threads = True

        def handle_error(self, request: object, client_address: object) -> None:
            """A prober that hangs up early is no news."""

    try:
        server = Server((host, port), Probe)
    except (OSError, TypeError) as error:
        raise Failure(
            f"cannot answer health checks on {host} port {port} ({error}): "
            "choose another --health-port or --health-host"
        ) from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
