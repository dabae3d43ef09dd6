"""Masking secrets that a handler has unwrapped, where an error or a log line quotes them."""

import json
import logging
import re
import traceback
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import quote, quote_plus

from durable.values.encoding.keys import CURRENT_KEYS
from durable.values.encoding.secrets import MASK, SEEN

_SHORTEST = 4  # a shorter one turns up by chance, and masking it there would give it away
# pydantic quotes its input, which has yet to become a secret and may be cut in the middle.
_QUOTED_INPUT = re.compile(r"(?<=input_value=).{1,200}?(?=, input_type=)", re.DOTALL)


def _is_wanted() -> bool:
    return SEEN.get() is not None and bool(CURRENT_KEYS.get().fernets())


def redacted(text: str) -> str:
    """It changes nothing outside a run, or in an app that has no keys."""
    if not _is_wanted():
        return text
    spellings = {each for secret in tuple(SEEN.get() or ()) for each in _spellings(secret)}
    for spelling in sorted(spellings, key=len, reverse=True):
        text = text.replace(spelling, MASK)
    return _QUOTED_INPUT.sub(MASK, text)


def _spellings(secret: bytes) -> Iterator[str]:
    if len(secret) < _SHORTEST:
        return
    yield from (repr(secret)[2:-1], quote(secret), quote(secret, safe=""), quote_plus(secret))
    with suppress(UnicodeError):
        text = secret.decode(errors="surrogatepass")
        yield from (text, repr(text)[1:-1], json.dumps(text)[1:-1])
        yield json.dumps(text, ensure_ascii=False)[1:-1]


def redact_record(record: logging.LogRecord) -> bool:
    """A logging filter. An exception that quotes a secret is replaced by its masked traceback."""
    if not _is_wanted():
        return True
    with suppress(Exception):  # a handler reports a malformed call
        whole = record.getMessage()
        if (message := redacted(whole)) != whole:
            record.msg, record.args = message, ()
        if record.exc_info:
            trace = "".join(traceback.format_exception(*record.exc_info)).rstrip()
            if (masked := redacted(trace)) != trace:
                record.msg, record.args, record.exc_info = f"{message}\n{masked}", (), None
    return True
