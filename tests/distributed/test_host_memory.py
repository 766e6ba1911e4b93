"""The host memory that `submit` asks for."""

from dataclasses import replace

import pytest
from runs import sft

from shardtune.distributed.host_memory import HostMemory, Loading, host_memory
from shardtune.distributed.memory import GIB, Workload
from shardtune.options.submission import Submission, standing_in
from shardtune.run import memory_plan
from shardtune.slurm.memory_request import is_chosen, memory_flags

# 16 GiB frozen in bf16, whose largest tensor has 1 GiB, and 1 GiB trained.
WORK = Workload([[2**28]], 2**33, 16 * GIB, 0, GIB, "adamw", False, 2**20, (0, 0), 100, 1600)
LOADING = Loading(files=16 * GIB, whole=17 * GIB)


def in_gib(work=WORK, loading=LOADING, stage=2, gpus=8):
    host = host_memory(work, loading, stage, 2 * max(gpus, 1), gpus, 1024, 0)
    return {name: size / GIB for name, size in vars(host).items()}


def test_each_part_by_hand():
    assert in_gib() == {"processes": 1 + 8 * 6, "training": 0, "loading": 16 + 8 * (17 + 4), "saving": 2}
    assert HostMemory(49 * GIB, 0, 184 * GIB, 2 * GIB).gib_to_ask == 294
    assert (
        in_gib(stage=3)["loading"] == in_gib(loading=replace(LOADING, goes_to_the_device=True))["loading"] == 16 + 8 * 4
    )
    assert in_gib(loading=replace(LOADING, files=0, largest=3 * GIB), stage=3)["loading"] == 8 * 4 * 3
    # A sixteenth each of: a master copy, two moments, and DeepSpeed's two buffers. And the one tensor's gradient.
    assert in_gib(replace(WORK, offloads_optimizer=True))["training"] == 8 * (5 / 16 + 1)
    snapshots = in_gib(replace(WORK, snapshot_bytes=32 * GIB, grown_bytes=3 * GIB))
    assert (snapshots["training"], snapshots["saving"]) == (16, 8)


def test_a_cpu_run_holds_everything_on_the_host():
    """The weights, the gradient, two moments, DDP's copy of the gradient, and 1,024 tokens of activations."""
    assert in_gib(stage=0, gpus=0) == {"processes": 3, "training": 17 + 1 + 2 + 1 + 1, "loading": 16 + 4, "saving": 2}


def test_a_dry_run_passes_its_figure_as_data(job, capsys, monkeypatch):
    found = []
    monkeypatch.setattr(memory_plan, "host_memory", lambda *own: found.append(own) or host_memory(*own))
    with standing_in(Submission(nodes=1, gpus_per_node=2)) as submission:
        sft(**job, finetuning_type="full", dry_run=True)
    (arguments,), text = found, capsys.readouterr().out
    host, work = host_memory(*arguments), arguments[0]
    whole = 4 * sum(work.trained)
    assert submission.host_gib == host.gib_to_ask
    assert (host.loading, host.saving) == (whole + 2 * 4 * work.largest_bytes, 2 * whole)
    assert f"in stage 2: {host.gib_to_ask} GiB with a margin" in text


@pytest.mark.parametrize("flag", ["--mem=0", "--mem", "--mem-per-cpu=4G", "--mem-per-gpu", "--exclusive=user"])
def test_the_users_own_choice_stands(flag):
    assert memory_flags(["no-sbatch-here", "--qos=high", flag], "script", lambda: 5) == []


def test_only_a_choice_of_size_counts():
    assert memory_flags(["no-sbatch-here", "--mem-bind=local"], "script", lambda: 5) == ["--mem=5G"]
    assert is_chosen([], {"SBATCH_MEM_PER_NODE": "8G"})
