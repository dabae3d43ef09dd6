"""Models that follow a script."""

import json
import re

from pydantic_ai import Agent, ModelResponse, TextPart, ToolReturnPart
from pydantic_ai.messages import RetryPromptPart, UserPromptPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from durable.integrations.pydantic_ai import Durability


class Script(FunctionModel):
    """Each round is text, or a list of a tool's name and arguments. The last repeats what it heard.

    Each of `errors` ends one request, after its first word.
    """

    def __init__(self, *rounds, errors=()):
        super().__init__(self._whole_reply, stream_function=self._reply)
        self.rounds, self.errors, self.requests = rounds, list(errors), 0

    async def _whole_reply(self, messages, info):
        text = "".join([word async for word in self._reply(messages, info)])
        return ModelResponse([TextPart(text)])

    async def _reply(self, messages, info):
        self.requests += 1
        done = sum(isinstance(each, ModelResponse) for each in messages)
        kinds = UserPromptPart | ToolReturnPart | RetryPromptPart
        heard = " ".join(str(it.content) for it in messages[-1].parts if isinstance(it, kinds))
        reply = self.rounds[done] if done < len(self.rounds) else f"heard {heard}"
        if isinstance(reply, list):
            for index, (name, arguments) in enumerate(reply):
                yield {index: DeltaToolCall(name, json.dumps(arguments))}
            return
        for word in re.findall(r"\S+ ?", reply):
            yield word
            if self.errors:
                raise self.errors.pop(0)


def agent_of(model, *capabilities, durability=None, **options):
    capabilities = [*capabilities, durability or Durability()]
    return Agent(model, name="support", capabilities=capabilities, **options)


def ask(app, agent, prompt="hello", **options):
    """Invoke a task that runs the agent."""

    @app.task(**options)
    async def answer(ctx):
        return (await agent.run(prompt)).output

    return app.invoke(answer)


def keys(app, handle):
    return [step.key for step in app.get_execution(handle).steps]
