"""A limit: the name of an allowance, and its figures."""

import json
from dataclasses import dataclass, replace
from datetime import timedelta
from uuid import UUID, uuid5

from durable.errors import ConfigurationError, InvalidValue
from durable.values import names
from durable.values.durations import Duration, positive_duration
from durable.values.lazy import cached_property

Rate = tuple[int, timedelta]


def parse_rate(rate: tuple[int, Duration] | None, option: str) -> Rate | None:
    if rate is None:
        return None
    if not (isinstance(rate, tuple | list) and len(rate) == 2):
        raise ConfigurationError(f'{option}={rate!r} must be a count and a period: (100, "1m")')
    return names.whole_number(rate[0], option), positive_duration(rate[1], "period")


@dataclass(frozen=True)
class Limit:
    """What `app.limit` returns. Pass it to a step as `limit=`, and each of its tries counts."""

    name: str
    rate: Rate | None
    concurrency: int | None
    key: str | None = None
    of_task: bool = False  # it counts the runs of the task of that name, and `key` is a group

    def per(self, key: str | int | UUID) -> "Limit":
        """The same limit, with an allowance of its own for this key, such as a tenant's id."""
        if isinstance(key, bool) or not isinstance(key, str | int | UUID):
            raise InvalidValue(f"per() takes text, an int or a UUID, not {type(key).__name__}")
        return replace(
            self, key=names.name(key if isinstance(key, str) else str(key), "a limit's key")
        )

    @cached_property
    def id(self) -> UUID:
        """Names its allowance in the database."""
        return uuid5(UUID(int=self.of_task), json.dumps([self.name, self.key]))
