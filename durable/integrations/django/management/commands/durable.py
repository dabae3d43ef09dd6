"""Hands `manage.py durable ...` over to durable's own command line."""

import os
import sys
from argparse import REMAINDER, ArgumentParser
from collections.abc import Callable
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from functools import partial
from importlib import import_module
from typing import Any

import click
from django.conf import settings
from django.core import mail
from django.core.management.base import BaseCommand, CommandError, CommandParser

from durable import cli
from durable.app import Durable
from durable.cli.supervisor.link import Launch
from durable.integrations.django import app

_MODULES = "DURABLE_TASK_MODULES"


class Command(BaseCommand):
    help = "Run workers, and inspect and steer executions."
    requires_system_checks = ()

    def run_from_argv(self, argv: list[str]) -> None:
        # Django has acted on these already, wherever they stand.
        djangos = ArgumentParser(add_help=False, allow_abbrev=False)
        djangos.add_argument("--settings")
        djangos.add_argument("--pythonpath")
        args = djangos.parse_known_args(argv[2:])[1]
        # A program may have made up `argv`, and must not be run again for each worker.
        is_typed = argv[1:] == sys.argv[1:]
        _run(args, Launch.as_typed if is_typed else partial(_launch, args))

    def print_help(self, prog_name: str, subcommand: str) -> None:
        _run(["--help"], Launch.as_typed)

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("args", nargs=REMAINDER)

    def handle(self, *args: str, **options: Any) -> None:
        """For `call_command`, which expects an exception where a shell expects an exit."""
        try:
            with ExitStack() as streams:
                if options.get("stdout"):
                    streams.enter_context(redirect_stdout(options["stdout"]))
                if options.get("stderr"):
                    streams.enter_context(redirect_stderr(options["stderr"]))
                status = _run(list(args), partial(_launch, list(args)), standalone_mode=False)
        except click.ClickException as error:
            raise CommandError(error.format_message(), returncode=error.exit_code) from error
        if status:
            raise CommandError(f"durable {' '.join(args)} failed", returncode=status)


def _run(args: list[str], launch: Callable[[], Launch | None], **options: Any) -> Any:
    return cli.main.main(args, "manage.py durable", obj=cli.Host(_load_app, launch), **options)


def _load_app() -> Durable:
    for name in os.environ.pop(_MODULES, "").split():
        import_module(name)
    return app


def _launch(args: list[str]) -> Launch | None:
    """A worker with the calling program's settings and tasks, if it can have them."""
    handlers = [task.handler for task in app.tasks.values()]
    is_under_test = hasattr(mail, "outbox")  # a fresh process would use the real database
    if is_under_test or not settings.SETTINGS_MODULE or not all(map(_is_importable, handlers)):
        return None
    modules = {handler.__module__ for handler in handlers}
    variables = {"DJANGO_SETTINGS_MODULE": settings.SETTINGS_MODULE, _MODULES: " ".join(modules)}
    return Launch.of_module("django", ["durable", *args], **variables)


def _is_importable(handler: Callable[..., Any]) -> bool:
    """Whether importing its module declares the task, as a decorator at the top level does."""
    name = getattr(handler, "__module__", "__main__")
    if name.startswith("durable."):
        return True
    declared = getattr(sys.modules.get(name), getattr(handler, "__qualname__", ""), handler)
    return name != "__main__" and declared is not handler
