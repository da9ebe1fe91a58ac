"""Progress on standard error: a bar on a terminal, and a line for each probe elsewhere."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn

from tailrace.check.report import escape_unprintable
from tailrace.check.run import CheckProgress


class TimeEstimator:
    """Estimates the remaining time from the request rate. The first request is excluded, as it may load the model."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._request_count = self._completed_count = 0
        self._start_time = self._estimated_end = 0.0

    def update_estimate(self, stage: CheckProgress) -> str:
        now = self._clock()
        self._request_count += 1
        if self._request_count <= 2:
            self._start_time = now
        if not stage.completed_count:
            return ""
        if stage.completed_count != self._completed_count:
            self._completed_count = stage.completed_count
            self._estimated_end = (
                now + (now - self._start_time) / max(1, stage.completed_cost - 1) * stage.remaining_cost
            )
        seconds = max(5, math.ceil((self._estimated_end - now) / 5) * 5)
        return f"about {seconds} s left" if seconds < 90 else f"about {round(seconds / 60)} min left"


class ProgressDisplay:
    def __init__(self, bar: Progress) -> None:
        self._bar, self._task = bar, bar.add_task("", total=None)
        self._estimator = TimeEstimator()
        self._probe = ""

    def print_line(self, line: str) -> None:
        self._bar.console.out(escape_unprintable(line), highlight=False)

    def update_progress(self, stage: CheckProgress) -> None:
        label = ", ".join(filter(None, (stage.probe, self._estimator.update_estimate(stage))))
        if self._bar.disable and stage.probe != self._probe:
            self.print_line(f"[{stage.completed_count + 1}/{stage.total_count}] {label}")
        self._probe = stage.probe
        self._bar.update(self._task, description=label, completed=stage.completed_count, total=stage.total_count)

    def wait_for_retry(self, seconds: int, error_message: str) -> None:
        self.print_line(f"Waiting {seconds} s, since the server answered {error_message}")
        time.sleep(seconds)


@contextmanager
def show_progress() -> Iterator[ProgressDisplay]:
    console = Console(stderr=True)
    columns = (SpinnerColumn(), BarColumn(), MofNCompleteColumn(), "{task.description}")
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        yield ProgressDisplay(bar)
