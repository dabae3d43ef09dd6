"""`durable prune`."""

from collections import Counter
from datetime import timedelta

import click

from durable.cli import apps
from durable.cli.cells import in_each_cell
from durable.cli.errors import Command
from durable.cli.parameters import json_option, yes_option
from durable.values.display import counted
from durable.values.durations import spell
from durable.values.typed import length


@click.command(cls=Command)
@click.option(
    "--older-than",
    type=length,
    metavar="DURATION",
    help="Also remove executions that ended this long ago, whatever their task says. Asks first.",
)
@click.option(
    "--event-retention",
    type=length,
    metavar="DURATION",
    help="Remove events older than this. Asks first if an app keeps them for longer.  "
    "[default: the longest event_retention in use]",
)
@yes_option
@json_option
@apps.database_options
@in_each_cell()
def prune(
    older_than: timedelta | None, event_retention: timedelta | None, yes: bool, as_json: bool
) -> None:
    """Remove what has outlived its retention.

    Workers do this by themselves. What an open execution still needs is always kept.
    """
    from durable.cli import terminal
    from durable.services import actions, retention
    from durable.services.prune import BATCH, prune_batches

    app = apps.current_app()
    begin = app.database.pool.transaction
    with begin() as conn:
        in_use = retention.event_retentions_in_use(conn)
    wanted = retention.longest(in_use | {app.event_retention} if apps.has_code() else in_use)
    if event_retention is None:
        event_retention = wanted
    elif retention.longest([wanted, event_retention]) != event_retention and not yes:
        kept = "for ever" if wanted is None else f"for {spell(wanted)}"
        old = f"those over {spell(event_retention)} old"
        terminal.confirm(f"Events are kept {kept}. Remove {old}, and free their dedupe keys?")
    removed = Counter(executions=0, events=0)
    if older_than is not None:
        with begin() as conn:
            ids = actions.ended_before(conn, older_than)
        if ids and not yes:
            old = f"{counted(len(ids), 'execution')} that ended over {spell(older_than)} ago"
            if owed := sum(ids.values()):
                old += f", with {counted(owed, 'compensation')} that `durable list --owed` shows"
            terminal.confirm(f"Remove {old}, and free their dedupe keys?")
        for batch in terminal.in_batches("Removing", list(ids), BATCH):
            with begin() as conn:
                removed["executions"] += actions.expire(conn, batch, older_than)
    for table, number in prune_batches(begin, event_retention):
        removed[table] += number
    if as_json:
        terminal.print_json(removed)
    else:
        executions = counted(removed["executions"], "execution")
        click.echo(f"Removed {executions} and {counted(removed['events'], 'event')}.")
