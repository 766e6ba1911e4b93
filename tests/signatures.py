"""What NCCL would hang on, as an error: before each collective, the ranks compare its name, sizes and types.

They do so over a Gloo group of their own. It cannot see two tensors of one size being mixed up, so compare weights too.
"""

import json
import re
from contextlib import contextmanager
from functools import cache

import torch
from torch import distributed
from torch.utils._pytree import tree_leaves

_COLLECTIVE = re.compile(r"_?(all_?(reduce|gather|to_?all)|reduce|broadcast|gather|scatter|barrier).*")
_LONGEST = 512
_compared = [0]


class CollectivesDiffer(AssertionError):
    pass


@cache
def _second_group():
    store = distributed.PrefixStore("signatures", distributed.distributed_c10d._get_default_store())
    return distributed.ProcessGroupGloo(store, distributed.get_rank(), distributed.get_world_size())


def _compare(name, group, arguments):
    leaves = tree_leaves(arguments)
    tensors = [f"{leaf.numel()} {leaf.dtype}" for leaf in leaves if torch.is_tensor(leaf)]
    settings = [leaf.rootRank for leaf in leaves if hasattr(leaf, "rootRank")]
    settings += [leaf.reduceOp.op.name for leaf in leaves if hasattr(leaf, "reduceOp")]
    text = json.dumps([name, f"{group.size()} ranks", *tensors, *settings]).encode()
    assert len(text) <= _LONGEST
    with torch._C._DisableTorchDispatch():  # some tests count the collectives
        own = torch.frombuffer(bytearray(text.ljust(_LONGEST)), dtype=torch.uint8)
        every = [torch.empty_like(own) for _ in range(distributed.get_world_size())]
        _second_group().allgather([every], [own]).wait()
    found = [one.numpy().tobytes().decode().strip() for one in every]
    _compared[0] += 1
    if len(set(found)) > 1:
        raise CollectivesDiffer("The ranks' collectives differ: " + " | ".join(found))


def compare_every_collective():
    """Whatever goes through `torch.distributed`, from any library, ends in one of these methods."""

    def compared(name, method):
        def collective(group, *arguments, **keywords):
            _compare(name, group, [arguments, keywords])
            return method(group, *arguments, **keywords)

        return collective

    for name in filter(_COLLECTIVE.fullmatch, dir(distributed.ProcessGroup)):
        setattr(distributed.ProcessGroup, name, compared(name, getattr(distributed.ProcessGroup, name)))


@contextmanager
def counting():
    """Gives a list, which in the end holds the number of collectives that were compared."""
    before, found = _compared[0], []
    yield found
    found.append(_compared[0] - before)
