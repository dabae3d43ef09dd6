"""What the release of revision 0007 left in flight finishes correctly after `durable migrate`."""

import json
from collections import Counter
from contextlib import closing

import pytest

from durable.testing import Clock, drain
from tests.support.invariants import broken_invariants
from tests.upgrade.billing import Provider, build, go_on, named
from tests.upgrade.saved import FOLDER, restore_and_migrate

OUTCOMES = {
    "pending": "pending: ship",
    "backoff": "backoff: ship",
    "cancelled in backoff": "cancelled",
    "in doubt": "in doubt: ship",
    "flagged in doubt": "cancelled",
    "last try": "cancelled",
    "child in backoff": "child in backoff: ship",
    "child in doubt": "child in doubt: ship",
    "branch in backoff": 2,
    "branch in doubt": 2,
    "mapping": [0, 1, 2, 3, 4],
    "collecting": ["collecting: got 0", "collecting: got 1"],
    "first": 1,
    "turn": 2,
    "in line": 3,
    "timer": 4,
    "withdrawn": "cancelled",
    "holds a permit": "holds a permit: call",
    "awaits a permit 1": "awaits a permit 1: call",
    "awaits a permit 2": "awaits a permit 2: call",
    "streaming": None,
    "tally": 21,
    "blocked": "blocked: ship",
    "redone": "redone: book",
    "refund due": "cancelled",
    "owed": "cancelled",
    "dismissed": "cancelled",
    "secret": ["in a payload", "in a step"],
}
# Each is sent once. These are of executions that were saved, so their keys are already fixed.
SAVED_WORK = [
    *(
        f"{name}: {step}"
        for name in ("pending", "backoff", "in doubt", "child in backoff", "child in doubt")
        for step in ("charge", "ship")
    ),
    *("flagged in doubt: charge", "last try: charge", "branch in backoff: 1", "branch in doubt: 1"),
    *("mapping: item 1", "mapping: item 2", "collecting: item 1", "collecting: got 1"),
    *("turn: pay", "in line: pay", "timer: pay"),
    *("holds a permit: call", "awaits a permit 1: call", "awaits a permit 2: call"),
    *("streaming: second", "tally: book 7", "tally: book 9", "blocked: ship", "redone: book"),
    *("refund of refund due: charge", "refund of owed: charge"),
    *("nightly: 00:00", "report: 00:00", "report: 00:01", "welcome: ada", "welcome: bob"),
]
NEW_WORK = [
    *("refund of flagged in doubt: charge", "refund of last try: charge"),
    *("mapping: item 3", "mapping: item 4", "welcome: eve", "welcome: sam"),
]


@pytest.fixture
def url(empty_url):
    return restore_and_migrate(empty_url, "0007")


def test_work_in_every_state_finishes_under_the_keys_that_it_had(url, engine):
    with closing(build(url, provider := Provider(is_up=True))) as app:
        saved = named(app)
        assert saved["blocked"].is_blocked
        assert (saved["last try"].status, saved["last try"].last_try) == ("pending", True)
        assert saved["flagged in doubt"].stop_status == "cancelled"
        assert saved["tally"].generation == 2
        assert [each.meta["name"] for each in app.list_executions(owed=True)] == ["owed"]

        go_on(app)

        assert {
            name: app.wait_for_result(each, timeout=0)
            if each.status == "completed"
            else each.status
            for name, each in named(app).items()
        } == OUTCOMES
        assert app.list_executions(status=["pending", "waiting", "running"]) == []
        assert app.list_executions(owed=True) == []
        account = app.get_state("account", "ada")
        assert account.paid == ["first: pay", "turn: pay", "in line: pay", "timer: pay"]
        assert account.token.get_secret_value() == "in the state"
        stream = [item.value for item in app.stream(saved["streaming"], timeout="5s")]
        assert stream == ["first from 0", "second from 1"]

        sent = [what for _, what, _ in provider.requests]
        assert Counter(sent) == Counter(SAVED_WORK + NEW_WORK)
        assert sent.index("awaits a permit 1: call") < sent.index("awaits a permit 2: call")
        keys = {what: key for _, what, key in provider.requests}
        given = json.loads((FOLDER / "0007.json").read_text())
        assert {it: keys[it] for it in SAVED_WORK} == {it: given[it] for it in SAVED_WORK}

        provider.requests.clear()
        Clock(app).advance("1d")
        drain(app)
        ticks = sorted(what for _, what, _ in provider.requests)
        assert ticks == ["nightly: 00:00", "report: 00:00"]
        every_key = [*keys.values(), *(key for _, _, key in provider.requests)]
        assert len(set(every_key)) == len(every_key)

    with engine.connect() as conn:
        assert broken_invariants(conn) == {}
