"""Retries, stored failures, and errors that are hard to store."""

import socket
import sys
from contextlib import contextmanager
from dataclasses import FrozenInstanceError, dataclass

import pytest

from durable import ExecutionFailed, PermanentError, Retry, StepFailed
from durable.values.failures import describe, dump_failure, is_permanent, load_failure


class Declined(PermanentError):
    def __init__(self, code, why):
        super().__init__(f"{code}: {why}")
        self.code, self.why = code, why


def throw(error):
    raise error


@pytest.fixture
def run_out(drain, clock):
    """Drain through this many backoffs."""

    def run(backoffs):
        drain()
        for _ in range(backoffs):
            clock.advance("1h")
            drain()

    return run


def test_a_failed_step_backs_off_and_earlier_steps_do_not_rerun(app, drain, run_out):
    calls = []

    def flaky(attempt):
        calls.append(attempt)
        return "up" if attempt == 3 else throw(ConnectionError("down"))

    @app.task
    def workflow(ctx):
        ctx.step("first", calls.append, "first")
        return ctx.step("flaky", flaky, ctx.attempt)

    handle = app.invoke(workflow)
    drain()
    execution = app.get_execution(handle)
    assert (execution.status, execution.attempts) == ("pending", 1)
    assert execution.error == "ConnectionError: down"

    run_out(2)
    execution = app.get_execution(handle)
    assert (execution.result, execution.attempts, execution.error) == ("up", 0, None)
    assert calls == ["first", 1, 2, 3]


def test_progress_resets_the_attempts(app, run_out):
    failed = set()

    def fail_once(key):
        if key not in failed:
            failed.add(key)
            raise ConnectionError

    @app.task(retry=Retry(attempts=2))
    def workflow(ctx):
        for key in "abc":
            ctx.step(key, fail_once, key)

    handle = app.invoke(workflow)
    run_out(3)

    assert app.get_execution(handle).status == "completed"


def test_a_step_out_of_attempts_raises_the_same_on_every_replay(app, run_out):
    calls, caught = [], []

    def charge():
        calls.append(1)
        raise KeyError("card")

    @app.task(retry=Retry(attempts=9))
    def workflow(ctx):
        try:
            ctx.step("charge", charge, retry=Retry(attempts=2))
        except StepFailed as failure:
            caught.append((failure.key, failure.error, failure.error_type))
        ctx.sleep("nap", "1m")

    app.invoke(workflow)
    run_out(2)

    assert (len(calls), caught) == (2, [("charge", "KeyError: 'card'", "KeyError")] * 2)


def test_an_uncaught_stored_failure_ends_the_execution_at_once(app, drain):
    @app.task(retry=Retry(attempts=9))
    def workflow(ctx):
        ctx.step("charge", throw, KeyError("card"), retry=Retry(attempts=1))

    handle = app.invoke(workflow)
    drain()

    with pytest.raises(ExecutionFailed, match='step "charge" failed: KeyError'):
        handle.result(0)


def test_a_permanent_error_comes_back_as_its_own_class(app, run_out):
    calls, caught = [], []

    def charge():
        calls.append(1)
        raise Declined(51, ("no", "funds"))

    @app.task
    def workflow(ctx):
        try:
            ctx.step("charge", charge)
        except Declined as declined:
            caught.append((declined.code, declined.why, str(declined)))
        ctx.sleep("nap", "1m")

    app.invoke(workflow)
    run_out(1)

    assert (calls, caught) == ([1], [(51, ("no", "funds"), "51: ('no', 'funds')")] * 2)


@pytest.mark.parametrize("fail", [lambda: 1 / 0, sys.exit], ids=["an error", "sys.exit"])
def test_an_error_outside_any_step_is_retried_by_the_tasks_policy(app, run_out, fail):
    attempts = []

    @app.task
    def workflow(ctx):
        attempts.append(ctx.attempt)
        fail()

    handle = app.invoke(workflow)
    run_out(3)

    execution = app.get_execution(handle)
    assert (execution.status, execution.attempts, attempts) == ("failed", 3, [1, 2, 3])


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize("in_a_step", [False, True])
def test_awkward_errors_are_stored_and_their_neighbours_settle(app, drain, in_a_step):
    with socket.socket() as sock:
        errors = {
            "nul \\x00": ValueError("nul \x00"),
            "lone \\ud800": ValueError("lone \ud800"),
            "<socket.socket": Declined(1, sock),
            "Unprintable": Unprintable(),
            "[...]": ValueError("x" * 10**6),
        }

    @app.task(retry=Retry(attempts=1))
    def workflow(ctx, name):
        if name in errors:
            ctx.step("a", throw, errors[name]) if in_a_step else throw(errors[name])

    *failing, neighbour = app.invoke_many(workflow, [*errors, "fine"])
    drain()

    assert app.get_execution(neighbour).status == "completed"
    for execution in map(app.get_execution, failing):
        assert execution.status == "failed"
        assert execution.payload in execution.error
        assert execution.error_type.endswith(type(errors[execution.payload]).__name__)
        assert "in throw" in execution.traceback


def raising(error):
    return lambda *_: throw(error)


def hostile(base, **namespace):
    return type("Hostile", (base,), namespace)("boom")


def in_a_circle(base):
    one, other = hostile(base), ValueError()
    one.__cause__, other.__cause__, one.itself = other, one, one
    return one


HOSTILE = {
    "getattr": lambda base: hostile(base, __getattr__=raising(KeyError("x"))),
    "str": lambda base: hostile(base, __str__=raising(SystemExit()), __repr__=raising(KeyError())),
    "notes": lambda base: hostile(base, __notes__=property(raising(KeyError()))),
    "args": lambda base: hostile(base, args=property(raising(KeyError()))),
    "module": lambda base: hostile(base, __module__=None),
    "circle": in_a_circle,
    "group": lambda base: ExceptionGroup("g", [hostile(base, __getattr__=raising(KeyError()))]),
}
MORE_HOSTILE = {
    "getattribute": lambda base: hostile(base, __getattribute__=raising(KeyError())),
    "bool": lambda base: hostile(base, __bool__=raising(KeyError()), __eq__=raising(KeyError())),
}


@pytest.mark.parametrize("base", [Exception, PermanentError])
@pytest.mark.parametrize("kind", HOSTILE | MORE_HOSTILE)
def test_any_error_can_be_described_and_stored(kind, base):
    try:
        throw((HOSTILE | MORE_HOSTILE)[kind](base))
    except Exception as error:
        failure, text, permanent = describe(error), dump_failure(error), is_permanent(error)

    assert "Hostile" in failure.error
    assert "in throw" in failure.traceback
    assert permanent == (base is PermanentError)
    assert type(load_failure("k", text)).__name__ == ("Hostile" if permanent else "StepFailed")


@pytest.mark.parametrize("base", [Exception, PermanentError])
@pytest.mark.parametrize("in_a_step", [False, True])
def test_a_hostile_error_is_an_ordinary_failure(app, drain, caplog, base, in_a_step):
    caplog.set_level("CRITICAL", "durable")  # pytest's handler raises what others only print

    @app.task(retry=Retry(attempts=1))
    def workflow(ctx, kind):
        error = HOSTILE[kind](base)
        ctx.step("a", throw, error) if in_a_step else throw(error)

    handles = app.invoke_many(workflow, list(HOSTILE))
    drain()

    for execution in map(app.get_execution, handles):
        assert (execution.status, execution.attempts, execution.runs) == ("failed", 1, 1)
        assert "Hostile" in execution.error


@contextmanager
def passing_through():
    yield


@pytest.mark.parametrize(("frozen", "slots"), [(True, False), (False, True), (True, True)])
def test_a_dataclass_error_comes_back_with_its_fields(app, run_out, frozen, slots):
    calls, caught = [], []

    @dataclass(frozen=frozen, slots=slots)
    class Refused(PermanentError):
        code: int
        why: tuple[str, ...]

    def charge():
        calls.append(1)
        with passing_through():
            error = Refused(code=51, why=("funds",))
            error.add_note("a note")
            raise error.with_traceback(None) from KeyError()

    @app.task
    def workflow(ctx):
        try:
            with passing_through():
                ctx.step("charge", charge)
        except Refused as refused:
            caught.append(refused)
        ctx.sleep("nap", "1m")

    handle = app.invoke(workflow)
    run_out(1)

    assert (calls, caught) == ([1], [Refused(51, ("funds",))] * 2)
    assert app.get_execution(handle).steps[0].result["error"] == "Refused: code=51, why=('funds',)"
    if frozen:
        with pytest.raises(FrozenInstanceError):
            caught[0].code = 0


def test_a_permanent_error_may_also_be_an_os_error():
    class Unreachable(PermanentError, ConnectionError):
        pass

    error = load_failure("k", dump_failure(Unreachable(111, "refused")))

    assert (type(error), error.errno, str(error)) == (Unreachable, 111, "[Errno 111] refused")


def test_a_permanent_error_alone_in_a_group_comes_back_bare(app, run_out):
    calls, caught = [], []

    def charge():
        calls.append(1)
        raise ExceptionGroup("outer", [ExceptionGroup("inner", [Declined(51, "no funds")])])

    @app.task
    def workflow(ctx):
        try:
            ctx.step("charge", charge)
        except Declined as declined:
            caught.append(declined.code)
        ctx.sleep("nap", "1m")

    handle = app.invoke(workflow)
    run_out(1)

    assert (calls, caught) == ([1], [51, 51])
    assert "Declined: 51: no funds" in app.get_execution(handle).steps[0].result["error"]


def test_several_errors_in_a_group_come_back_as_a_group(app, run_out):
    calls, caught = [], []

    def charge():
        calls.append(1)
        raise ExceptionGroup("cards", [TimeoutError("slow"), Declined(1, "a"), Declined(2, "b")])

    @app.task
    def workflow(ctx):
        try:
            ctx.step("charge", charge)
        except* Declined as group:
            caught.append([declined.code for declined in group.exceptions])
        except* StepFailed as group:
            caught.append([failure.error for failure in group.exceptions])
        ctx.sleep("nap", "1m")

    app.invoke(workflow)
    run_out(1)

    assert (calls, caught) == ([1], [[1, 2], ["TimeoutError: slow"]] * 2)


def test_a_group_outside_any_step_fails_at_once_with_its_members_text(app, drain):
    group = ExceptionGroup("cards", [ValueError(), Declined(51, "no funds")])
    handle = app.invoke(app.task(lambda ctx: throw(group), name="pay"))
    drain()

    with pytest.raises(ExecutionFailed, match="Declined: 51: no funds"):
        handle.result(0)
