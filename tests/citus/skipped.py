"""The tests that cannot run on Citus because of how they watch the server, by part of their id."""

_PLANS = "it reads plans or statistics, and those of a cell are on another node"
_CASTS = "it stops a statement in a volatile cast, which Citus refuses in a write"
_STATEMENTS = "it counts statements, and each transaction takes two more"
_SOCKET = "it puts a proxy in front of the private server's unix socket"

SKIPPED = {
    "test_plans.py": _PLANS,
    "_unpacks_no_more_": _PLANS,
    "_dead_entries": _PLANS,
    "test_sharing.py": "it holds a commit with an advisory lock, and each node has its own",
    "test_claim.py::test_a_claim_takes_its_limit_when_rows_gain": _CASTS,
    "test_a_resume_is_not_lost_while_a_lost_workers_claim": _CASTS,
    "test_a_cron_whose_tick_is_refused": "it names the error's class, which Citus loses in a COPY",
    "test_one_wait_takes_fourteen_statements": _STATEMENTS,
    "test_an_invoke_is_one_statement": _STATEMENTS,
    "test_round_trips.py": _STATEMENTS,
    "test_behind_a_pooler_too": _SOCKET,
    "test_pgbouncer.py": _SOCKET,
    "test_every_bind_is_undone": "it compares transaction ids, and each node has its own",
    "test_a_bulk_of_keys_takes_one": "it counts transaction ids, and each node has its own",
}


def reason_to_skip(test_id):
    return next((reason for part, reason in SKIPPED.items() if part in test_id), None)
