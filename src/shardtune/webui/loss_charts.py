"""A cache of the loss charts that open pages poll for. A chart is redrawn only when its run's files have changed."""

import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from shardtune.options.fields import Language
from shardtune.output.history import STATUS, History
from shardtune.report.charts import charts

_REST = 20  # after a drawing, wait this many times as long as it took, since the machine is shared
Version = tuple[int, int, int] | None


@dataclass(frozen=True)
class LossChart:
    step: int
    total_steps: int
    html: str
    metrics: Version  # of the files that it was drawn from
    status: Version
    good_until: float


def _version(path: Path) -> Version:
    with suppress(OSError):
        facts = path.stat()
        return facts.st_ino, facts.st_size, facts.st_mtime_ns
    return None


class LossCharts:
    def __init__(self) -> None:
        self._drawn: dict[tuple[Path, Language], LossChart] = {}
        self._lock = threading.Lock()
        import_module("matplotlib.figure")  # now, or it would count as the first drawing's time

    def of(self, folder: Path, language: Language) -> LossChart:
        """New steps may show a little late. A start or an end, which changes the status, shows at once."""
        with self._lock:
            metrics, status = _version(folder / "metrics.jsonl"), _version(folder / STATUS)
            last = self._drawn.get((folder, language)) if metrics and status else None
            if last and status == last.status and (metrics == last.metrics or time.monotonic() < last.good_until):
                return last
            started, history = time.thread_time(), History.read(folder)
            html = next(charts(history, language), "")
            good_until = time.monotonic() + _REST * (time.thread_time() - started)
            chart = self._drawn[folder, language] = LossChart(
                history.step, history.total_steps, html, metrics, status, good_until
            )
            return chart
