"""python -m tests.upgrade.rehearsal"""

import shutil
import signal
import tempfile
from pathlib import Path

import click

from tests.chaos.__main__ import print_verdicts
from tests.chaos.citus import Citus
from tests.citus import cluster
from tests.upgrade.rehearsal.run import Rehearsal
from tests.upgrade.rehearsal.server import Server


@click.command(context_settings={"show_default": True})
@click.option("--size", type=click.IntRange(10), default=1_000_000, help="Stored executions.")
@click.option("--lease", type=click.IntRange(2), default=30, help="The workers', in seconds.")
@click.option("--linger", type=click.IntRange(3), default=10, help="Seconds between the steps.")
@click.option("--stop-first", is_flag=True, help="Stop the old workers before migrating.")
@click.option("--citus", is_flag=True, help=f"Run on {cluster.VARIABLE}.")
def main(citus, **options):
    """Upgrade from the last release while its callers and workers are busy, and check the books."""
    if citus and not cluster.URL:
        raise click.UsageError(f"--citus needs a cluster: set {cluster.VARIABLE}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that all is stopped
    logs = Path(tempfile.mkdtemp(prefix="durable-rehearsal-logs-"))
    click.echo(f"The logs in {logs} are kept if a check fails.")
    report = Rehearsal(Citus() if citus else Server(), logs, say=click.echo, **options).run()

    record = report.record
    began, ended = record.migration
    meanwhile = [call for call in record.calls if call.ended > began and call.began < ended]
    click.echo(f"\n{report.migration_log}\nThe migration took {ended - began:.1f} s")
    for when, calls in (("in all", record.calls), ("during the migration", meanwhile)):
        slowest = max(call.seconds for call in calls)
        click.echo(f"{len(calls):,} calls {when}, of which the slowest took {slowest:.2f} s")
    click.echo(f"{report.evidence.execution_count:,} executions besides the history")
    click.echo(f"{record.transfers_carried_over:,} transfers were carried over the migration\n")
    print_verdicts(report.violations)
    shutil.rmtree(logs)


if __name__ == "__main__":
    main()
