"""Helpers for testing code that uses durable."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["Clock", "adrain", "drain", "replay_history", "reset", "save_history"]

if TYPE_CHECKING:
    from durable.testing.harness import Clock, adrain, drain, reset
    from durable.testing.histories import replay_history, save_history
else:
    # On first use: pytest imports this package for the plugin, even where no test needs it.
    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = "histories" if name.endswith("_history") else "harness"
        return getattr(import_module(f"{__name__}.{home}"), name)
