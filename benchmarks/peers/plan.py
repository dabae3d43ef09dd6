"""The workloads, who runs each, and what durable aims for."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from benchmarks.peers.systems import NAMES

PEERS = tuple(system for system in NAMES if system != "durable")
WORKFLOW_PEERS = ("dbos", "absurd")


@dataclass(frozen=True)
class Entrant:
    system: str
    tuned: bool = False
    in_session: bool = False
    is_async: bool = False

    @property
    def label(self) -> str:
        suffix = ", tuned" if self.tuned else ", in a Session" if self.in_session else ""
        return NAMES[self.system] + suffix + ", async" * self.is_async


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    # How many times better than the best of `rivals` each of durable's entrants should be.
    targets: dict[Entrant, float]
    rivals: tuple[str, ...]
    peers: tuple[str, ...] = PEERS
    tuned_peers: bool = False
    is_delay: bool = False

    @property
    def unit(self) -> str:
        return "ms" if self.is_delay else "a second"

    @property
    def entrants(self) -> list[Entrant]:
        return [*self.targets, *(Entrant(peer, self.tuned_peers) for peer in self.peers)]


DEFAULTS = Entrant("durable")
TUNED = Entrant("durable", tuned=True)
ASYNC = Entrant("durable", is_async=True)
IN_SESSION = Entrant("durable", in_session=True)

WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload(
            "noop",
            "No-op tasks",
            targets={TUNED: 2.2, DEFAULTS: 2.2},
            rivals=("pgqueuer",),
            tuned_peers=True,
        ),
        Workload(
            "steps",
            "Workflows of five steps",
            targets={ASYNC: 12, TUNED: 10, DEFAULTS: 6},
            rivals=WORKFLOW_PEERS,
            peers=WORKFLOW_PEERS,
            tuned_peers=True,
        ),
        Workload(
            "child",
            "Parents awaiting a child",
            targets={TUNED: 8, DEFAULTS: 4},
            rivals=WORKFLOW_PEERS,
            peers=WORKFLOW_PEERS,
            tuned_peers=True,
        ),
        Workload(
            "reply",
            "Requests answered by an event",
            targets={TUNED: 6, DEFAULTS: 4},
            rivals=WORKFLOW_PEERS,
            peers=WORKFLOW_PEERS,
            tuned_peers=True,
        ),
        Workload(
            "transactions",
            "Workflows of five transactions",
            targets={TUNED: 3, DEFAULTS: 3},
            rivals=("dbos",),
            peers=("dbos",),
            tuned_peers=True,
        ),
        Workload("invoke", "Invocations, a commit each", targets={DEFAULTS: 1}, rivals=PEERS),
        Workload(
            "invoke-many",
            "Invocations, 1,000 a commit",
            targets={DEFAULTS: 1},
            rivals=("pgqueuer",),
        ),
        Workload(
            "start-delay",
            "Start delay on an idle worker",
            targets={DEFAULTS: 1, IN_SESSION: 1},
            rivals=("pgqueuer",),
            is_delay=True,
        ),
    )
}


def interleave(
    workloads: Sequence[str], systems: Sequence[str], rounds: int
) -> Iterator[tuple[int, Workload, Entrant]]:
    """Rivals run back to back, and a different one goes first each round, so drift hits all."""
    for index in range(rounds):
        for workload in (WORKLOADS[name] for name in workloads):
            entrants = [entrant for entrant in workload.entrants if entrant.system in systems]
            for position in range(len(entrants)):
                yield index + 1, workload, entrants[(position + index) % len(entrants)]
