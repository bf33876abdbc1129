"""Progress for any work that turns out to be long. A thread reports it, so a call into C hides nothing."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

Item = TypeVar("Item")

PATIENCE = 2.0  # Seconds that a phase runs before it is shown.
_TICK, _SHORTEST_GAP, _LONGEST_GAP, _GAP_SHARE = 0.1, 5.0, 300.0, 0.1


@dataclass(eq=False)
class Phase:
    title: str
    share: float = 0.0  # Of its work that is done, if that is known.
    began: float = field(default_factory=time.monotonic)
    repeats: bool = False

    def begin_again(self) -> None:
        """For work that repeats, and reports each round itself."""
        self.began, self.repeats = time.monotonic(), True

    def line(self, now: float) -> str:
        seconds, share = now - self.began, self.share
        left = f", {share:.0%} done, about {duration(seconds * (1 / share - 1))} left" if share else ""
        return f"{self.title}: {duration(seconds)} so far{left}"


_running: list[Phase] = []


@contextmanager
def phase(title: str) -> Iterator[Phase]:
    """Names the work in the block. Phases nest, and may be in any thread."""
    _running.append(entered := Phase(title))
    try:
        yield entered
    finally:
        _running.remove(entered)


def tracked(title: str, items: Sequence[Item]) -> Iterator[Item]:
    """A phase for a loop whose items take about equally long, so that the time left is known."""
    with phase(title) as entered:
        for done, item in enumerate(items):
            entered.share = done / len(items)
            yield item


@contextmanager
def progress_shown(say: Callable[[str], None], title: str) -> Iterator[None]:
    """A command's outermost phase. While it lasts, `say` gets lines on long phases, from another thread."""
    over = threading.Event()
    reporter = threading.Thread(target=_report, args=(say, over), daemon=True)
    with phase(title):
        reporter.start()
        try:
            yield
        finally:
            over.set()
            reporter.join()


def _report(say: Callable[[str], None], over: threading.Event) -> None:
    """A phase is silent while one inside it is shown, and for PATIENCE after a long one has ended."""
    first: dict[str, float] = {}
    due: dict[str, float] = {}
    last, covered = None, 0.0
    while not over.wait(_TICK):
        now, running = time.monotonic(), _running.copy()
        if last is not None and last not in running:
            last, covered = None, now
        if (shown := _innermost_long(running, now, covered)) is None:
            last = next((each for each in running if each.repeats), last)
            continue
        last = shown
        if now >= due.get(shown.title, 0.0):
            say(shown.line(now))
            due[shown.title] = now + gap_after(now - first.setdefault(shown.title, shown.began))


def _innermost_long(running: list[Phase], now: float, covered: float) -> Phase | None:
    """Work that reports its own rounds covers for the phases around it, however short the rounds are."""
    for each in reversed(running):
        if now - max(each.began, covered) >= PATIENCE:
            return each
        if each.repeats:
            return None
    return None


def gap_after(seconds: float) -> float:
    """Between lines. It widens, so that a long run's log stays short."""
    return min(max(_SHORTEST_GAP, _GAP_SHARE * seconds), _LONGEST_GAP)


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"
