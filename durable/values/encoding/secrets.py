"""The stored form of `SecretStr` and `SecretBytes`: a tag around a Fernet token."""

import json
import re
from contextlib import suppress
from contextvars import ContextVar
from typing import Any
from weakref import WeakValueDictionary

from pydantic import SecretBytes, SecretStr

from durable.values.encoding.keys import CURRENT_KEYS, KEYS_VARIABLE, Keys
from durable.values.encoding.scalars import Unstorable

TAG = "$durable"
MASK = "**********"
KINDS = {"SecretStr", "SecretBytes"}
# The prefix finds a token in any stored text, however it is nested. A user's text may have it too.
PREFIX = "durable-secret:"
_SEALED = re.compile(rf"{PREFIX}(gAAAA[\w=-]{{95,}})", re.ASCII)  # no Fernet token is shorter
_PREFIXED = re.compile(rf"{PREFIX}[\w=-]+", re.ASCII)


class Seen(dict[bytes, set[str] | None]):
    """The secrets that a run has read or stored, each with the text to mask once that is known."""


SEEN: ContextVar[Seen | None] = ContextVar("durable_secrets_seen", default=None)
_seen_by_runs: WeakValueDictionary[int, Seen] = WeakValueDictionary()
MASKING = Keys([])
"""While it is in use, a secret is read as `Masked`."""


class KeyNeeded(Unstorable):
    """The value is sound, and this process lacks the key for it."""


class Masked:
    """A secret that has been read only to be shown."""

    def __init__(self, kind: str, sealed: str) -> None:
        self.kind, self.sealed = kind, sealed

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Masked) and other.sealed == self.sealed

    def __hash__(self) -> int:
        return hash(self.sealed)

    def __str__(self) -> str:
        return MASK

    def __repr__(self) -> str:
        return f"{self.kind}({MASK!r})"


Secret = SecretStr | SecretBytes | Masked


def seal(secret: Secret) -> Masked:
    if isinstance(secret, Masked):
        return secret
    kind, value = type(secret).__name__, secret.get_secret_value()
    if not isinstance(value, str if type(secret) is SecretStr else bytes):
        raise Unstorable(f"is a {kind} that holds a {type(value).__name__}. Convert it first")
    clear = value.encode(errors="surrogatepass") if isinstance(value, str) else value
    _note(clear)
    if (sealed := encrypt(clear)) is None:
        raise KeyNeeded(
            f"is a {kind}, and there is no key to encrypt it with. "
            f"Give the app secret_keys=, or set {KEYS_VARIABLE}"
        )
    return Masked(kind, sealed)


def unseal(masked: Masked) -> Secret:
    if CURRENT_KEYS.get() is MASKING:
        return masked
    _note(clear := decrypt(masked.sealed))
    if masked.kind == "SecretBytes":
        return SecretBytes(clear)
    return SecretStr(clear.decode(errors="surrogatepass"))


def watch() -> None:
    """Note the secrets that this context meets from now on. The members of a batch share one."""
    if SEEN.get() is None:
        SEEN.set(Seen())


def _note(clear: bytes) -> None:
    if (seen := SEEN.get()) is not None:
        seen.setdefault(clear, None)
        _seen_by_runs[id(seen)] = seen


def seen_by_all() -> list[Seen]:
    """Of each run in this process that has met a secret."""
    return [seen for ref in _seen_by_runs.valuerefs() if (seen := ref())]


def held_in(text: str) -> list[str]:
    """The sealed secrets of a stored value. A user's string is none, whatever it says."""
    found: list[str] = []

    def look_at(part: dict[str, Any]) -> dict[str, Any]:
        if part.get(TAG) in tuple(KINDS) and is_sealed(part.get("value")):
            found.append(part["value"])
        elif part.keys() >= {"error", "class", "args", "attributes"}:  # a step's permanent error
            with suppress(LookupError, TypeError, AttributeError):
                for inner in (
                    each["json"] for each in (*part["args"], *part["attributes"].values())
                ):
                    found.extend([inner] if is_sealed(inner) else held_in(inner))
        return part

    if _SEALED.search(text):
        with suppress(ValueError, RecursionError):  # only JSON from SQL can be so deep
            json.loads(text, object_hook=look_at, parse_int=str)
    return found


def decrypted_in(text: str) -> list[bytes]:
    keys = CURRENT_KEYS.get()
    return [clear for token in _SEALED.findall(text) if (clear := keys.decrypt(token))]


def is_sealed(text: object) -> bool:
    return type(text) is str and _SEALED.fullmatch(text) is not None


def encrypt(clear: bytes) -> str | None:
    """None if there is no key."""
    token = CURRENT_KEYS.get().encrypt(clear)
    return token and PREFIX + token


def decrypt(sealed: str) -> bytes:
    keys = CURRENT_KEYS.get()
    if (clear := keys.decrypt(sealed.removeprefix(PREFIX))) is None:
        why = "none of its keys fits" if keys.fernets() else "it has no key"
        raise KeyNeeded(
            f"holds a secret that this process cannot decrypt, as {why}. "
            f"Add the key that encrypted it to secret_keys= or {KEYS_VARIABLE}"
        )
    return clear


def comparable(text: str) -> str:
    """Equal for equal values, though each token differs. It holds them bare, so never store it."""
    if PREFIX not in text:
        return text
    keys = CURRENT_KEYS.get()

    def bare(found: re.Match[str]) -> str:
        clear = keys.decrypt(found[1])
        return found[0] if clear is None else PREFIX + clear.hex()

    return _SEALED.sub(bare, text)


def same_text(one: str | None, other: str | None) -> bool:
    return one == other or bool(one and other and comparable(one) == comparable(other))


def without_secrets(text: str) -> str:
    """For a digest that is stored, as a short secret could be guessed from its hash."""
    # Open executions hold digests, so what this leaves out must stay the same in every release.
    return _PREFIXED.sub(PREFIX, text) if PREFIX in text else text


def rotated(text: str, keys: Keys) -> tuple[str, set[str]]:
    """The text with its secrets under the first key, and whatever in it no key fits."""
    unfit = set()

    def renewed(found: re.Match[str]) -> str:
        if keys.decrypt(found[1], first_only=True) is not None:
            return found[0]
        if (clear := keys.decrypt(found[1])) is None:
            unfit.add(found[0])
            return found[0]
        return f"{PREFIX}{keys.encrypt(clear)}"

    return _SEALED.sub(renewed, text), unfit
