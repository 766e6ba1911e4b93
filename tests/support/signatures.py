"""What NCCL would hang on, as an error: the ranks compare each collective's name, sizes and types before it starts.

Each writes them to a shared file, and reads what the others have written so far. So the later of two ranks notices, and
none waits. Two tensors of one size can still be mixed up, so compare weights too.
"""

import mmap
import os
import re
import time
from contextlib import contextmanager
from functools import cache

import torch
from torch import distributed

_COLLECTIVE = re.compile(r"_?(all_?(reduce|gather|to_?all)|reduce|broadcast|gather|scatter|barrier).*")
_SLOT, _SLOTS = 256, 4096  # no rank gets that many collectives ahead of another


class CollectivesDiffer(AssertionError):
    pass


def _parts(value):
    if isinstance(value, list | tuple):
        return [part for item in value for part in _parts(item)]
    if isinstance(value, torch.Tensor):
        return [f"{value.numel()} {value.dtype}"]
    root, operation = getattr(value, "rootRank", None), getattr(value, "reduceOp", None)
    return [f"root {root}"] * (root is not None) + ([] if operation is None else [operation.op.name])


class Signatures:
    def __init__(self, path, rank, ranks):
        self.compared, self.waits = 0, False
        self._rank, self._ranks = rank, ranks
        with open(path, "a+b") as file:
            file.truncate(_SLOT * _SLOTS * self._ranks)
            self._shared = mmap.mmap(file.fileno(), 0)

    def _slot(self, rank):
        start = (self.compared % _SLOTS * self._ranks + rank) * _SLOT
        return slice(start, start + _SLOT)

    def compare(self, name, group, arguments):
        self.compared += 1
        number, own = b"%8d" % self.compared, self._slot(self._rank)
        text = ", ".join([name, f"{group.size()} ranks", *_parts(arguments)]).encode().ljust(_SLOT - 8)
        self._shared[own.start + 8 : own.stop] = text
        self._shared[own.start : own.start + 8] = number  # last, so that a numbered slot is whole
        for slot in map(self._slot, range(self._ranks)):
            while not (has_come := self._shared[slot.start : slot.start + 8] == number) and self.waits:
                time.sleep(0.001)
            if has_come and (other := self._shared[slot.start + 8 : slot.stop]) != text:
                raise CollectivesDiffer(f"The ranks' collectives differ: {text.strip()} and {other.strip()}")


_signatures = None


def compare_every_collective(folder):
    """Whatever goes through `torch.distributed`, from any library, ends in one of these methods."""
    global _signatures
    _signatures = Signatures(
        folder / f"signatures-{os.getppid()}", int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    )

    @cache
    def of_a_group(group):
        """Other groups make other calls, so each has a file of its own."""
        ranks = distributed.get_process_group_ranks(group)
        return Signatures(folder / f"signatures-{os.getppid()}-{group.group_name}-{ranks[0]}", group.rank(), len(ranks))

    def compared(name, method):
        def collective(group, *arguments, **keywords):
            among = _signatures if group.size() == distributed.get_world_size() else of_a_group(group)
            among.compare(name, group, [*arguments, *keywords.values()])
            return method(group, *arguments, **keywords)

        return collective

    for name in filter(_COLLECTIVE.fullmatch, dir(distributed.ProcessGroup)):
        setattr(distributed.ProcessGroup, name, compared(name, getattr(distributed.ProcessGroup, name)))


@contextmanager
def in_step():
    """All ranks then notice a difference, and can go on afterwards. Gives a function that counts the collectives."""
    before, _signatures.waits = _signatures.compared, True
    try:
        yield lambda: _signatures.compared - before
    finally:
        _signatures.waits = False
