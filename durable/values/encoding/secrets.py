"""The stored form of `SecretStr` and `SecretBytes`: a tag around a Fernet token."""

import re
from contextvars import ContextVar

from pydantic import SecretBytes, SecretStr

from durable.values.encoding.keys import CURRENT_KEYS, KEYS_VARIABLE, Keys
from durable.values.encoding.scalars import Unstorable

MASK = "**********"
KINDS = {"SecretStr", "SecretBytes"}
# The prefix finds a token in any stored text, however it is nested, and tells it from a user's own.
PREFIX = "durable-secret:"
_SEALED = re.compile(rf"{PREFIX}([\w=-]+)", re.ASCII)

SEEN: ContextVar[set[bytes] | None] = ContextVar("durable_secrets_seen", default=None)
"""The secrets that the current run has read or stored."""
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


def _note(clear: bytes) -> None:
    if (seen := SEEN.get()) is not None:
        seen.add(clear)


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
    return _SEALED.sub(PREFIX, text) if PREFIX in text else text


def rotated(text: str, keys: Keys) -> tuple[str, int]:
    """The text with its secrets under the first key, and how many of them no key fits."""
    unreadable = 0

    def renewed(found: re.Match[str]) -> str:
        nonlocal unreadable
        if keys.decrypt(found[1], first_only=True) is not None:
            return found[0]
        if (clear := keys.decrypt(found[1])) is None:
            unreadable += 1
            return found[0]
        return f"{PREFIX}{keys.encrypt(clear)}"

    return _SEALED.sub(renewed, text), unreadable
