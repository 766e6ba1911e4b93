"""GPUs that were given and cannot be used. The machines are descriptions, since CI has no GPU."""

import sys
from dataclasses import replace

import pytest
import torch
from runs import RECIPE, ROOT, Output, command, flags, sft

from shardtune.distributed.devices import Machine, check_gpus, driver_version, gpu_obstacle, this_machine
from shardtune.distributed.launch import devices_asked
from shardtune.errors import UserError

CUDA_13 = Machine("2.13.0", "13.0", driver="580.95.05")
H100 = replace(CUDA_13, usable=8, architectures=["sm_75", "sm_80", "sm_86", "sm_90"], capability=(9, 0))
without_gpus = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a process that has no GPU")


def launch(*words):
    return devices_asked(["python", "-m", "accelerate.commands.launch", *map(str, words), "train.py", "--cpu"])


def from_file(name, *words):
    return launch("--config_file", ROOT / "launch" / f"{name}.yaml", *words)


@pytest.mark.parametrize(
    ("machine", "words"),
    [
        (Machine("2.13.0+cpu", None), ["is a CPU build", "torch==2.13.0+cu130"]),
        (Machine("2.13.0+cpu", None, driver="550.54"), ["is a CPU build", "torch==2.13.0+cu126"]),
        (replace(CUDA_13, driver="550.54"), ["needs driver 580 or later", "has 550.54", "/whl/cu126"]),
        (replace(CUDA_13, driver="470.82"), ["has 470.82", "Have the driver updated"]),
        (replace(CUDA_13, visible=""), ["CUDA_VISIBLE_DEVICES is '', which hides"]),
        (replace(CUDA_13, visible="NoDevFiles"), ["hides them all"]),
        (replace(CUDA_13, visible="9"), ["CUDA_VISIBLE_DEVICES (9) exist"]),
        (replace(CUDA_13, driver=None), ["Neither torch nor nvidia-smi"]),
        (replace(H100, gpu_name="V100", capability=(7, 0)), ["no kernels for the V100 (sm_70)", "cu126"]),
        (replace(H100, gpu_name="B200", capability=(10, 0)), ["(sm_100)", "cu130"]),
    ],
)
def test_the_cause_and_the_way_out_are_named(machine, words):
    assert all(word in gpu_obstacle(machine) for word in words), gpu_obstacle(machine)


def test_a_gpu_that_the_build_can_run_on_is_no_obstacle():
    later = replace(H100, capability=(12, 0), architectures=["sm_90a", "compute_90"])
    rocm = replace(H100, cuda=None, is_rocm=True, architectures=["gfx942"])
    assert [gpu_obstacle(machine) for machine in (H100, replace(H100, capability=(8, 9)), later, rocm)] == [None] * 4


@without_gpus
@pytest.mark.parametrize(
    ("environ", "asked", "sign"),
    [
        ({"SLURM_GPUS_ON_NODE": "8"}, ("multi_node",), "SLURM_GPUS_ON_NODE is 8"),
        ({"SLURM_JOB_GPUS": "0", "CUDA_VISIBLE_DEVICES": ""}, ("multi_node",), "SLURM_JOB_GPUS is 0"),
        ({"SLURM_GPUS_PER_NODE": "a100:4"}, ("multi_node",), "a100:4"),
        ({"CUDA_VISIBLE_DEVICES": "0"}, ("multi_node",), "CUDA_VISIBLE_DEVICES is 0"),
        ({}, ("multi_node", "--multi_gpu"), "multi_gpu"),
        ({}, ("cpu", "--gpu_ids", "0,1"), "gpu_ids 0,1"),
        ({}, ("multi_gpu",), "gpu_ids all"),
        ({}, ("single_gpu",), "gpu_ids all"),
    ],
)
def test_gpus_that_were_given_must_be_usable_unless_the_cpu_is_meant(environ, asked, sign):
    with pytest.raises(UserError, match=rf"(?s){sign}\).*ACCELERATE_USE_CPU=true"):
        check_gpus(environ, from_file(*asked))
    check_gpus(environ | {"ACCELERATE_USE_CPU": "true"}, from_file(*asked))
    check_gpus(environ, from_file("cpu"))


@without_gpus
def test_a_cpu_node_is_not_refused():
    for nothing in ("", "-1", "NoDevFiles"):
        environ = {"CUDA_VISIBLE_DEVICES": nothing, "SLURM_GPUS_ON_NODE": "0", "SLURM_GPUS_PER_NODE": "a100:0"}
        assert check_gpus(environ | {"SLURM_JOB_ID": "7"}, from_file("multi_node")) is None


def test_the_driver_is_read_from_nvidia_smi(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert driver_version() is None
    (tool := tmp_path / "nvidia-smi").touch(0o755)
    for script, expected in (("echo 550.54.15; echo 550.54.15", "550.54.15"), ("echo No devices; exit 6", None)):
        tool.write_text(f"#!/bin/sh\n{script}\n")
        assert driver_version() == expected


@without_gpus
def test_a_run_on_allocated_gpus_does_not_train_on_the_cpu(job, monkeypatch):
    monkeypatch.delenv("ACCELERATE_USE_CPU")
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "8")
    with pytest.raises(UserError, match="This run was given GPUs"):
        sft(**job)
    sft(**job, dry_run=True)
    assert not Output(job["output_dir"]).path.exists()


@pytest.mark.gpu
def test_a_real_gpu_is_usable_and_a_hidden_one_is_named(job):
    machine = this_machine(with_driver=True)
    assert gpu_obstacle(machine) is None and machine.driver and machine.capability == torch.cuda.get_device_capability()
    done = command(sys.executable, RECIPE, *flags(**job), env={"SLURM_GPUS_ON_NODE": "1"})
    assert done.returncode == 2 and "which hides them all" in done.stderr
