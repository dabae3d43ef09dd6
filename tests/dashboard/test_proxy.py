"""The dashboard behind a real nginx, under a prefix, and over a long history."""

import os
import re
import shutil
import socket
import subprocess
from contextlib import contextmanager
from html import unescape
from urllib.error import HTTPError
from urllib.parse import urljoin, urlsplit
from urllib.request import HTTPCookieProcessor, ProxyHandler, Request, build_opener

import pytest
from werkzeug.test import Client

from durable import Invocation
from durable.dashboard import create_dashboard, listen
from tests.support.barriers import eventually

# nginx rewrites Host. With a slash after the upstream, it strips the prefix too.
CONFIG = """
daemon off; master_process off; pid nginx.pid; events {{}}
http {{
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    server {{
        listen 127.0.0.1:{port};
        location /ops/durable/ {{ proxy_pass http://{upstream}{stripped}; }}
    }}
}}
"""


@contextmanager
def nginx(folder, upstream, stripped):
    if (program := shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("nginx is not installed")
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    (folder / "nginx.conf").write_text(
        CONFIG.format(port=port, upstream=upstream, stripped=stripped)
    )
    with subprocess.Popen([program, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as server:
        try:
            eventually(lambda: (folder / "nginx.pid").exists() or server.poll() is not None)
            assert server.poll() is None
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


@pytest.mark.parametrize("stripped", ["", "/"])
def test_behind_nginx_a_stranger_is_refused_and_an_operator_stays_under_the_prefix(
    app, tmp_path, stripped
):
    handle = app.invoke("fulfil", queue="orders")
    browser = build_opener(ProxyHandler({}), HTTPCookieProcessor())
    browser.addheaders = [("Accept", "text/html"), ("Sec-Fetch-Site", "same-origin")]

    with (
        listen(app, port=0, prefix="ops/durable/") as link,
        nginx(tmp_path, urlsplit(link).netloc, stripped) as front,
    ):
        home = f"{front}/ops/durable/"
        with pytest.raises(HTTPError, match="401") as refusal:
            browser.open(home)
        refusal.value.close()

        with browser.open(f"{home}?{urlsplit(link).query}") as page:
            addresses = set(re.findall(r'(?:href|src)="([^"]+)"', page.read().decode()))
            assert page.url == home
        assert len(addresses) > 10
        for address in addresses:
            with browser.open(urljoin(front, unescape(address))) as page:
                assert page.url.startswith(home)
        with browser.open(Request(f"{home}executions/{handle.id}/cancel", b"reason=no")) as page:
            assert page.url == f"{home}executions/{handle.id}"

    assert app.get_execution(handle).error == "no"


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_paging_through_a_long_history_misses_and_repeats_nothing(app):
    """Past 20,000 rows a filtered page is found another way."""
    rows = [Invocation(n, meta={"rare": n % 300 == 0}) for n in range(21_000)]
    ids = [str(handle.id) for handle in app.invoke_many("mail", rows)]
    client = Client(create_dashboard(app, authorize=lambda request: True))

    def walk(address):
        while address:
            html = client.get(address).text
            yield from re.findall(r'<a class="id" href="/executions/([^"]+)"', html)
            older = re.search(r'rel="next" href="([^"]+)"', html)
            address = older and unescape(older[1])

    assert "21,000 executions" in client.get("/executions?status=pending").text
    assert list(walk("/executions?status=pending")) == ids[::-1]
    assert list(walk("/executions?q=rare%3Dtrue")) == ids[::300][::-1]
