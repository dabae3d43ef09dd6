"""An unreliable network between a client and a test's own server."""

import select
import socket
import threading
from contextlib import suppress

import sqlalchemy as sa

# PostgreSQL ends a reply with these bytes when no transaction is open: all is committed.
READY_AND_IDLE = b"Z\x00\x00\x00\x05I"


class Proxy:
    """Listens on 127.0.0.1, and forwards to the server in `url`.

    While it is silent the kernel still acknowledges packets, so no keepalive can notice.
    """

    def __init__(self, url):
        direct = sa.make_url(url)
        host, port = direct.host or direct.query["host"], direct.port or direct.query["port"]
        self._family, self._server = socket.AF_INET, (host, int(port))
        if host.startswith("/"):
            self._family, self._server = socket.AF_UNIX, f"{host}/.s.PGSQL.{port}"
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = direct.set(
            host="127.0.0.1",
            port=self._listener.getsockname()[1],
            query={"sslmode": "disable", "gssencmode": "disable"},
        ).render_as_string(hide_password=False)
        self.replies_lost = 0
        self._links = set()
        self._markers = []
        self._flowing = threading.Event()
        self._flowing.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        _hang_up(self._listener)
        self._listener.close()
        self.cut()
        self.resume()

    def cut(self):
        """Close every connection."""
        for link in list(self._links):
            link.cut()

    def silence(self):
        """Hold all traffic, of new connections too."""
        self._flowing.clear()

    def resume(self):
        """Deliver what was held, however stale."""
        self._flowing.set()

    def strand(self):
        """Silence today's connections for good, as a firewall that forgets them does."""
        for link in list(self._links):
            link.flowing.clear()

    def lose_reply(self, marker):
        """Let the next transaction in which these bytes pass commit, and cut off its reply."""
        self._markers.append(marker)

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        with client, socket.socket(self._family) as server, suppress(OSError):
            for each in (client, server):
                if each.family == socket.AF_INET:
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            server.connect(self._server)
            self._links.add(link := _Link(client, server))
            try:
                self._relay(link)
            finally:
                self._links.discard(link)

    def _relay(self, link):
        routes = {
            link.client.fileno(): (link.client, link.server),
            link.server.fileno(): (link.server, link.client),
        }
        poller = select.poll()
        for descriptor in routes:
            poller.register(descriptor, select.POLLIN)
        is_doomed = False
        while True:
            for descriptor, _ in poller.poll():
                source, target = routes[descriptor]
                data = source.recv(1 << 16)
                self._flowing.wait()
                link.flowing.wait()
                if not data:
                    return
                is_doomed = is_doomed or self._takes_marker(data)
                if is_doomed and source is link.server and data.endswith(READY_AND_IDLE):
                    self.replies_lost += 1
                    return
                target.sendall(data)

    def _takes_marker(self, data):
        for marker in self._markers:
            if marker in data:
                with suppress(ValueError):  # another connection was first
                    self._markers.remove(marker)
                    return True
        return False


class _Link:
    def __init__(self, client, server):
        self.client, self.server = client, server
        self.flowing = threading.Event()
        self.flowing.set()

    def cut(self):
        _hang_up(self.client)
        _hang_up(self.server)
        self.flowing.set()


def _hang_up(sock):
    with suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
