"""`durable dashboard`."""

from importlib.util import find_spec

import click

from durable.cli import apps
from durable.cli.errors import Command, Failure, unwinding_on_signals
from durable.cli.logs import start_logging

NO_DASHBOARD = "the dashboard needs Flask and waitress: pip install flask waitress"
port_option = click.option(
    "--port", type=click.IntRange(0, 65535), default=8321, show_default=True, metavar="N"
)
token_option = click.option(
    "--token",
    envvar="DURABLE_DASHBOARD_TOKEN",
    metavar="SECRET",
    help="The dashboard's password.  [default: DURABLE_DASHBOARD_TOKEN, or else a new one]",
)


def has_dashboard() -> bool:
    return all(map(find_spec, ("flask", "waitress")))


@click.command(cls=Command)
@apps.app_argument
@click.option("--host", default="127.0.0.1", show_default=True, metavar="ADDRESS")
@port_option
@token_option
@click.option("--prefix", default="", metavar="PATH", help="The path that a proxy serves it under.")
@apps.database_options
def dashboard(host: str, port: int, token: str | None, prefix: str) -> None:
    """Serve the dashboard."""
    if not has_dashboard():
        raise Failure(NO_DASHBOARD)
    from durable.dashboard import serve

    app, schemas = apps.whole_app(), apps.given_schemas()
    start_logging(None)
    with unwinding_on_signals(code=0):
        serve(app, host, port, token, lambda url: click.echo(f"Dashboard: {url}"), prefix, schemas)
