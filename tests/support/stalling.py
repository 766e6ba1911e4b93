"""One of two ranks of a user's script, with a fault in the third step. The first argument names it.

On Gloo a rank notices a closed connection by itself. On NCCL it would wait, as `wait_for_ever` does here.
"""

import asyncio
import os
import signal
import sys
import time

from shardtune.startup import importing_torch

with importing_torch():
    import torch
    from torch import distributed, nn

    from shardtune import Objective, Trainer, TrainOptions

FAULT, RANK, steps = sys.argv[1], int(os.environ["RANK"]), []


def wait_for_ever(*_):
    time.sleep(3600)


class Faulty(Objective):
    def loss(self, model, rows):
        if len(steps) == 2:
            match FAULT, RANK:
                case ("killed", 1) | ("first killed", 0):
                    os.kill(os.getpid(), signal.SIGKILL)
                case "first frozen", 0:
                    os.kill(os.getpid(), signal.SIGSTOP)
                case ("killed", 0) | ("first killed" | "hangs", 1):
                    wait_for_ever()
        return model(torch.ones(1)).sum()


def on_step(line):
    steps.append(line)
    match FAULT, RANK, len(steps):
        case "error" | "error in a collective", 1, 2:
            raise OSError("the disk is gone")
        case "error", 0, 2:
            wait_for_ever()


async def connect_late(*address, connect=asyncio.open_connection, **settings):
    """On a busy machine, three steps can be over before the watch's thread has connected."""
    await asyncio.sleep(3)
    return await connect(*address, **settings)


if (FAULT, RANK) == ("killed", 1):
    asyncio.open_connection = connect_late
distributed.destroy_process_group = wait_for_ever
options = TrainOptions(max_steps=5, **({"ddp_timeout": 5} if FAULT in ("hangs", "first frozen") else {}))
Trainer(nn.Linear(1, 1), Faulty(), [0, 1], options).fit(on_step=on_step)
