"""A worker's log lines, in which users' text can neither steer a terminal nor forge a line."""

import logging
import time

import click

from durable.values.display import inert, inert_lines

log_level_option = click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    help="[default: info, or the app's own logging set-up]",
)


class InertFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        at = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(record.created))
        about = f"{at} {record.levelname} {record.name}[{record.process}]"
        line = inert(f"{about} {record.getMessage()}")
        if record.exc_info:
            line += "\n" + inert_lines(self.formatException(record.exc_info), indent="    ")
        return line


def log_handler() -> logging.Handler:
    handler = logging.StreamHandler()
    handler.setFormatter(InertFormatter())
    return handler


def start_logging(level: str | None) -> None:
    """Call it after importing the app, so that a set-up of the app's own prevails."""
    logging.basicConfig(level=(level or "info").upper(), handlers=[log_handler()])
    for chatty in ("alembic", "watchfiles"):
        logging.getLogger(chatty).setLevel(logging.WARNING)
    if level:
        logging.getLogger("durable").setLevel(level.upper())
