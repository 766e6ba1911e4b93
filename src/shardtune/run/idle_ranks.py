"""A warning for a job that has more ranks than a step has rows."""

from shardtune.console import warn
from shardtune.data.loading import Examples
from shardtune.errors import counted
from shardtune.options.sharding import Sharding
from shardtune.options.training import TrainOptions


def warn_of_idle_ranks(options: TrainOptions, sharding: Sharding, data: Examples, resumes: bool = False) -> None:
    """`options` has the batch that the run will use, which is the checkpoint's if it `resumes`."""
    batch, ranks = options.global_batch_size or 1, sharding.ranks
    rows = batch if data.stream else min(batch, len(data.train))
    if (busy := rows * sharding.sequence_size) >= ranks:
        return
    fewer = f"at most {counted(busy, 'rank')}"
    if not data.stream and len(data.train) * sharding.sequence_size < ranks:
        way = f"The data has only {counted(len(data.train), 'row')}, so use {fewer}."
    elif resumes:
        way = f"A resumed run keeps its global_batch_size, so use {fewer}, or start a new run with a larger batch."
    else:
        enough = ranks // sharding.sequence_size
        way = f"Raise global_batch_size to {enough:,} or more, which makes fewer and larger steps, or use {fewer}."
    shards = " They only hold their shards of the weights." * (sharding.stage == 3)
    warn(
        f"A step has {counted(rows, 'row')}, so {ranks - busy:,} of the {ranks:,} ranks will have nothing to "
        f"train on.{shards} {way}"
    )
