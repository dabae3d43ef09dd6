"""`durable dev`."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import click

from durable.cli import apps
from durable.cli.commands.dashboard import NO_DASHBOARD, has_dashboard, port_option, token_option
from durable.cli.commands.worker import Preparation, work_here, work_if_supervised
from durable.cli.errors import Command, Failure, unwinding_on_signals
from durable.cli.logs import log_level_option, start_logging

if TYPE_CHECKING:
    from durable.app import Durable


@click.command(cls=Command)
@apps.app_argument
@click.option(
    "--folder",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="PATH",
    help="Where the server keeps its data.  [default: .durable]",
)
@port_option
@token_option
@log_level_option
@apps.schema_option
def dev(folder: Path | None, port: int, token: str | None, log_level: str | None) -> None:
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
        app = apps.whole_app() if apps.current_host() else _local_app(stack, folder)
        stack.callback(app.close)
        start_logging(log_level)
        apps.require_tasks(app)
        for cell in apps.current_cells():
            cell.migrate()
        if has_dashboard():
            from durable.dashboard import listen

            listening = listen(app, port=port, token=token, schemas=apps.given_schemas())
            click.echo(f"Dashboard: {stack.enter_context(listening)}")
        else:
            click.echo(f"Going without: {NO_DASHBOARD}", err=True)
        if launch := apps.worker_launch():
            plan = Plan(reload=True, log_level=log_level)
            click.get_current_context().exit(Supervisor(launch, plan).run())
        work_here(preparation)


def _local_app(stack: ExitStack, folder: Path | None) -> "Durable":
    from durable.db.urls import URL_VARIABLE, parse_url
    from durable.local import LocalPostgres

    server = stack.enter_context(LocalPostgres(folder or ".durable"))
    os.environ[URL_VARIABLE] = server.url
    app = apps.whole_app()
    if app.home.engine.url != parse_url(server.url):
        raise Failure(
            f"the app names a database of its own, which `dev` leaves alone: have it read "
            f"{URL_VARIABLE}, as Durable() does, or run `durable worker`"
        )
    click.echo(f"For other terminals: export {URL_VARIABLE}='{server.url}'")
    return app
