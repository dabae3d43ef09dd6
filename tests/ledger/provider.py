"""A payment provider. As a real one does, it acts once for each idempotency key."""

import threading
from dataclasses import dataclass
from itertools import count


@dataclass
class Effect:
    number: int
    kind: str  # "charge", "refund", or a "tip", which has no compensation
    of: object  # a refund's charge, or else a place in an order's tree
    step: tuple | None  # its execution, generation and key
    is_lost: bool = False  # the database has been restored to a time before it


class Provider:
    def __init__(self):
        self.effects, self.mistakes = {}, []  # by key
        self._numbers, self._lock = count(), threading.Lock()

    def act(self, key, kind, of, step=None):
        with self._lock:
            if key not in self.effects:
                if any(it.is_lost and it.of == of for it in self.all(kind)):
                    self.mistakes.append(f"a restored copy made a {kind} again, under another key")
                self.effects[key] = Effect(next(self._numbers), kind, of, step)
            effect = self.effects[key]
            if (effect.kind, effect.of) != (kind, of):
                self.mistakes.append(f"a {kind} was swallowed, as it had another's key")
            effect.step, effect.is_lost = step, False
            return effect.number

    def all(self, kind):
        return [each for each in self.effects.values() if each.kind == kind]

    def refunds_of(self, charge):
        return sum(refund.of == charge for refund in self.all("refund"))

    def lose_all_but(self, keys):
        for key in self.effects.keys() - keys:
            self.effects[key].is_lost = True

    def write_off_the_lost(self):
        """A restored database cannot answer for what it has not come to again."""
        self.effects = {key: each for key, each in self.effects.items() if not each.is_lost}
