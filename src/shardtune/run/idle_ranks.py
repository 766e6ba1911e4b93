"""A warning for a job that has more ranks than a step has rows. A row is never split between ranks."""

from shardtune.console import warn
from shardtune.data.loading import Examples
from shardtune.errors import counted
from shardtune.options.sharding import Sharding
from shardtune.options.training import TrainOptions


def warn_of_idle_ranks(options: TrainOptions, sharding: Sharding, data: Examples, resumes: bool = False) -> None:
    """`options` has the batch that the run will use, which is the checkpoint's if it `resumes`."""
    batch, ranks = options.global_batch_size or 1, sharding.ranks
    rows = batch if data.stream else min(batch, len(data.train))
    if rows >= ranks:
        return
    fewer = f"at most {counted(rows, 'rank')}"
    if not data.stream and len(data.train) < ranks:
        way = f"The data has only {counted(len(data.train), 'row')}, so use {fewer}."
    elif resumes:
        way = f"A resumed run keeps its global_batch_size, so use {fewer}, or start a new run with a larger batch."
    else:
        way = f"Raise global_batch_size to {ranks:,} or more, which makes fewer and larger steps, or use {fewer}."
    shards = " They only hold their shards of the weights." * (sharding.stage == 3)
    warn(
        f"A step has {counted(rows, 'row')}, so {ranks - rows:,} of the {ranks:,} ranks will have nothing to "
        f"train on.{shards} {way}"
    )
