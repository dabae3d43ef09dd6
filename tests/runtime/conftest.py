from contextlib import ExitStack, closing

import pytest

from durable import Durable


@pytest.fixture
def release(url):
    """An app in which the task "workflow" is this handler."""
    with ExitStack() as stack:

        def make(handler, *others, **options):
            app = stack.enter_context(closing(Durable(url)))
            app.task(handler, name="workflow", **options)
            for other in others:
                app.task(other)
            return app

        yield make
