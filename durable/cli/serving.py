"""`durable dashboard` and `durable dev`."""

import os
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import click

from durable.cli import apps
from durable.cli.failing import Command, Failure, unwinding_on_signals
from durable.cli.logs import log_level_option, start_logging
from durable.cli.working import Preparation, work_here, work_if_supervised

if TYPE_CHECKING:
    from durable.app import Durable

_NO_DASHBOARD = "the dashboard needs Flask and waitress: install this package's `dashboard` extra"
_port_option = click.option(
    "--port", type=click.IntRange(0, 65535), default=8321, show_default=True, metavar="N"
)


def _has_dashboard() -> bool:
    return all(map(find_spec, ("flask", "waitress")))


@click.command(cls=Command)
@apps.app_argument
@click.option("--host", default="127.0.0.1", show_default=True, metavar="ADDRESS")
@_port_option
@click.option(
    "--token",
    envvar="DURABLE_DASHBOARD_TOKEN",
    metavar="SECRET",
    help="Require this password, as any other --host must.  [default: DURABLE_DASHBOARD_TOKEN]",
)
@apps.database_options
def dashboard(host: str, port: int, token: str | None) -> None:
    """Serve the dashboard."""
    if not _has_dashboard():
        raise Failure(_NO_DASHBOARD)
    from durable.dashboard import serve

    app = apps.current_app()
    start_logging(None)
    with unwinding_on_signals(code=0):
        serve(app, host, port, token, lambda url: click.echo(f"Dashboard: {url}"))


@click.command(cls=Command)
@apps.app_argument
@click.option(
    "--folder",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="PATH",
    help="Where the server keeps its data.  [default: .durable]",
)
@_port_option
@log_level_option
def dev(folder: Path | None, port: int, log_level: str | None) -> None:
    """Run a local server, a worker that follows your code, and the dashboard.

    The app must take its database from DURABLE_DATABASE_URL. In a Flask or Django project, the
    project's own database is migrated and used instead.
    """
    apps.require_code()
    if apps.current_host() and folder:
        raise click.UsageError("the project's own database is used: leave out --folder")
    preparation = Preparation(log_level, [])
    work_if_supervised(preparation)
    from durable.cli.supervisor.loop import Plan, Supervisor

    with unwinding_on_signals(code=0), ExitStack() as stack:
        app = apps.current_app() if apps.current_host() else _local_app(stack, folder)
        stack.callback(app.close)
        start_logging(log_level)
        apps.require_tasks(app)
        app.migrate()
        if _has_dashboard():
            from durable.dashboard import listen

            click.echo(f"Dashboard: {stack.enter_context(listen(app, port=port))}")
        else:
            click.echo(f"Going without: {_NO_DASHBOARD}", err=True)
        if launch := apps.worker_launch():
            plan = Plan(reload=True, log_level=log_level)
            click.get_current_context().exit(Supervisor(launch, plan).run())
        work_here(preparation)


def _local_app(stack: ExitStack, folder: Path | None) -> "Durable":
    from durable.db.urls import URL_VARIABLE, parse_url
    from durable.local import LocalPostgres

    server = stack.enter_context(LocalPostgres(folder or ".durable"))
    os.environ[URL_VARIABLE] = server.url
    app = apps.current_app()
    if app.database.engine.url != parse_url(server.url):
        raise Failure(
            f"the app names a database of its own, which `dev` leaves alone: have it read "
            f"{URL_VARIABLE}, as Durable() does, or run `durable worker`"
        )
    click.echo(f"For other terminals: export {URL_VARIABLE}='{server.url}'")
    return app
