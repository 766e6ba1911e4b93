"""The first of 512 ranks, on torch's fake process group, whose collectives do nothing. Its numbers mean nothing.

The arguments are a JSON list of the recipe's options, one run for each. It prints what each run's collectives were.
"""

import json
import os
import sys
from collections import Counter
from unittest import mock

import libraries  # noqa: F401
from runs import sft
from torch import distributed
from torch.testing._internal.distributed.fake_pg import FakeStore

RANKS = 512
os.environ.update(WORLD_SIZE=str(RANKS), RANK="0", LOCAL_RANK="0", LOCAL_WORLD_SIZE="8", ACCELERATE_USE_CPU="true")
os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # Accelerate asks for them, and nothing connects
distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
gather, gathers = distributed.ProcessGroup.all_gather_single, Counter()


def counted(group, output, part, *arguments):
    assert output.numel() == part.numel() * group.size() and output.dtype == part.dtype
    gathers[group.size()] += 1
    return gather(group, output, part, *arguments)


found = []
with mock.patch.object(distributed.ProcessGroup, "all_gather_single", counted):
    for options in json.loads(sys.argv[1]):
        sft(**options)
        found.append(dict(gathers))
        gathers.clear()
print(json.dumps(found))
