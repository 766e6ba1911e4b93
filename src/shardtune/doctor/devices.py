"""Each rank has a device of its own, and none of the job's GPUs is left out."""

import os
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass

import torch

from shardtune.distributed.devices import HOW_TO_MEAN_THE_CPU, gpu_obstacle, means_the_cpu, names_devices, this_machine
from shardtune.distributed.launch import devices_asked
from shardtune.doctor.check import Result, Target
from shardtune.errors import counted
from shardtune.options.command_line import parent_command


@dataclass(frozen=True)
class RankDevice:
    """A rank's device."""

    host: str
    device: str
    model: str = "CPU"
    uuid: str | None = None
    gpus_in_sight: int = 0
    obstacle: str | None = None  # to the GPUs of a machine on which the rank has fallen back to the CPU


class Devices:
    name = "devices"
    needs: tuple[str, ...] = ()

    def run(self, target: Target) -> Result:
        return judge_devices(
            target.cluster.gather(_describe(target.hosts[target.cluster.rank], target.cluster.device)), target
        )


def _describe(host: str, device: torch.device) -> RankDevice:
    if device.type != "cpu":
        gpu = torch.cuda.get_device_properties(device)
        model = f"{gpu.name} ({gpu.total_memory / 2**30:.0f} GiB)"
        return RankDevice(host, str(device), model, str(gpu.uuid), torch.cuda.device_count())
    machine = this_machine()
    is_hidden = machine.visible is not None and not names_devices(machine.visible)
    is_meant = is_hidden or means_the_cpu(os.environ, devices_asked(parent_command()))
    return RankDevice(host, "cpu", obstacle=gpu_obstacle(machine) if machine.driver and not is_meant else None)


def judge_devices(devices: list[RankDevice], target: Target) -> Result:
    facts = {"ranks": [asdict(own) for own in devices]}
    if blocked := [rank for rank, own in enumerate(devices) if own.obstacle]:
        cause = f"{devices[blocked[0]].obstacle}\n{HOW_TO_MEAN_THE_CPU}"
        return Result("failed", f"There are GPUs that torch cannot use, for {target.name(blocked)}. {cause}", facts)
    users = defaultdict[str | None, list[int]](list)
    for rank, own in enumerate(devices):
        users[own.uuid].append(rank)
    if shared := [ranks for uuid, ranks in users.items() if uuid and len(ranks) > 1]:
        way = "Start one launcher on each machine, with no more ranks than it has GPUs."
        return Result("failed", f"One GPU is shared by {target.name(shared[0])}. {way}", facts)

    models, ranks_on = Counter(own.model for own in devices), Counter(own.host for own in devices)
    text = f"{counted(len(devices), 'rank')} on {counted(len(ranks_on), 'machine')}: "
    text += ", ".join(f"{count:,} on {model}" for model, count in models.items()) + "."
    if len(models) > 1:
        return Result("warning", f"{text} Every step waits for the slowest kind.", facts)
    if spare := next((own for own in devices if own.gpus_in_sight > ranks_on[own.host]), None):
        unused = f"Only {ranks_on[spare.host]} of the {spare.gpus_in_sight} GPUs of {spare.host} got a rank."
        return Result("warning", f"{text} {unused} Launch one rank for each, to check them all.", facts)
    return Result("ok", text, facts)
