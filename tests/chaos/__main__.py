"""python -m tests.chaos"""

import secrets
import shutil
import signal
import sys
import tempfile
import threading
from collections import Counter
from itertools import takewhile
from pathlib import Path

import click

from tests.chaos.citus import Citus
from tests.chaos.run import CITUS_FAULTS, FAULTS, run
from tests.chaos.servers import Pair
from tests.citus import cluster

_SHOWN = 5
_POSITIVE = click.IntRange(1)


@click.command(context_settings={"show_default": True})
@click.option("--seed", type=int, help="Fixes the transfers and the faults.  [default: random]")
@click.option("--transfers", type=_POSITIVE, default=1000)
@click.option("--children", type=_POSITIVE, default=40, help="Of each transfer that gathers some.")
@click.option("--faults", type=_POSITIVE, default=50)
@click.option(
    "--only",
    type=click.Choice(list(FAULTS), case_sensitive=False),
    multiple=True,
    help="Inject only this kind of fault. Repeat it for more kinds, or to make one likelier.",
)
@click.option("--workers", type=click.IntRange(2), default=4, help="One of them is supervised.")
@click.option("--lease", type=_POSITIVE, default=2, help="Seconds. Raise it on a busy machine.")
@click.option("--cells", type=_POSITIVE, default=1, help="Schemas to spread the transfers over.")
@click.option("--sync/--async", default=True, help="How the standby is kept up to date.")
@click.option("--citus", is_flag=True, help=f"Run on {cluster.VARIABLE}, and move a cell half-way.")
@click.option("--fence/--no-fence", default=True, help="Without the fence, the checks must fail.")
def main(seed, only, sync, citus, fence, **size):
    """Move money while workers, connections and servers fail, then check the books.

    SIGUSR1 ends the faults early, and goes on to the checks.
    """
    servers, kinds = Pair(synchronous=sync), Counter(only) or FAULTS
    if citus:
        if not cluster.URL:
            raise click.UsageError(f"--citus needs a cluster: set {cluster.VARIABLE}")
        if only or not sync:
            raise click.UsageError("--citus chooses its own faults: leave out --only and --async")
        servers, kinds = Citus(), CITUS_FAULTS
    elif not sync and "failover" not in kinds:
        raise click.UsageError("--async changes only what a failover does: add --only failover")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    seed = secrets.randbelow(1_000_000) if seed is None else seed
    logs = Path(tempfile.mkdtemp(prefix="durable-chaos-logs-"))
    click.echo(f"Seed {seed}. The logs in {logs} are kept if a check fails.")
    report = run(logs, servers, seed=seed, kinds=kinds, fenced=fence, progress=_with_bar, **size)

    click.echo(f"\n{report.seconds:,.0f} s")
    click.echo(f"{report.transfers.total():,} transfers: {_listed(report.transfers)}")
    click.echo(f"{report.faults.total():,} faults: {_listed(report.faults)}")
    for what, count in report.counts.items():
        click.echo(f"{count:,} {what}")
    click.echo()
    print_verdicts(report.violations)
    shutil.rmtree(logs)


def print_verdicts(violations):
    """Exits if a check has failed."""
    for name, found in violations.items():
        click.echo(f"FAILED  {name}: {len(found)}" if found else f"ok      {name}")
        for line in found[:_SHOWN]:
            click.echo(f"          {line}")
    if any(violations.values()):
        sys.exit(1)


def _with_bar(schedule):
    enough = threading.Event()
    signal.signal(signal.SIGUSR1, lambda *_: enough.set())
    with click.progressbar(schedule, label="Injecting faults", show_pos=True) as faults:
        yield from takewhile(lambda _: not enough.is_set(), faults)


def _listed(counts):
    return ", ".join(f"{count:,} {name}" for name, count in counts.most_common())


if __name__ == "__main__":
    main()
