"""Where a run stands in what its execution has stored."""

import re
from collections.abc import Mapping

from durable.models import NOTES, StepKind
from durable.services.steps.save import StoredStep

_RANDOM = re.compile(
    r"[0-9a-f]{8}(-?[0-9a-f]{4})+|[0-9]{9,}|[0-9]\.[0-9]{6,}|[0-9]{2}:[0-9]{2}:[0-9]{2}"
)
_STEM = re.compile(r".+[^0-9A-Za-z]")


class History:
    """The steps that were stored when a run began. `reached` is the run's own, and grows."""

    def __init__(
        self, steps: Mapping[str, StoredStep], backoff_key: str | None, reached: set[str]
    ) -> None:
        self._reached = reached
        self._positions = {k: s.position for k, s in steps.items() if s.kind not in NOTES}
        self._answers = {k: s.position for k, s in steps.items() if s.kind == StepKind.PATCHED}
        in_order = sorted(self._positions, key=self._positions.__getitem__)
        binding = [key for key in in_order if steps[key].binding]
        self._end = self._positions[in_order[-1]] if in_order else -1
        tail = [backoff_key] if backoff_key and backoff_key not in steps else []
        self._keys, self._binding = in_order + tail, binding + tail

    @property
    def has_diverged(self) -> bool:
        """New work may not start here."""
        return bool(self._binding) and self._binding[-1] not in self._reached

    @property
    def goes_further(self) -> bool:
        """The execution had already passed this point."""
        return bool(self._keys) and self._keys[-1] not in self._reached

    @property
    def is_exhausted(self) -> bool:
        return len(self._reached) >= len(self._positions) and self._reached.issuperset(self._keys)

    def passed_over_answers(self) -> list[str]:
        """Answers of `ctx.patched` that no step has followed, and that this code does not ask for.

        New work now takes the execution past their guards the old way. Each is given only once.
        """
        answers, self._answers = self._answers, {}
        return [key for key, at in answers.items() if at >= self._end and key not in self._reached]

    def divergence(self, new: str, stored: str | None = None) -> str:
        """Why step `new` may not run, with the likely cause and the fix."""
        ahead = self._binding
        passed = [index for index, key in enumerate(ahead) if key in self._reached]
        stored, last = stored or ahead[passed[-1] + 1 if passed else 0], ahead[-1]
        further = "" if stored == last else f' and went on to "{last}"'
        return (
            f'its code asks for a new step "{new}" where it had stored "{stored}"{further}. '
            f"{_advice(new, stored)}. To let the new step run all the same, retry the execution"
        )


def _advice(new: str, stored: str) -> str:
    if _RANDOM.search(new) and _RANDOM.search(stored):
        return (
            "The key looks random or holds the time: build it from the payload or a step's result"
        )
    deploy = "restore the key, or put the change behind ctx.patched()"
    stems = [found and found[0] for found in map(_STEM.match, (new, stored))]
    if stems[0] and stems[0] == stems[1]:
        return (
            "If this is a loop over a set, or over rows read outside a step, sort the items and "
            f"read them in a step. If a deploy changed the steps, {deploy}"
        )
    return f"A deploy has probably added, renamed or dropped a step: {deploy}"
