"""The progress bar, and each session's share of it."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


@contextmanager
def bar(title: str) -> Iterator[Callable[[float], None]]:
    """Gives a function to call with the fraction done. Draws only on a terminal."""
    if not sys.stderr.isatty():
        yield lambda fraction: None
        return
    from rich.console import Console
    from rich.progress import Progress

    console = Console(file=sys.stderr, soft_wrap=True, highlight=False)
    # Lines for the same terminal go above the bar. A file or a pipe must get them itself.
    with Progress(console=console, transient=True, redirect_stdout=sys.stdout.isatty()) as drawn:
        task = drawn.add_task(title, total=1)
        yield lambda fraction: drawn.update(task, completed=fraction)


def shares(
    items: Sequence[T], weigh: Callable[[T], int], show: Callable[[float], None]
) -> Iterator[tuple[T, Callable[[float], None]]]:
    """Each item, with a function that shows a fraction of it as its share of the whole."""
    weights = [weigh(item) + 1 for item in items]
    total, done = sum(weights), 0
    for item, weight in zip(items, weights, strict=True):

        def show_part(fraction: float, done: int = done, weight: int = weight) -> None:
            show((done + weight * min(fraction, 1)) / total)

        yield item, show_part
        done += weight
        show(done / total)
