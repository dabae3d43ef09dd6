"""Random edits to nested classes, deployed and rolled back under one stored value.

A ledger has the last value of each field, by an identity that outlasts renames. Every release that
can read the value must find what the ledger has.
"""

import itertools
import os
import random
from collections import Counter
from copy import deepcopy
from decimal import Decimal
from typing import Annotated, Any, NamedTuple

import pytest

from durable import InvalidValue, Was
from durable.values.codec import codec_for
from durable.values.encoding.renames import EXCUSES, NO_EXCUSES
from durable.values.states import StateCodec
from tests.values.classes import KINDS, as_dataclass, as_standard_typed_dict, get, put

SEEDS = range(int(os.environ.get("VALUE_SEEDS", 80)) // 3)
LEVELS = 3  # each class holds the next: by a field, and then by a dict's key


class Spec(NamedTuple):
    """A field. The one whose identity is "inner" holds the next class."""

    name: str
    hint: Any = int
    was: tuple[str | None, ...] = ()


class Release:
    def __init__(self, kinds, levels, edits=()):
        self.kinds, self.levels, self.edits, self.classes = kinds, levels, edits, []
        for depth in reversed(range(LEVELS)):
            fields = {}
            for identity, (name, hint, was) in levels[depth].items():
                default = hint(0)
                if identity == "inner":
                    inner = self.classes[0]
                    hint, default = (dict[str, inner], {}) if depth else (inner | None, None)
                fields[name] = Annotated[hint, *map(Was, was)] if was else hint, default
            self.classes.insert(0, kinds[depth](f"Level{depth}", **fields))

    def without_was(self):
        levels = [{key: it._replace(was=()) for key, it in one.items()} for one in self.levels]
        return Release(self.kinds, levels, self.edits)

    def build(self, ledger, depth=0):
        fields = {}
        for identity, spec in self.levels[depth].items():
            if identity == "inner":
                inner = self.build(ledger, depth + 1)
                fields[spec.name] = {"key": inner} if depth else inner
            else:
                fields[spec.name] = spec.hint(ledger.setdefault(identity, 0))
        return self.classes[depth](**fields)

    def fields(self, value):
        """Each with the object that holds it."""
        for depth, level in enumerate(self.levels):
            yield from ((value, key, spec) for key, spec in level.items() if key != "inner")
            if "inner" in level:
                value = get(value, level["inner"].name)
                assert value, "a whole object was taken for its default"
                value = value["key"] if depth else value


class History:
    def __init__(self, seed, is_state, reached):
        self.random, self.is_state, self.reached = random.Random(seed), is_state, reached
        self.numbers = itertools.count(1)
        mix = self.random.choice([KINDS[:3], KINDS[:3], [as_dataclass, as_standard_typed_dict]])
        kinds = self.random.choices(mix, k=LEVELS)
        levels = [{n: Spec(f"f{n}") for n in itertools.islice(self.numbers, 2)} for _ in kinds]
        self.ledger = {identity: next(self.numbers) for level in levels for identity in level}
        for level in levels[:-1]:
            level["inner"] = Spec("inner")
        self.releases = [first := Release(kinds, levels)]
        self.text = (
            codec_for(first.classes[0]).store(first.build(self.ledger), "it", classes=is_state).text
        )
        self.at = 0

    def edited(self):
        """The next release, with every edit declared."""
        last = self.releases[self.at]
        levels, edits, touched = deepcopy(last.levels), set(), set()
        # Without pydantic's help, nothing converts a value.
        may_retype = as_standard_typed_dict not in last.kinds
        for _ in range(self.random.randint(1, 3)):
            level, number = self.random.choice(levels), next(self.numbers)
            identity = self.random.choice([*level] or [None])
            edit = self.random.choice(["add", "drop", "rename", "retype"]) if identity else "add"
            if edit == "add":
                level[identity := number] = Spec(f"f{number}", was=(None,))
            elif identity in touched:
                continue
            elif edit == "rename":
                spec = level[identity]
                level[identity] = Spec(f"f{number}", spec.hint, (spec.name, *spec.was))
            elif edit == "drop" and identity != "inner":
                del level[identity]
            elif edit == "retype" and identity != "inner" and may_retype:
                level[identity] = level[identity]._replace(hint=Decimal)
            else:
                continue
            edits.add(edit)
            touched.add(identity)
        return Release(last.kinds, levels, edits)

    def run(self, release):
        """False if it is blocked."""
        cls = release.classes[0]
        try:
            state = StateCodec(cls).open(self.text) if self.is_state else None
            self.text, value = state.found if state else codec_for(cls).load(self.text)
        except InvalidValue as error:
            if "Was(" not in str(error):
                raise
            return False
        for owner, identity, spec in release.fields(value):
            assert (get(owner, spec.name) or 0) == self.ledger.get(identity, 0), spec.name
        if state:
            how = self.random.choice(["in place", "copied", "rebuilt"])
            self.reached[how] += bool(state.kept)
            if how != "in place":
                value = deepcopy(value) if how == "copied" else release.build(self.ledger)
            for owner, identity, spec in release.fields(value):
                self.ledger[identity] = next(self.numbers)
                put(owner, spec.name, self.ledger[identity])
            self.text = state.store(value)
        return True

    def move(self):
        if self.at and self.random.random() < 0.4:
            has_renamed = "rename" in self.releases[self.at].edits
            is_read = self.run(self.releases[self.at - 1])
            assert is_read or has_renamed or not self.is_state
            self.reached["rolled back" if is_read else "rollback blocked"] += 1
            self.at -= is_read
            return
        if self.at + 1 == len(self.releases):
            self.releases.append(self.edited())
        release = self.releases[self.at + 1]
        if self.random.random() < 0.5:
            is_read = self.run(release.without_was())
            self.reached["undeclared" if is_read else "deploy blocked"] += 1
        assert self.run(release)
        self.reached.update(release.edits)
        self.at += 1


@pytest.mark.parametrize("role", ["state", "payload"])
def test_nothing_is_lost_and_no_rename_is_taken_for_a_default(role, request):
    token = EXCUSES.set(NO_EXCUSES)  # as in a run
    request.addfinalizer(lambda: EXCUSES.reset(token))
    reached = Counter()
    for seed in SEEDS:
        history = History(seed, role == "state", reached)
        try:
            for _ in range(8):
                history.move()
        except Exception as error:
            error.add_note(f"seed {seed}: {history.text}")
            raise

    paths = ["add", "drop", "rename", "retype", "undeclared", "deploy blocked"]
    paths += ["rolled back", "rollback blocked"]
    paths += ["in place", "copied", "rebuilt"] if role == "state" else []
    assert [path for path in paths if reached[path] < 3] == []
