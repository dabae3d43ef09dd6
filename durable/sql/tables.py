"""The models' tables, for Core statements."""

from typing import cast

import sqlalchemy as sa

from durable import models
from durable.models.base import Timestamp as Timestamp


def _table(model: type[models.Base]) -> sa.Table:
    return cast(sa.Table, model.__table__)


bookmarks = _table(models.Bookmark)
entities = _table(models.Entity)
event_retentions = _table(models.EventRetention)
event_terms = _table(models.EventTerm)
events = _table(models.Event)
executions = _table(models.Execution)
firings = _table(models.Firing)
lease_counters = _table(models.LeaseCounter)
leases = _table(models.LeaseRecord)
limit_settings = _table(models.LimitSetting)
limits = _table(models.LimitRecord)
lost_workers = _table(models.LostWorker)
map_items = _table(models.MapItem)
open_turns = _table(models.OpenTurn)
permits = _table(models.Permit)
queues = _table(models.Queue)
receipts = _table(models.Receipt)
retention_changes = _table(models.RetentionChange)
schedules = _table(models.Schedule)
settings = _table(models.Settings)
shared_limits = _table(models.SharedLimit)
starts = _table(models.Start)
step_progress = _table(models.StepProgress)
steps = _table(models.Step)
stream_items = _table(models.StreamEntry)
subscriptions = _table(models.Subscription)
tasks = _table(models.RegisteredTask)
throttles = _table(models.Throttle)
triggers = _table(models.Trigger)
worker_retentions = _table(models.WorkerRetention)
workers = _table(models.WorkerRecord)
