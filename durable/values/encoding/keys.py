"""The keys that encrypt secrets, and whose keys apply in the current context."""

import os
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import TYPE_CHECKING, TypeVar

from pydantic import SecretBytes, SecretStr

from durable.errors import ConfigurationError

if TYPE_CHECKING:
    from cryptography.fernet import Fernet

T = TypeVar("T")
Key = str | bytes | SecretStr | SecretBytes
GivenKeys = Key | Iterable[Key] | None

KEYS_VARIABLE = "DURABLE_SECRET_KEYS"


class Keys:
    """An app's. The first encrypts, and each may decrypt. None stands for DURABLE_SECRET_KEYS."""

    def __init__(self, given: GivenKeys = None, option: str = "secret_keys") -> None:
        self._given = None if given is None else _parse(given, option)

    def fernets(self) -> "list[Fernet]":
        # The variable is read late, as a project may load its .env after it has made its app.
        if self._given is None:
            return _parse_variable(os.environ.get(KEYS_VARIABLE, ""))
        return self._given

    def encrypt(self, clear: bytes) -> str | None:
        """None if there is no key."""
        fernets = self.fernets()
        return fernets[0].encrypt(clear).decode() if fernets else None

    def decrypt(self, token: str, *, first_only: bool = False) -> bytes | None:
        """None if no key fits."""
        if not (fernets := self.fernets()):
            return None
        from cryptography.fernet import InvalidToken, MultiFernet

        try:
            return MultiFernet(fernets[:1] if first_only else fernets).decrypt(token)
        except InvalidToken:
            return None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        token = CURRENT_KEYS.set(self)
        try:
            yield
        finally:
            CURRENT_KEYS.reset(token)

    def for_each(self, items: Iterator[T]) -> Iterator[T]:
        """In use while an item is made, and not while the caller has it."""
        while True:
            with self.in_use():
                try:
                    item = next(items)
                except StopIteration:
                    return
            yield item

    async def for_each_async(self, items: AsyncIterator[T]) -> AsyncIterator[T]:
        while True:
            with self.in_use():
                try:
                    item = await anext(items)
                except StopAsyncIteration:
                    return
            yield item


def _parse(given: Key | Iterable[Key], option: str) -> "list[Fernet]":
    is_one = isinstance(given, Key) or not isinstance(given, Iterable)
    texts = [text for each in ([given] if is_one else given) for text in _split(each, option)]  # type: ignore[union-attr]
    if not texts:
        return []
    try:
        from cryptography.fernet import Fernet
    except ImportError:
        raise ConfigurationError(
            f"{option} needs the cryptography package: pip install cryptography"
        ) from None
    fernets = []
    for number, text in enumerate(texts, 1):
        try:
            fernets.append(Fernet(text))
        except ValueError:
            raise ConfigurationError(
                f"key {number} of {option} is not 32 bytes in base64: make one with "
                "cryptography's Fernet.generate_key(), or with `openssl rand -base64 32`"
            ) from None
    return fernets


def _split(key: object, option: str) -> list[str]:
    if isinstance(key, SecretStr | SecretBytes):
        key = key.get_secret_value()
    if isinstance(key, bytes):
        key = key.decode(errors="replace")
    if not isinstance(key, str):
        raise ConfigurationError(f"{option} takes a list of keys as text, not {type(key).__name__}")
    return key.replace(",", " ").split()


@lru_cache(maxsize=4)
def _parse_variable(text: str) -> "list[Fernet]":
    return _parse(text, KEYS_VARIABLE)


FROM_ENVIRONMENT = Keys()
CURRENT_KEYS = ContextVar("durable_keys", default=FROM_ENVIRONMENT)
