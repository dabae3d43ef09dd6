"""The values of the status and kind columns."""

from enum import StrEnum


class Status(StrEnum):
    """Where an execution is. It is open while pending, running or waiting, and has ended after."""

    PENDING = "pending"
    RUNNING = "running"
    WAITING = "waiting"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"


OPEN = (Status.PENDING, Status.RUNNING, Status.WAITING)
UNSUCCESSFUL = (Status.FAILED, Status.CANCELLED)
ENDED = (Status.COMPLETED, *UNSUCCESSFUL)


class Role(StrEnum):
    """What an execution is to its parent."""

    CHILD = "child"
    LINKED = "linked"  # a child that is cancelled with its parent
    COMPENSATION = "compensation"
    DEAD_LETTER = "dead_letter"


class Cause(StrEnum):
    """Why an execution was stopped, where `retry` needs to know."""

    PARENT = "parent"
    SUPERSEDE = "supersede"
    REPLACED = "replaced"  # it ended otherwise, and another has since taken over its work


class BlockedBy(StrEnum):
    DIVERGENCE = "divergence"  # the code starts new work before the last stored step
    UNREADABLE = "unreadable"
    MISUSE = "misuse"


class StepStatus(StrEnum):
    STARTED = "started"  # its outcome is not known or, for a branch, it is to be tried again
    WAITING = "waiting"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    TIMED_OUT = "timed_out"


class StepKind(StrEnum):
    """The `ctx` call that stored a step. A transaction is a `step`."""

    STEP = "step"
    SLEEP = "sleep"
    INVOKE = "invoke"
    INVOKE_MANY = "invoke_many"
    INVOKE_AND_WAIT = "invoke_and_wait"
    WAIT_FOR_RESULT = "wait_for_result"
    WAIT_FOR_ALL = "wait_for_all"
    WAIT_FOR_EVENT = "wait_for_event"
    WAIT_FOR_ANY = "wait_for_any"
    SUBSCRIBE = "subscribe"
    EMIT = "emit"
    CANCEL = "cancel"
    NOW = "now"
    PARALLEL = "parallel"  # its branches are steps of their own
    MAP = "map"  # its children; a `wait_for_all` gathers them
    AS_COMPLETED = "as_completed"  # and each of its pages of outcomes
    PATCHED = "patched"
    CALLS = "calls"  # the calls on the app that a handler made in its body
    STATE = "state"  # an entity's state as a call found it, with what its class filled in


STARTS_CHILDREN = (StepKind.INVOKE, StepKind.INVOKE_MANY, StepKind.MAP)
"""Steps whose result lists the children that they started."""

NOTES = (StepKind.PATCHED, StepKind.CALLS, StepKind.STATE)
"""Steps that are no work. Each shares the position of the step before it, and goes with that."""
