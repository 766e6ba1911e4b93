"""The memory that a rank needs in each ZeRO stage, from counts alone. Imports no torch."""

from dataclasses import astuple, dataclass, replace
from itertools import accumulate, pairwise

GIB = 2**30
FEWEST_TOKENS, _MOST_TOKENS = 512, 32768
_FOR_ACTIVATIONS = 0.5  # of the free memory. The rest is for the allocator's gaps, the logits and gathered weights.
USABLE = 0.9  # of a device. The rest is for the allocator's gaps and the libraries' own memory.
ADVISED = 0.8  # the most that a recommendation takes, since an estimate may be too low
# DeepSpeed's default of 5e8 elements allocates 2 GB, mostly for an adapter that is a thousandth of that.
LARGEST_BUCKET = 50_000_000
# Under ZeRO-3, trained tensors up to the first size stay whole on each rank, up to the second in all (400 MB).
RESIDENT_TENSOR, RESIDENT_TOTAL = 1_000_000, 100_000_000
_FEWEST_GATHERED = 2**22  # elements. The time of a smaller collective is mostly latency.
_MOMENT_BYTES = {"adamw": 8, "adamw_8bit": 2 + 8 / 256, "sgd": 0}
_MOMENT_BYTES |= {"paged_adamw_32bit": 8, "paged_adamw_8bit": _MOMENT_BYTES["adamw_8bit"]}


@dataclass(frozen=True)
class Workload:
    """Counts are in elements, and the rest in bytes."""

    groups: list[list[int]]  # each trained tensor's elements
    frozen: int
    frozen_bytes: float
    unsharded_bytes: float  # of those, a quantised base's scales and a frozen vision tower
    largest_bytes: float  # of one tensor
    optim: str
    averages: int  # copies of the trained weights that SWA keeps
    token_bytes: float  # activations
    pass_bytes: tuple[float, ...]  # what a pass of any size takes, such as a chunk of logits: below stage 3, and in it
    longest_row: int
    step_tokens: int
    tokens_on_a_cpu: int = 1024  # the default of micro_batch_tokens there
    offloaded_token_bytes: float = 0  # more activations, on the host
    evaluation_bytes: float = 0  # the activations of the longest row that is evaluated, or of a batch of answers
    resident_bytes: float = 0  # what ZeRO-3 leaves whole on every rank
    bucket: int | None = None  # of gradients, if a DeepSpeed file sets its size
    layer: int = 0  # the elements that ZeRO-3 gathers for the largest layer
    layer_bytes: float = 0
    most_gathered: int | None = None  # if a DeepSpeed file sets it
    deepspeed_prefetches: bool = False
    gaps: float = 0  # that the allocator leaves between the activations, as a share of them
    sequence_size: int = 1  # so many ranks split each pass's tokens
    offloads_optimizer: bool = False
    offloads_weights: bool = False
    node_size: int = 1  # above 1, so many ranks share a second copy of the weights under ZeRO-3
    grown_bytes: float = 0  # the larger adapter of `swa_space weights`, while it stands in for the live one
    snapshot_bytes: float = 0  # on the hosts: what that is made from, and the copy of the best weights

    @property
    def trained(self) -> list[int]:
        return [size for group in self.groups for size in group]


@dataclass(frozen=True)
class Memory:
    """Bytes on the fullest device."""

    weights: float
    gradients: float
    optimizer: float
    average: float
    buffers: float
    activations: float

    @property
    def total(self) -> float:
        return float(sum(astuple(self)))


def gathered_ahead(layer: int) -> int:
    """The elements that ZeRO-3 fetches while a layer of so many computes, and keeps for a use soon after."""
    return max(layer, _FEWEST_GATHERED)


def bucket_size(trained: int, layer: int | None = None) -> int:
    """The gradients' elements in one collective. ZeRO-3, which gives its `layer`, sends no more than it gathers."""
    return min(trained, LARGEST_BUCKET if layer is None else min(LARGEST_BUCKET, gathered_ahead(layer)))


def tokens_within(free_bytes: float, per_token: float) -> int:
    """A power of two, so that a little more or less free memory seldom changes the packing."""
    tokens = int(min(max(free_bytes * _FOR_ACTIVATIONS / per_token, FEWEST_TOKENS), _MOST_TOKENS))
    return 1 << (tokens.bit_length() - 1)


def _touched(groups: list[list[int]], ranks: int) -> int:
    """ZeRO-2 cuts each group into equal parts. A rank keeps the whole gradient of any tensor that reaches its part."""
    held = [0] * ranks
    for sizes in groups:
        part = -(-sum(sizes) // ranks)
        for start, end in pairwise([0, *accumulate(sizes)]):
            for rank in range(start // part, (end - 1) // part + 1):
                held[rank] += end - start
    return max(held)


def _pass_tokens(work: Workload, ranks: int, micro_batch_tokens: int) -> int:
    return max(-(-work.longest_row // work.sequence_size), min(micro_batch_tokens, -(-work.step_tokens // ranks)))


def _gathered_bytes(work: Workload, weights: float) -> float:
    """The layer in use and the head, and the next layer as it arrives. DeepSpeed's prefetching holds more."""
    each, ahead = work.layer_bytes / max(work.layer, 1), gathered_ahead(work.layer)
    live = ahead if work.most_gathered is None else work.most_gathered
    live += 2 * ahead * work.deepspeed_prefetches
    return min(live * each + work.largest_bytes + work.resident_bytes, weights) + min(ahead * each, weights)


def memory_of(work: Workload, stage: int, ranks: int, micro_batch_tokens: int) -> Memory:
    whole = 4 * sum(work.trained)  # trained weights and their gradients are fp32
    shard = whole / ranks if stage else whole
    bucket = 4 * (work.bucket or bucket_size(sum(work.trained), work.layer if stage == 3 else None))
    weights = work.frozen_bytes + whole
    buffers = work.pass_bytes[stage == 3] + work.grown_bytes / (ranks if stage == 3 else 1)
    if stage == 3:
        share = 1 / ranks + (work.node_size > 1) / work.node_size
        sharded = (weights - work.unsharded_bytes) * share * (not work.offloads_weights)
        weights, buffers = sharded + work.unsharded_bytes, buffers + _gathered_bytes(work, weights)
    # DDP's buckets are a second copy of the gradients. ZeRO has one bucket, and flattens its shard for the update.
    buffers += bucket + shard if stage else whole * (ranks > 1)
    on_device = not (work.offloads_optimizer and stage)
    state = shard * (_MOMENT_BYTES[work.optim] / 4 + (stage in (1, 2)))  # these two update a copy of the shard
    gradients = whole if stage < 2 else (4 * _touched(work.groups, ranks) if stage == 2 else shard) * on_device
    average = shard * work.averages * on_device
    activations = max(_pass_tokens(work, ranks, micro_batch_tokens) * work.token_bytes, work.evaluation_bytes)
    return Memory(weights, gradients, state * on_device, average, buffers + work.gaps * activations, activations)


def on_the_host(work: Workload, stage: int, ranks: int, micro_batch_tokens: int = 0) -> float:
    """The bytes that each rank keeps off its device: what it offloads, and its pieces of the snapshots."""
    everything = memory_of(replace(work, offloads_optimizer=False, offloads_weights=False), stage, ranks, 0)
    moved = everything.total - memory_of(work, stage, ranks, 0).total
    if stage and work.offloads_optimizer:  # DeepSpeed stages a shard's weights and gradients in buffers of their own
        moved += 2 * 4 * sum(work.trained) / ranks
    moved += _pass_tokens(work, ranks, micro_batch_tokens) * work.offloaded_token_bytes
    return moved + work.snapshot_bytes / (ranks if stage else 1)


@dataclass(frozen=True)
class Fit:
    stage: int
    micro_batch_tokens: int
    memory: Memory
    fits: bool


def fit(
    work: Workload,
    stage: int,
    ranks: int,
    device_bytes: float,
    micro_batch_tokens: int | None = None,
    limit: float = USABLE,
) -> Fit:
    """Unless `micro_batch_tokens` is given: as many as the memory has ample room for, and a rank's rows can fill."""
    usable = device_bytes * limit
    if micro_batch_tokens is None:
        least = memory_of(work, stage, ranks, 0)
        share = 1 << max(2 * work.step_tokens // ranks, FEWEST_TOKENS).bit_length() - 1
        micro_batch_tokens = min(tokens_within(usable - least.total + least.activations, work.token_bytes), share)
    memory = memory_of(work, stage, ranks, micro_batch_tokens)
    return Fit(stage, micro_batch_tokens, memory, memory.total <= usable)
