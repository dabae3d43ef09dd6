"""Naming the cell in a worker's log records."""

import logging
from contextvars import ContextVar

from durable.runtime.replay.run import CURRENT_RUN

CELL: ContextVar[str | None] = ContextVar("durable_logged_cell", default=None)
"""The cell that one of a worker's own threads is working for."""


def current_cell() -> str | None:
    """None outside a worker, and in one that has no schema but the app's only one."""
    return run.app.cell if (run := CURRENT_RUN.get(None)) else CELL.get()


def _name_the_cell(record: logging.LogRecord) -> bool:
    if cell := current_cell():
        vars(record).setdefault("schema", cell)
        if isinstance(record.msg, str):
            record.msg = f"[{cell}] {record.msg}"
    return True


for _name in ("durable", "durable.task"):
    logging.getLogger(_name).addFilter(_name_the_cell)
