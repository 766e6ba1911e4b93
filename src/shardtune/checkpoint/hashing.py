"""Hashing the files of a sharded checkpoint on all ranks, before it is resumed."""

from contextlib import suppress
from pathlib import Path

from shardtune.checkpoint.staging import is_shared
from shardtune.distributed.cluster import Cluster
from shardtune.output.checkpoint_directory import Records, record_of
from shardtune.output.folder import RunFolder


def hash_for_resuming(folder: RunFolder, cluster: Cluster) -> None:
    """Ahead of `find_checkpoint`, for the one that it will try first. Every rank must call this."""
    files = cluster.broadcast(_sharded_files(folder) if cluster.is_first else None, 0)
    if cluster.world_size > 1 and files and is_shared(files[0], cluster):
        own: Records = {}
        for path in files[cluster.rank :: cluster.world_size]:
            with suppress(OSError):  # the first rank tries again, and reports it
                own[path] = record_of(path)
        folder.checkpoints.known = {path: record for some in cluster.gather(own) for path, record in some.items()}


def _sharded_files(folder: RunFolder) -> list[Path]:
    steps = folder.checkpoints.steps() if folder.continues else []
    checkpoint = folder.checkpoints.path(steps[-1]) if steps else folder.given_checkpoint
    return sorted(checkpoint.rglob("*.safetensors")) if checkpoint and any(checkpoint.glob("state/*-rank*")) else []
