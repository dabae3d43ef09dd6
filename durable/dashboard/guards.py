"""Who may see the dashboard, and which requests may change anything."""

import hmac
from collections.abc import Callable
from urllib.parse import quote, unquote, urlencode

from flask import Request, request
from werkzeug import Response
from werkzeug.datastructures import WWWAuthenticate
from werkzeug.exceptions import Forbidden, Unauthorized
from werkzeug.utils import redirect

from durable.errors import ConfigurationError, UsageError

Authorize = Callable[[Request], bool | Response | None]
"""True lets the request in. A response, such as a redirect to a login page, is sent instead."""

ROOT = "durable.root"  # in the environment: SCRIPT_NAME, before a cell was added to it
_SHORTEST_TOKEN = 16

# Users' text is escaped; were some to slip through, it could still run and fetch nothing.
POLICY = (
    "default-src 'none'; style-src {style}; script-src 'self'; connect-src 'self'; img-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_HEADERS = {
    "Content-Security-Policy": POLICY.format(style="'self'"),
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class TokenGuard:
    """Takes the token as a password, as a bearer token, or in a link, which signs a browser in."""

    def __init__(self, token: str) -> None:
        if not isinstance(token, str) or len(token.strip()) < _SHORTEST_TOKEN:
            raise ConfigurationError(
                f"the dashboard's token must be a string of at least {_SHORTEST_TOKEN} characters: "
                "make one with `openssl rand -hex 16`"
            )
        self._token = token.strip()
        # Cookies take no notice of ports, so each token has a cookie of its own.
        self._cookie, self._pass = f"durable-{self._derived('name')[:8]}", self._derived("cookie")

    def __call__(self) -> Response | None:
        password = request.authorization.password if request.authorization else None
        if _is_same(request.args.get("token"), self._token) and request.method == "GET":
            return self._sign_in() if "text/html" in request.headers.get("Accept", "") else None
        if _is_same(_bearer_token() or password, self._token):
            return None
        if _is_same(request.cookies.get(self._cookie), self._pass):
            return None
        raise Unauthorized(
            "Open the link that the dashboard printed when it started. Or sign in with any user "
            "name, and the dashboard's token as the password.",
            www_authenticate=WWWAuthenticate("basic", {"realm": "durable dashboard"}),
        )

    def _derived(self, purpose: str) -> str:
        return hmac.new(self._token.encode(), purpose.encode(), "sha256").hexdigest()

    def _sign_in(self) -> Response:
        """The redirect takes the token out of the address bar."""
        query = urlencode([pair for pair in request.args.items(multi=True) if pair[0] != "token"])
        page = quote(request.script_root + (request.path if request.endpoint else "/"))
        response = redirect(f"{page}?{query}" if query else page, 303)
        response.set_cookie(
            self._cookie,
            self._pass,
            path=unquote(root_path()) or "/",
            secure=request.is_secure,
            httponly=True,
            samesite="Lax",
        )
        return response


def root_path() -> str:
    """The dashboard's own prefix, quoted and with no slash at its end."""
    root = str(request.environ.get(ROOT, request.environ.get("SCRIPT_NAME", "")))
    return quote(root.rstrip("/"), encoding="latin-1")


def _is_same(given: str | None, expected: str) -> bool:
    return hmac.compare_digest((given or "").strip().encode(), expected.encode())


def _bearer_token() -> str | None:
    # Not `request.authorization`, which takes a token with "=" inside it for parameters.
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return token if scheme.lower() == "bearer" else None


def authorize_guard(authorize: Authorize) -> Callable[[], Response | None]:
    if not callable(authorize):
        raise ConfigurationError("authorize= takes a function of the request that returns a bool")

    def require_authorization() -> Response | None:
        verdict = authorize(request)
        if isinstance(verdict, Response):
            return verdict
        if not verdict:
            raise Forbidden("You are not allowed to do this.")
        # A coroutine, an uncalled method or another framework's redirect is truthy too.
        if verdict is not True:
            raise UsageError(f"authorize returned a {type(verdict).__name__}: return a bool")
        return None

    return require_authorization


def require_same_origin() -> None:
    """A browser says where a request comes from, in headers that no page can set."""
    if request.method in ("GET", "HEAD", "OPTIONS"):
        return
    if site := request.headers.get("Sec-Fetch-Site"):
        is_ours = site == "same-origin"
    elif request.origin:  # over plain HTTP, browsers send only this
        is_ours = request.origin.partition("://")[2].lower() == request.host.lower()
    else:  # a script: no browser adds a bearer token by itself
        is_ours = bool(_bearer_token())
    if not is_ours:
        raise Forbidden(
            "This request did not come from the dashboard's own pages, so nothing was changed. "
            "If a proxy is in front of the dashboard, have it pass the Host header on."
        )


def add_headers(response: Response) -> Response:
    for name, value in _HEADERS.items():
        response.headers.setdefault(name, value)
    return response
