"""Failures are grouped by their cause, and found by their error's text."""

import json
from pathlib import Path

import pytest
from sqlalchemy.orm import Session

from durable import InvalidValue
from durable.services.queries.failures import failure_groups
from durable.testing.factories import ExecutionFactory, saving_to

# As httpx 0.29, requests 2.34, stripe 17.2, psycopg 3.3 and smtplib raised them for two customers,
# against PostgreSQL and mocks on loopback.
REAL = json.loads(Path(__file__).with_name("real_errors.json").read_text("utf-8"))
PAGE = "<html>" + "<p>Our engineers have been told.</p>" * 100
WRITTEN = [
    *([f"Down: HTTP {code} for order {n}" for n in (7, 402, 503)] for code in (402, 503)),
    *([f"Down: the bank said {code}"] for code in (402, 503)),
    *([f"Down: {code}"] for code in (402, 503)),
    *([f"Down: HTTP/1.1 {code}"] for code in (301, 302)),
    *([f"Down: status_code={code}, id={n}" for n in (1, 22)] for code in (302, 307)),
    *([f"Declined: decline code {code}"] for code in ("05", "51")),
    *([f"Returned: {code} on payment A{n}" for n in (1042, 7)] for code in ("R01", "R02")),
    *([f"CalledProcessError: returned non-zero exit status {code}."] for code in (1, 137)),
    *([f"KeyError: '{field}'"] for field in ("amount", "currency")),
    *([f"Http{code}: no"] for code in (404, 500)),
    *([f"Refused: the bank said: '{words}'"] for words in ("no funds", "try later")),
    *(
        [f'Refused: {{"url":"https://bank.example/{n}","code":"{code}"}}' for n in ("a", "b/7")]
        for code in ("requires_authentication", "requires_identification")
    ),
    *([f"Timeout: https://{host}.example/pay"] for host in ("bank", "courier")),
    *(
        [f"APIError: order {n}: {PAGE} (HTTP response code was {code})" for n in (1, 1234567)]
        for code in (403, 503)
    ),
    [f"Short: by {amount} EUR" for amount in ("5", "-0.50", "1,200.00")],
    [f"Late: since {when}" for when in ("2027-03-01T14:30:00Z", "2027-12-24 09:00:00.25")],
    [f"Missing: parcels {ids}" for ids in ([1], [20, 31, 7])],
    [f"Unknown: zip code {code}" for code in ("94107", "10001")],
    [f"Bounced: {to}." for to in ("zoë@bücher.example", "b@c.example", "a1@x9.example")],
    [f"ValueError: invalid literal for int() with base 10: {it!r}" for it in ("ten", "it's")],
    [f"FileNotFoundError: [Errno 2] No such file or directory: '{it}.csv'" for it in ("/a", "b")],
    [
        f"ExecutionFailed: execution {each} failed: Down: HTTP 503"
        for each in ("abcdefab-cdef-4bcd-aefa-bcdefabcdefa", "01a2cf59-f941-7425-80ac-23849c575cd0")
    ],
]


def fail_with(engine, errors):
    with Session(engine) as session, saving_to(session):
        for error in errors:
            ExecutionFactory(failed=True, error=error)
        session.commit()


@pytest.mark.parametrize("prefix", ["", 'step "charge-7" failed: '])
def test_each_cause_is_one_group_whose_key_finds_exactly_it(app, engine, prefix):
    causes = [sorted(prefix + error for error in cause) for cause in (*REAL.values(), *WRITTEN)]
    fail_with(engine, (error for cause in causes for error in cause))

    with engine.connect() as conn:
        groups = failure_groups(conn, {}).groups
    found = [sorted(it.error for it in app.list_executions(error_group=g.group)) for g in groups]

    assert [it for it in found if it not in causes] == []
    assert len(found) == len(causes)
    assert [group.count for group in groups] == list(map(len, found))


def test_an_error_is_found_by_a_part_of_it_as_people_type_it(app, engine):
    wanted = "Down: 100% of (a|b) [x]\nfailed in C:\\shop for Zoë"
    fail_with(engine, [wanted, "Down: 1000 of a x failed"])

    for typed in (" 100% OF ", "(a|b)", "[x]  failed", "c:\\shop", "Zoë", '"0% of"', "0% of (a..."):
        assert [each.error for each in app.list_executions(error=typed)] == [wanted], typed
    for typed in ("1_0", ".*", "***=Down", "\\d", "\0", "..."):
        assert app.list_executions(error=typed) == [], typed
    for typed in (" ", "x" * 2001, 503):
        with pytest.raises(InvalidValue, match="a part of the error"):
            app.list_executions(error=typed)
