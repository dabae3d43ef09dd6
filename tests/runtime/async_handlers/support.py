import asyncio
from collections import defaultdict

from durable import PermanentError


async def echo(value):
    return value


async def decline():
    raise PermanentError("declined")


async def passes(count=50):
    for _ in range(count):
        await asyncio.sleep(0)


class Latches:
    """Named events for code on one loop, to say which step ends first."""

    def __init__(self):
        self._events = defaultdict(asyncio.Event)

    def open(self, name):
        self._events[name].set()

    async def wait(self, name, value=None):
        await self._events[name].wait()
        return value


def statuses(app, handle):
    return {step.key: step.status.value for step in app.get_execution(handle).steps}
