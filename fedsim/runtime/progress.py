"""Progress bars and notices on standard error, and a command's result on standard output."""

import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_display: ContextVar[Progress | None] = ContextVar("display", default=None)


def _console() -> Console:
    display = _display.get()
    return display.console if display else Console(file=sys.stderr, force_jupyter=False)


def notice(message: RenderableType) -> None:
    """Print a line, or a rich table, above the bars. Text is never read as markup."""
    _console().print(message, markup=False, highlight=False, emoji=False, soft_wrap=isinstance(message, str))


def print_result(text: str) -> None:
    """Print a command's result on standard output, whatever its encoding and even if the pipe is closed."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # not every code page has ε
    try:
        print(text, flush=True)
    except BrokenPipeError:  # as in `fedsim --help | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextmanager
def bar(description: str, total: float | None, done: float = 0) -> Iterator[Callable[[float], None]]:
    """Show a bar for the length of the block, and give the function that advances it. Bars nest."""
    with ExitStack() as stack:
        display = _display.get()
        if display is None:
            console = _console()
            display = stack.enter_context(
                Progress(
                    TextColumn("{task.description}", markup=False),
                    BarColumn(),
                    MofNCompleteColumn(),
                    TimeRemainingColumn(),
                    console=console,
                    transient=True,
                    refresh_per_second=4,
                    redirect_stdout=False,
                    disable=not console.is_terminal,
                )
            )
            stack.callback(_display.reset, _display.set(display))
        task = display.add_task(description, total=total, completed=int(done))
        stack.callback(display.remove_task, task)
        yield lambda steps: display.advance(task, steps)
