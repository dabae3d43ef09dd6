"""The engine is made of coroutines, which must not show in what a handler sees."""

import pytest

from durable import Call, Retry, testing


@pytest.mark.parametrize("is_branch", [False, True])
def test_a_step_that_raises_stop_iteration_fails_with_that_on_every_replay(app, is_branch):
    seen = []

    @app.task(retry=Retry(unless=(StopIteration,)))
    def first_of_none(ctx):
        try:
            if is_branch:
                ctx.parallel("first", [Call(next, iter(()))])
            ctx.step("first", next, iter(()))
        except Exception as error:
            seen.append(type(error))
        ctx.sleep("nap", "1h")

    app.invoke(first_of_none)
    testing.drain(app, skip_ahead=True)

    assert seen == [StopIteration] * 2
