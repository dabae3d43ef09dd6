"""Finding the primary among several hosts."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from durable.db.liveness import Raw

_LISTS = {"host": "PGHOST", "hostaddr": "PGHOSTADDR", "port": "PGPORT"}
_last_found: dict[tuple[str, ...], int] = {}  # by the lists: where in them the primary was


def connect_to_primary(connect: Callable[..., Raw], params: Mapping[str, Any]) -> Raw | None:
    """None if there is only one host, or the user has asked for another kind of server.

    libpq would take the first host that answers, even a standby. It would also wait for a lost
    one at every connection, so we begin with the host that was the primary last time.
    """
    given = {name: str(params.get(name) or os.environ.get(it, "")) for name, it in _LISTS.items()}
    lists = {name: text.split(",") for name, text in given.items() if "," in text}
    wanted = params.get("target_session_attrs") or os.environ.get("PGTARGETSESSIONATTRS")
    hosts = lists.get("host") or lists.get("hostaddr")
    if not hosts or wanted not in (None, "", "primary", "read-write"):
        return None
    first = _last_found.get(key := tuple(given.values()), 0)
    in_turn = {name: ",".join(each[first:] + each[:first]) for name, each in lists.items()}
    # Not "read-write", which would refuse a role that may only read.
    raw = connect(**{**params, **in_turn, "target_session_attrs": wanted or "primary"})
    for n, (host, port) in enumerate(zip(hosts, lists.get("port", [""] * len(hosts)), strict=True)):
        if host == raw.info.host and port in ("", str(raw.info.port)):
            _last_found[key] = n
    return raw
