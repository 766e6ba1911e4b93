"""The loss charts that open pages ask for every few seconds. A long run's takes a second to read and draw."""

import os
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from shardtune.options.fields import Language
from shardtune.report.charts import charts
from shardtune.report.history import STATUS, History

_REST = 20  # times as long as a drawing took, since the machine is shared


@dataclass(frozen=True)
class LossChart:
    step: int
    total_steps: int
    html: str
    files: list[tuple[int, int, int]]  # that it was drawn from
    good_until: float


def _files(folder: Path) -> list[tuple[int, int, int]]:
    with suppress(OSError):
        found = (os.stat(folder / name) for name in ("metrics.jsonl", STATUS))
        return [(facts.st_ino, facts.st_size, facts.st_mtime_ns) for facts in found]
    return []


class LossCharts:
    def __init__(self) -> None:
        self._drawn: dict[tuple[Path, Language], LossChart] = {}
        self._lock = threading.Lock()

    def of(self, folder: Path, language: Language) -> LossChart:
        """New steps may show a little late. A start or an end, which changes the status, shows at once."""
        with self._lock:
            files, last = _files(folder), self._drawn.get((folder, language))
            compared = slice(1, None) if last and time.monotonic() < last.good_until else slice(None)
            if last and files and files[compared] == last.files[compared]:
                return last
            started, history = time.thread_time(), History.read(folder)
            html = next(charts(history, language), "")
            good_until = time.monotonic() + _REST * (time.thread_time() - started)
            chart = self._drawn[folder, language] = LossChart(
                history.step, history.total_steps, html, files, good_until
            )
            return chart
