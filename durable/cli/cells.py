"""Running a command in each of several cells."""

from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any, TypeVar, cast

import click

from durable.cli import apps
from durable.cli.errors import Failure, plain_errors
from durable.cli.filters import no_match
from durable.errors import DatabaseUnavailable

if TYPE_CHECKING:
    from durable.app import Durable

F = TypeVar("F", bound=Callable[..., Any])


def in_each_cell(*, headed: bool = True, search: str | None = None) -> Callable[[F], F]:
    """One cell's failure does not stop the rest, and JSON becomes an object by schema.

    `search` names an argument that finds executions. Cells that have none are then left out.
    """

    def decorate(command: F) -> F:
        @wraps(command)
        def run(**options: Any) -> None:
            ctx = click.get_current_context()
            if ctx.invoked_subcommand or apps.current_schemas().only:
                command(**options)
            else:
                sought = options[search] if search else None
                is_headed = headed and not options.get("as_json")
                _Round(lambda: command(**options), sought, is_headed).run(options.get("as_json"))

        return cast(F, run)

    return decorate


class _Round:
    def __init__(self, command: Callable[[], object], sought: str | None, is_headed: bool) -> None:
        self._command, self._sought, self._is_headed = command, sought, is_headed
        self._visited = self._code = 0

    def run(self, as_json: bool | None) -> None:
        from durable.cli import terminal

        cells, gathered = apps.current_cells(), {}
        for cell in cells:
            with apps.choosing(cell), terminal.gathering_json() as printed:
                if why := self._try(cell):
                    terminal.note(f'Error in cell "{cell.schema}": {why}')
                    printed[:] = [{"error": why}]
            if printed:
                gathered[cell.schema] = printed[0]
        if self._sought is not None and not (self._visited or self._code):
            raise no_match(self._sought)
        if as_json:
            terminal.print_json(gathered)
        elif not cells:
            terminal.note("The app lists no cells.")
        if self._code:
            click.get_current_context().exit(self._code)

    def _try(self, cell: "Durable") -> str | None:
        """What went wrong, if anything."""
        try:
            with plain_errors():
                self._visit(cell)
        except click.exceptions.Exit as ending:
            self._code = max(self._code, ending.exit_code)
        except Failure as failure:
            if isinstance(failure.__context__, DatabaseUnavailable):  # for every cell alike
                raise
            self._code = max(self._code, failure.exit_code)
            return failure.message
        return None

    def _visit(self, cell: "Durable") -> None:
        from durable.services import find_executions

        if self._sought is not None:
            with cell.database.pool.transaction() as conn:
                if not find_executions(conn, self._sought, 1, brief=True):
                    return
        if self._is_headed:
            click.echo("\n" * bool(self._visited) + f'Cell "{cell.schema}":')
        self._visited += 1
        self._command()
