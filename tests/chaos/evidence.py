"""Everything that a run left behind: in the database, in the journal and in the logs."""

from collections import defaultdict
from functools import cached_property

import sqlalchemy as sa

from durable.models import Entity, Execution, Step, Subscription
from durable.models.execution import KEPT
from tests.chaos import bank


class Evidence:
    def __init__(self, cells, customer, journal, servers, fleet, ignored_task=""):
        self.executions, self.steps, self.patches, self.tallies = {}, {}, {}, {}
        self.subscriptions, self.plans = [], {}
        for number, cell in enumerate(cells):
            with cell.database.pool.transaction() as conn:
                self._read_cell(conn, number, Execution.task != ignored_task)
        with cells[0].database.engine.connect() as conn:
            self.balances = dict(conn.execute(sa.select(bank.accounts)).all())
            self.ledger = conn.execute(sa.select(bank.ledger).order_by("ended")).all()
        self.customer, self.losses = customer, servers.losses
        self.ran, self.returned = journal.read("ran"), journal.read("returned")
        self.held, self.released = journal.read("held"), journal.read("released")
        self.quotes, self.hung = journal.read("quoted"), journal.read("hung")
        self.streams = {"later": customer.read_streams_again(), "live": dict(customer.heard)}
        self.worker_log, self.surprises = fleet.read_log(), fleet.surprises
        self.deadlocks = servers.count_deadlocks()

    def _read_cell(self, conn, cell, counts):
        e, s = Execution, Step
        columns = sa.select(e.id, e.task, e.status, e.error, e.parent_id, e.origin).where(counts)
        self.executions |= {row.id: row for row in conn.execute(columns)}
        ended = sa.select(s.execution_id, s.key).join(s.execution)
        ended = ended.where(counts, s.ended_at.is_not(None))
        for id_, key, at in conn.execute(ended.add_columns(s.ended_at).where(s.kind == "step")):
            self.steps[str(id_), key] = at.timestamp()
        for id_, key, answer in conn.execute(
            ended.add_columns(s.result).where(s.kind == "patched")
        ):
            self.patches[id_, int(key.rpartition("#")[2]) - 1] = answer
        # One that may be retried keeps the outcomes of its children that have been removed.
        is_kept = (Subscription.key == KEPT) & (Execution.status != "completed")
        left = sa.select(Subscription.execution_id).join(Subscription.execution).where(~is_kept)
        self.subscriptions += conn.scalars(left)
        tallies = sa.select(Entity.id, Entity.state).where(Entity.name == "branch")
        for branch, state in conn.execute(tallies):
            self.tallies[cell, branch] = state["entries"]
        plans = sa.select(Entity.id, Entity.state).where(Entity.name == "plan")
        self.plans |= {int(number): state["ticks"] for number, state in conn.execute(plans)}

    @cached_property
    def legs(self):
        """Each transfer's ledger entries, in order."""
        legs = defaultdict(list)
        for entry in self.ledger:
            legs[entry.number].append(entry.leg)
        return legs

    @property
    def transfers(self):
        """Each acknowledged transfer that is stored, with its execution."""
        pairs = self.customer.transfers.items()
        return [(order, self.executions[id_]) for id_, order in pairs if id_ in self.executions]

    @property
    def execution_count(self):
        """Those that are stored, and those that were removed after running a step."""
        return len({*map(str, self.executions), *(entry[0] for entry in self.ran)})

    @property
    def lost_transfers(self):
        return self.customer.transfers.keys() - self.executions.keys()

    @property
    def lost_steps(self):
        """Those that were recorded, and yet ran again."""
        returned_at = {(id_, key): at for id_, key, _, at in reversed(self.returned)}
        return {(id_, key) for id_, key, at, _ in self.ran if at > returned_at.get((id_, key), at)}

    def may_have_lost(self, call, subject):
        """The customer made this call just before an asynchronous failover."""
        span = self.customer.times.get((call, subject))
        return bool(span) and self.losses.touch(*span)

    def tried_before_a_loss(self):
        """The steps whose permit or start mark an asynchronous failover may have lost."""
        return {(id_, key) for id_, key, *span in self.ran if self.losses.touch(*span)}
