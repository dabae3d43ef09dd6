"""The processes that handlers and steps start."""

import os
import signal
import subprocess
import sys

import pytest
import sqlalchemy as sa

from durable import Retry, Worker

ONCE = Retry(attempts=1)


@pytest.mark.parametrize(
    ("end", "status"), [(lambda: sys.exit(3), 3), (int, 0), (lambda: 1 / 0, 1)]
)
def test_a_forked_child_exits_where_it_would_return_to_the_worker(app, drain, end, status):
    def fork(session=None):
        if not (child := os.fork()):
            return end()
        found = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        return session.scalar(sa.select(sa.literal(found))) if session else found

    @app.task(retry=ONCE)
    def forks(ctx):
        if not (child := os.fork()):
            return end()
        in_handler = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        return [in_handler, ctx.step("plain", fork), ctx.transaction("transactional", fork)]

    handle = app.invoke(forks)
    drain()
    assert handle.result(0) == [status] * 3


@pytest.mark.parametrize("in_step", [True, False])
def test_a_signal_that_also_kills_a_subprocess_spends_no_attempt(app, in_step):
    def convert():
        subprocess.check_call(["sh", "-c", f"kill -{signal.SIGTERM:d} $PPID $$"])

    @app.task(retry=ONCE)
    def job(ctx):
        return ctx.step("convert", convert) if in_step else convert()

    handle = app.invoke(job)
    Worker(app).run()
    execution = app.get_execution(handle)
    assert (execution.status, execution.attempts, execution.steps) == ("pending", 0, [])
