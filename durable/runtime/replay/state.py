"""An entity's state during one run of a call."""

from collections.abc import Iterator
from contextlib import contextmanager

from durable.errors import UsageError
from durable.services.executions.turns import NewState
from durable.values.codec import PLAIN
from durable.values.encoding.secrets import same_text
from durable.values.states import OpenState

STATE_KEY = "(state)"


def changed_in_a_step(key: str) -> UsageError:
    return UsageError(
        f'step "{key}" changed ctx.state, and a replay would skip that change: '
        "return a value from the step, and change the state in the handler"
    )


class HeldState:
    def __init__(self, state: OpenState, stored: str | None, unsaved: str | None) -> None:
        self.value = state.found.value
        self.unsaved = unsaved  # what its class has filled in, which every replay must find again
        self._open, self._stored = state, stored

    @contextmanager
    def kept_unchanged(self, key: str) -> Iterator[None]:
        before = self._snapshot()
        try:
            yield
        finally:
            if not same_text(self._snapshot(), before):
                raise changed_in_a_step(key)

    def change(self) -> NewState | None:
        """What a completion must write."""
        text = None if self.value is None else self._open.store(self.value)
        return None if same_text(text, self._stored) else NewState(text)

    def _snapshot(self) -> str:
        return PLAIN.store(self.value, "ctx.state", classes=True).text
