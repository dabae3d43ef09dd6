"""What an async handler may not do with its calls, because a replay could not repeat it."""

from durable.errors import UsageError


def early_return(call: object) -> UsageError:
    return UsageError(
        f"the handler returned without waiting for {call}: await every call. A gather that fails "
        "leaves the others running, so use return_exceptions=True or a TaskGroup"
    )


def overlapping_wait(call: object, pending: object) -> UsageError:
    return UsageError(
        f"{call} was made while {pending} was pending, and a sleep or a wait suspends the whole "
        "handler: await one after the other. To wait for several things, use ctx.wait_for_any, "
        "ctx.wait_for_all or ctx.map"
    )


def timed_wait(call: object) -> UsageError:
    return UsageError(
        f"{call} suspends the handler, so the asyncio timeout around it would never expire: "
        "remove that, and give a wait its own timeout="
    )


class LostCalls:
    """Calls that were cancelled, or never awaited.

    One is a misuse as soon as the handler goes on. A step's failure excuses it, as a replay will
    raise that at the same point. So may an error of the handler's own, which ends the run.
    """

    failures = 0  # of calls, handed out so far
    unstarted = 0  # calls that have been made, and not yet awaited
    is_reacting = False  # the handler has seen a failure, and is still acting on an outcome
    message: str | None = None  # about the first
    _was_cancelled = False

    def note_cancelled(self, call: object, failures: int) -> None:
        """`failures` is how many there had been when the call was made."""
        if not (self.message or self.failures > failures or self.is_reacting):
            self._was_cancelled = True
            self.message = (
                f"{call} was cancelled by asyncio, at a moment that a replay cannot repeat: in "
                "place of asyncio.timeout or wait_for, give the call a timeout=. To race steps, "
                "await them all, or race inside one step"
            )

    def note_dropped(self, call: object, failures: int) -> None:
        """On any thread."""
        self.unstarted -= 1
        if not (self.message or self.failures > failures):
            self.message = f"{call} was never awaited: write await before it"

    def is_explained_by(self, error: BaseException | None) -> bool:
        """A task group cancels its calls when anything else in it fails."""
        if not self._was_cancelled:
            return error is not None
        while error is not None and not isinstance(error, BaseExceptionGroup):
            error = error.__context__
        return error is not None
