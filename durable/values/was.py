"""How a class says what became of a field."""

from dataclasses import dataclass

from durable.errors import ConfigurationError


@dataclass(frozen=True)
class Was:
    """Says that a field was renamed, as in `cents: Annotated[int, Was("amount")] = 0`.

    A stored value that has the old name is moved to the new one. Give one `Was` for each name that
    the field has had. `Was(None)` says that the field is new, and so takes its default even where
    a dropped field would fit it.
    """

    name: str | None

    def __post_init__(self) -> None:
        if self.name is not None and not (isinstance(self.name, str) and self.name):
            raise ConfigurationError(
                f"Was takes a field's old name, or None for a new field, not {self.name!r}"
            )
