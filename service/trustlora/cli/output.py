"""Terminal output: messages, tables and progress bars. Users' text is never read as markup."""

import sys
import time
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TaskID, TimeElapsedColumn
from rich.table import Column, Table

from trustlora.errors import printable as printable

messages = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def say(text: str) -> None:
    """Prints a message on stderr."""
    messages.print(printable(text))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(Column(headings[0], overflow="fold"), *headings[1:], box=None)
    for row in rows:
        table.add_row(*map(printable, row))
    # Into a pipe, each row keeps to one line.
    width = None if sys.stdout.isatty() else 10_000
    Console(markup=False, emoji=False, highlight=False, width=width).print(table)


class _Bars(Progress):
    """Progress bars that write a line a minute in a log, where Rich draws nothing until the end."""

    _logged_at = 0.0

    def advance(self, task_id: TaskID, advance: float = 1) -> None:
        super().advance(task_id, advance)
        if not self.console.is_terminal and time.monotonic() - self._logged_at > 60:
            self._logged_at = time.monotonic()
            task = self._tasks[task_id]
            if (task.elapsed or 0) > 10:
                say(f"{task.description}: {task.completed:.0f} of {task.total:.0f}")


def progress_bars(*, transient: bool = False) -> Progress:
    columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn())
    return _Bars(
        *columns,
        console=messages,
        transient=transient,
        disable=transient and not messages.is_terminal,
        redirect_stdout=False,
        refresh_per_second=2,
    )
