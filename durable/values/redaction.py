"""Masking secrets that a handler has unwrapped, where an error or a log line quotes them."""

import base64
import html
import json
import logging
import re
import string
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from urllib.parse import quote, quote_plus

from durable.values.encoding import secrets
from durable.values.encoding.keys import CURRENT_KEYS
from durable.values.encoding.secrets import MASK, SEEN, Seen

_SHORTEST = 4  # a shorter one turns up by chance, and masking it there would give it away
# PostgreSQL, SQLAlchemy and `reprlib` cut long values short, so any part this long is masked.
_PIECE = 8
_MOST_PIECES = 2048  # from each end of a spelling, which is what a cut leaves of a large one
# pydantic quotes its input, which has yet to become a secret and may be cut in the middle.
_QUOTED_INPUT = re.compile(r"(?<=input_value=).{1,200}?(?=, input_type=)", re.DOTALL)
_LOWER_CASE = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)  # it moves nothing
_RECORD_FIELDS = {*vars(logging.makeLogRecord({})), "execution_id", "task", "attempt"}

_ESCAPES: list[Callable[[str], str]] = [
    lambda text: repr(text)[1:-1],
    lambda text: repr(f'"{text}')[2:-1],  # beside a double quote, a single one is escaped
    lambda text: ascii(text)[1:-1],
    lambda text: repr(_bytes(text))[2:-1],
    lambda text: json.dumps(text)[1:-1],
    lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
    lambda text: text.replace("'", "''"),
    lambda text: quote(_bytes(text)),
    lambda text: quote(_bytes(text), safe=""),
    lambda text: quote_plus(_bytes(text)),
    html.escape,
]


def redacted(text: str, stored: str = "") -> str:
    """Without the current run's secrets, or those in the `stored` value."""
    seen = SEEN.get()
    if (seen is None and not stored) or not CURRENT_KEYS.get().fernets():
        return text
    text = _masked(text, [seen or Seen(), Seen.fromkeys(secrets.decrypted_in(stored))])
    return _QUOTED_INPUT.sub(MASK, text)


def _masked(text: str, runs: Iterable[dict[bytes, set[str] | None]]) -> str:
    folded, spans = text.translate(_LOWER_CASE), []
    for seen in runs:
        for secret, pieces in seen.copy().items():
            if pieces is None:
                pieces = seen[secret] = {*_pieces(secret)}
            for piece in pieces:
                at = -1
                while (at := folded.find(piece, at + 1)) >= 0:
                    spans.append((at, at + len(piece)))
    parts: list[str] = []
    done = 0
    for start, end in sorted(spans):
        if start > done or not parts:
            parts += [text[done:start], MASK]
        done = max(done, end)
    return "".join(parts) + text[done:]


def _pieces(secret: bytes) -> Iterator[str]:
    for spelling in {each.translate(_LOWER_CASE) for each in _spellings(secret)}:
        if len(spelling) >= _SHORTEST:
            yield spelling
        starts = range(len(spelling) - _PIECE + 1)
        yield from (
            spelling[n : n + _PIECE] for n in (*starts[:_MOST_PIECES], *starts[-_MOST_PIECES:])
        )
        for size in range(_SHORTEST, min(_PIECE, len(spelling))):  # where a cut has left less
            yield from (f"{spelling[:size]}{gap}..." for gap in ("", " "))
            yield from (f"...{gap}{spelling[-size:]}" for gap in ("", " "))


def _spellings(secret: bytes) -> set[str]:
    if len(secret) < _SHORTEST:
        return set()
    found = {repr(secret)[2:-1], quote(secret), quote(secret, safe=""), quote_plus(secret)}
    with suppress(UnicodeError):
        found = {secret.decode(errors="surrogatepass")}
    for _ in range(2 if len(secret) < 2 * _MOST_PIECES else 1):  # twice, as in the repr of JSON
        found |= {escape(text) for text in found for escape in _ESCAPES}
    for before in range(3):  # its base64 depends on where it starts, as in "user:password"
        whole = bytes(before) + secret
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            found.add(encode(whole).decode()[(before * 4 + 2) // 3 : len(whole) * 4 // 3])
    return found | {secret.hex()}


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _redacted_for_a_log(text: str) -> str:
    # A thread that a handler has started has no run, so it may quote the secrets of any.
    return _masked(text, secrets.seen_by_all()) if SEEN.get() is None else redacted(text)


def redact_record(record: logging.LogRecord) -> bool:
    """A logging filter. An exception that quotes a secret is replaced by its masked traceback."""
    with suppress(Exception):  # printing an argument may raise anything
        if secrets.seen_by_all() or (SEEN.get() is not None and CURRENT_KEYS.get().fernets()):
            _redact(record)
    return True


def _redact(record: logging.LogRecord) -> None:
    try:
        whole = record.getMessage()
    except Exception:  # logging would report the malformed call, with its arguments
        whole = f"{record.msg!r} % {record.args!r}"
    if (message := _redacted_for_a_log(whole)) != whole:
        record.msg, record.args = message, ()
    if record.exc_info:
        trace = "".join(traceback.format_exception(*record.exc_info)).rstrip()
        if (masked := _redacted_for_a_log(trace)) != trace:
            record.msg, record.args, record.exc_info = f"{message}\n{masked}", (), None
    for name in vars(record).keys() - _RECORD_FIELDS:  # given as `extra=`
        if (masked := _redacted_for_a_log(shown := str(getattr(record, name)))) != shown:
            setattr(record, name, masked)
