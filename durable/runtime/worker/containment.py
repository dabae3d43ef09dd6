"""Keeping one row's trouble its own: a batch that fails is split until the culprit stands alone."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar
from uuid import UUID

import sqlalchemy as sa
from psycopg import errors

from durable.db.pool import Pool, Timeouts, is_transient
from durable.errors import LeaseError, SchemaError
from durable.runtime.replay.run import BLOCKED_DELAY
from durable.services.executions.fence import Verdict
from durable.services.executions.wake import block_unclaimed
from durable.services.runs.outcomes import Block, Release
from durable.services.runs.settle import settle
from durable.services.steps.save import save_steps
from durable.values.names import storable_text

log = logging.getLogger("durable")
Member = TypeVar("Member")

BRIEF = Timeouts(statement=2)  # so that a member which hangs costs little at each halving
# How long a culprit stays blocked, unless a worker starts first.
_AFTER_A_TIMEOUT = 3600.0  # each try holds up its batch again
_AFTER_AN_EFFECT = 86_400.0  # each try calls the user's function again

_EXHAUSTED = (errors.QueryCanceled, errors.LockNotAvailable, errors.OutOfMemory)


def is_timeout(error: BaseException) -> bool:
    """The server gave up on a statement, for want of time or memory."""
    return isinstance(getattr(error, "orig", error), _EXHAUSTED)


def is_refusal(error: BaseException) -> bool:
    """The work itself may be at fault, unlike in an outage."""
    return is_timeout(error) or not is_transient(error)


def is_outage(error: BaseException | None) -> bool:
    """The trouble is with one schema or its server, and not with this process."""
    of_the_database = sa.exc.SQLAlchemyError | errors.Error | SchemaError | LeaseError
    return error is not None and (isinstance(error, of_the_database) or is_transient(error))


def reason(what: str, error: BaseException) -> str:
    cause = getattr(error, "orig", None) or error
    first_line = str(cause).partition("\n")[0]  # the rest may quote the row
    return storable_text(f"{what} failed: {type(cause).__name__}: {first_line}")


def probe(pool: Pool, timeouts: Timeouts = BRIEF) -> None:
    """Raises if even a write of nothing fails, as it does while a migration locks our tables."""
    pool.run(lambda conn: save_steps(conn, []), timeouts)


def sift(
    pool: Pool,
    members: Sequence[Member],
    attempt: Callable[[list[Member], Timeouts | None], object],
) -> Iterator[tuple[Member, Exception]]:
    """Get every member through `attempt`, and yield those that fail even alone.

    An error that is no member's fault is raised, and some members may have gone through by then.
    """

    def refusal_of(part: list[Member], timeouts: Timeouts | None) -> Exception | None:
        try:
            attempt(part, timeouts)
        except Exception as error:
            if not is_refusal(error):
                raise
            return error
        return None

    probe(pool)
    attempt([], BRIEF)
    parts, slow = deque([list(members)] if members else []), []
    while parts:
        part = parts.popleft()
        if (error := refusal_of(part, BRIEF)) is None:
            continue
        if len(part) > 1:
            parts += (part[: len(part) // 2], part[len(part) // 2 :])
        elif is_timeout(error):
            slow += part
        else:
            yield part[0], error
    for member in slow:  # last, as each is given all the time that a statement may take
        probe(pool)
        if (error := refusal_of([member], None)) is not None:
            probe(pool)
            yield member, error


def sift_through(
    pool: Pool, members: Sequence[Member], work: Callable[[sa.Connection, list[Member]], object]
) -> Iterator[tuple[Member, Exception]]:
    """As `sift`, with a transaction for each call of `work`."""
    return sift(pool, members, lambda part, timeouts: pool.run(lambda c: work(c, part), timeouts))


def blocked_for(error: BaseException, *, had_effect: bool = False) -> float:
    if had_effect:
        return _AFTER_AN_EFFECT
    return _AFTER_A_TIMEOUT if is_timeout(error) else BLOCKED_DELAY


def block_claim(
    pool: Pool, claim: tuple[UUID, int], what: str, error: Exception, *, had_effect: bool = False
) -> bool:
    """Block a running execution. False if it is still claimed, and must be tried again."""
    why = reason(what, error)
    release = Release(*claim, Block(blocked_for(error, had_effect=had_effect), why))
    try:
        with pool.transaction(BRIEF) as conn:
            [verdict] = settle(conn, [release]).verdicts
    except Exception as again:
        _report_unblockable(claim[0], why, again)
        return False
    if verdict is Verdict.OK:
        _report_blocked(claim[0], why)
    return verdict is not Verdict.BUSY


def release_claims(pool: Pool, releases: Sequence[Release], what: str) -> None:
    """Release those that can be, and block the rest."""
    for release, error in sift_through(pool, releases, settle):
        block_claim(pool, (release.id, release.token), what, error)


class Culprits:
    """Sets aside executions that nobody has claimed, for one statement that they make fail."""

    def __init__(self, pool: Pool, what: str) -> None:
        self._pool, self._what = pool, what
        self._skipped_until: dict[UUID, float] = {}

    def __iter__(self) -> Iterator[UUID]:
        """Those whose rows refuse every write, so that the statement must pass over them."""
        now = time.monotonic()
        self._skipped_until = {id_: at for id_, at in self._skipped_until.items() if at > now}
        return iter(self._skipped_until)

    def skip(self, execution_id: UUID, error: Exception) -> None:
        """For one that need not be due, and so cannot be blocked."""
        log.error("%s is skipped: %r", execution_id, reason(self._what, error))
        self._skipped_until[execution_id] = time.monotonic() + blocked_for(error)

    def set_aside(self, execution_id: UUID, error: Exception) -> None:
        why, delay = reason(self._what, error), blocked_for(error)
        try:
            with self._pool.transaction(BRIEF) as conn:
                is_blocked = block_unclaimed(conn, execution_id, delay, why)
        except Exception as again:
            _report_unblockable(execution_id, why, again)
            self._skipped_until[execution_id] = time.monotonic() + delay
        else:
            if is_blocked:
                _report_blocked(execution_id, why)


def _report_blocked(execution_id: UUID, why: str) -> None:
    log.error("%s is blocked: %r", execution_id, why, extra={"execution_id": str(execution_id)})


def _report_unblockable(execution_id: UUID, why: str, error: Exception) -> None:
    if not is_refusal(error):
        raise error
    extra = {"execution_id": str(execution_id)}
    log.error(
        "%s is stuck: %r, and %r", execution_id, why, reason("blocking it", error), extra=extra
    )
