"""python -m tests.chaos"""

import secrets
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import click

from tests.chaos.run import run

_SHOWN = 5
_POSITIVE = click.IntRange(1)


@click.command(context_settings={"show_default": True})
@click.option("--seed", type=int, help="Fixes the transfers and the faults.  [default: random]")
@click.option("--transfers", type=_POSITIVE, default=1000, help="Each is about 10 executions.")
@click.option("--faults", type=_POSITIVE, default=50)
@click.option("--workers", type=_POSITIVE, default=4, help="Worker processes.")
@click.option("--fence/--no-fence", default=True, help="Without the fence, the checks must fail.")
def main(seed, fence, **size):
    """Move money while workers, connections and the server fail, then check the books."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is stopped
    seed = secrets.randbelow(1_000_000) if seed is None else seed
    logs = Path(tempfile.mkdtemp(prefix="durable-chaos-logs-"))
    click.echo(f"Seed {seed}. The logs in {logs} are kept if a check fails.")
    report = run(logs, seed=seed, fenced=fence, progress=_with_bar, **size)

    click.echo(f"\n{report.executions:,} executions in {report.seconds:.0f} s")
    click.echo(f"{report.transfers.total():,} transfers: {_listed(report.transfers)}")
    click.echo(f"{report.faults.total():,} faults: {_listed(report.faults)}")
    click.echo(f"{report.transactions:,} transactional steps committed")
    click.echo(f"{report.takeovers:,} claims taken over")
    click.echo(f"{report.repeats:,} repeated calls of a step's function\n")
    for name, violations in report.violations.items():
        click.echo(f"FAILED  {name}: {len(violations)}" if violations else f"ok      {name}")
        for line in violations[:_SHOWN]:
            click.echo(f"          {line}")
    if report.failed_checks:
        sys.exit(1)
    shutil.rmtree(logs)


def _with_bar(schedule):
    with click.progressbar(schedule, label="Injecting faults", show_pos=True) as faults:
        yield from faults


def _listed(counts):
    return ", ".join(f"{count:,} {name}" for name, count in counts.most_common())


if __name__ == "__main__":
    main()
