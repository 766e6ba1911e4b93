"""Flushing, hashing and naming a checkpoint that has been written, while training goes on.

Until then the system's page cache holds its files, so no copy of the state is kept. Each rank leaves a receipt, and a
thread of the first rank names the checkpoint once it has them all: that needs no collective, and so no further step.
"""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any

from shardtune.checkpoint.staging import Staging, discard
from shardtune.distributed.cluster import Cluster
from shardtune.output.atomic import flush, write_json, writing
from shardtune.output.checkpoint_directory import CheckpointDirectory, record_of

_POLL_SECONDS, _PATIENCE_SECONDS = 0.05, 20


class Sealing:
    """It starts at once. Every rank must make one."""

    def __init__(self, staged: Staging, step: int, checkpoints: CheckpointDirectory, cluster: Cluster) -> None:
        self.staged, self.step, self._checkpoints, self._cluster = staged, step, checkpoints, cluster
        self._receipts, self._is_over = staged.path.with_suffix(".receipts.partial"), threading.Event()
        pool = ThreadPoolExecutor(1)
        self._sealed, self._named = pool.submit(self._seal), pool.submit(self._name_when_all_are_sealed)
        pool.shutdown(wait=False)

    def _seal(self) -> dict[str, Any]:
        for path in self.staged.own:
            flush(path)
        records = {path.relative_to(self.staged.path).as_posix(): record_of(path) for path in self.staged.own}
        if self.staged.is_sharded:
            self._receipts.mkdir(exist_ok=True)
            write_json(self._receipts / f"{self._cluster.rank}.json", records)
        return records

    def _name_when_all_are_sealed(self) -> bool:
        names = {f"{rank}.json" for rank in range(self._cluster.world_size)}
        while self._cluster.is_first and self.staged.is_sharded and not self._sealed.exception():
            if names <= {*os.listdir(self._receipts)}:
                self._name([json.loads((self._receipts / name).read_bytes()) for name in names])
                return True
            if self._is_over.wait(_POLL_SECONDS):
                break
        return False

    def _name(self, receipts: list[dict[str, Any]]) -> None:
        known = {self.staged.path / name: record for records in receipts for name, record in records.items()}
        self._checkpoints.add(self.staged.path, self.step, known)

    def is_done(self) -> bool:
        """Whether `finish` would not wait for a disk. Every rank must call this."""
        return not self._cluster.any(not self._sealed.done())

    def finish(self) -> None:
        """Wait until it has its name, or raise on all ranks what has prevented that. Every rank must call this."""
        cluster, output = self._cluster, self.staged.path.parent
        try:
            with cluster.together(), writing(output):
                own = self._sealed.result()
            receipts = cluster.gather(own)
            self._is_over.set()
            with cluster.together(), writing(output):
                if not self._named.result() and cluster.is_first:
                    self._name(receipts)
        finally:
            self._end()

    def leave(self) -> None:
        """After a failure that the ranks cannot meet on: give the others a little time to seal their parts."""
        with suppress(Exception):
            self._sealed.result()
            self._named.result(_PATIENCE_SECONDS)
        self._end()

    def _end(self) -> None:
        self._is_over.set()
        wait([self._named])
        for path in (self.staged.path, self._receipts):
            discard(path, self._cluster)
