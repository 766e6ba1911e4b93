"""`status.json` and `report.html`, which say how a run stands. For the first rank only."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from shardtune.engine.folder import FORMAT_VERSION, RunFolder
from shardtune.errors import Stopped, UserError
from shardtune.report.history import LAUNCH_MARK, STATUS, State
from shardtune.report.page import REPORT, write_report


class Status:
    def __init__(self, folder: RunFolder, facts: dict[str, Any]) -> None:
        self._folder, self._facts, self._has_begun = folder, facts, False

    def begin(self) -> None:
        self._folder.claim([REPORT])
        self._write("running")
        self._has_begun = True

    @contextmanager
    def recording_the_end(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._end("stopped" if isinstance(error, Stopped | KeyboardInterrupt) else "failed", str(error))
            raise
        self._end("finished")

    def _end(self, state: State, message: str = "") -> None:
        with suppress(UserError):  # on a full disk, the run's own outcome is the one to tell
            if self._has_begun:
                self._write(state, message)

    def _write(self, state: State, message: str = "") -> None:
        status = {"format_version": FORMAT_VERSION, "state": state, "message": message, **self._facts}
        status["launch"] = os.environ.get(LAUNCH_MARK)
        with self._folder.staging() as aside:
            (aside / STATUS).write_text(json.dumps(status, indent=2) + "\n", "utf-8")
        write_report(self._folder.path)
