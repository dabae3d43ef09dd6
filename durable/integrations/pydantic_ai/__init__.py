"""Pydantic AI agents whose model requests and tool calls are steps."""

from durable.integrations.pydantic_ai.capability import Durability
from durable.integrations.pydantic_ai.handlers import current_context
from durable.integrations.pydantic_ai.tools import step_options

__all__ = ["Durability", "current_context", "step_options"]
