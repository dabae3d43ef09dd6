"""Pydantic AI's own suite for durable engines, on one database and one worker."""

import asyncio
from contextlib import closing

import pytest
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun

from durable import Durable, PermanentError, Retry, Worker
from durable.integrations.pydantic_ai import Durability
from durable.models import StepStatus
from tests.support.barriers import PATIENCE


class Engine:
    """Every run ends by failing, so that `retry` can recover it from all or part of its steps."""

    name = "durable"

    def __init__(self, app):
        self._app, self._agents, self._outputs = app, {}, {}

        @app.task(retry=Retry(delay="0s"))
        async def converse(ctx, agent: str, prompt: str):
            try:
                output = (await self._agents[agent].run(prompt)).output
            except Exception as error:
                output = error
            self._outputs[str(ctx.execution_id)] = output
            raise PermanentError("kept for a recovery")

        self._converse = converse

    def durability(self):
        return Durability()

    async def run(self, agent, prompt):
        self._agents[agent.name] = agent
        handle = await self._converse.ainvoke(agent.name, prompt)
        return await self._ended(str(handle.id))

    async def recover(self, run, *, after=None):
        from_step = None if after is None else self._keys(run.id, StepStatus.COMPLETED)[after]
        await asyncio.to_thread(self._app.retry, run.id, from_step=from_step)
        return await self._ended(run.id)

    async def _ended(self, id_):
        async for _ in self._app.astream(id_, timeout=f"{PATIENCE}s"):
            pass
        units, failed = (
            [key.partition("/")[2] for key in self._keys(id_, status)]
            for status in (StepStatus.COMPLETED, StepStatus.FAILED)
        )
        assert id_ in self._outputs, self._app.get_execution(id_).error
        return EngineRun(id_, self._outputs.pop(id_), units, failed=failed)

    def _keys(self, id_, status):
        return [step.key for step in self._app.get_execution(id_).steps if step.status == status]


@pytest.fixture(scope="module")
def shared_engine(postgres, template):
    with closing(Durable(postgres.create_database("conformance", template))) as app:
        engine = Engine(app)
        with Worker(app, poll_interval="50ms"):
            yield engine
    postgres.drop_database("conformance")


class TestDurability(DurableEngineSuite):
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture
    def engine(self, shared_engine):
        return shared_engine
