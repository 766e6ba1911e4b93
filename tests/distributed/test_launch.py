"""Real launches: each gives the ranks that were asked for, or an error."""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import stock
import torch
from accelerate.commands.config import load_config_from_file
from runs import LIKE_STOCK, RECIPE, ROOT, Output, command, flags, free_port, launcher

from shardtune.distributed.launch import check_launch
from shardtune.errors import UserError

SGD = flags(**LIKE_STOCK, optim="sgd", learning_rate=0.05)


def assert_trained(job, done, world_size, zero_stage):
    assert done.returncode == 0, done.stderr
    output = Output(job["output_dir"])
    assert (output.summary["world_size"], output.summary["zero_stage"]) == (world_size, zero_stage)
    weights = stock.train(job["model_name_or_path"], optim="sgd", rate=0.05, lora={})[0]
    torch.testing.assert_close(output.adapter, weights, atol=1e-5, rtol=0)
    assert done.stdout.count("step 6/6  loss") == 1


def test_zero_3_without_a_launcher_and_without_slow_imports_that_it_does_not_use(job):
    done = command(sys.executable, "-X", "importtime", RECIPE, *flags(**job, zero_stage=3), *SGD)
    assert_trained(job, done, 1, 3)
    slow = {"deepspeed", "bitsandbytes", "torch._inductor.compile_fx"}
    assert slow & {*done.stderr.split()} == {"deepspeed"}


def test_three_ranks_with_the_launchers_own_deepspeed_settings(job):
    start = launcher("--num_processes", 3, "--zero_stage", 3, "--offload_optimizer_device", "cpu")
    assert_trained(job, command(*start, RECIPE, *flags(**job), *SGD), 3, 3)


def test_the_multi_gpu_launchers_copies_are_joined(job):
    start = launcher("--multi_gpu", "--num_processes", 2, config=None)
    assert_trained(job, command(*start, RECIPE, *flags(**job), *SGD, env={"ACCELERATE_USE_CPU": "true"}), 2, 0)


@pytest.mark.exhaustive  # the SLURM tests launch from this file, and test_faults.py does so by hand
def test_two_machines(job):
    topology = flags(main_process_ip="127.0.0.1", main_process_port=free_port(), num_processes=2)

    def machine(rank):
        start = launcher(*topology, "--machine_rank", rank, config=ROOT / "launch" / "multi_node.yaml")
        return command(*start, RECIPE, *flags(**job), *SGD)

    with ThreadPoolExecutor() as pool:
        first, second = pool.map(machine, (0, 1))
    assert second.returncode == 0, second.stderr
    assert_trained(job, first, 2, 2)


def test_fewer_ranks_than_asked_is_an_error(job):
    done = command(*launcher("--cpu", "--num_processes", 2, config=None), RECIPE, *flags(**job))
    assert done.returncode != 0
    assert "asked for 2 processes and started 1" in done.stderr
    assert not Output(job["output_dir"]).path.exists()


@pytest.mark.parametrize(
    "environ",
    [
        {"SLURM_STEP_NUM_TASKS": "2"},
        {"SLURM_STEP_NUM_TASKS": "2", "WORLD_SIZE": "8", "GROUP_WORLD_SIZE": "1"},
        {"OMPI_COMM_WORLD_SIZE": "2"},
        {"RANK": "1"},
    ],
)
def test_unjoined_copies_are_an_error(environ):
    with pytest.raises(UserError, match="joined"):
        check_launch(environ)
    check_launch(environ | {"WORLD_SIZE": "8", "GROUP_WORLD_SIZE": "2"})


def assert_one_error_without_a_traceback(done):
    assert done.returncode != 0
    assert [line[:6] for line in done.stderr.splitlines() if line.startswith("error")] == ["error:"]
    assert "exitcode  : 2" in done.stderr
    assert "Traceback (most recent call last)" not in done.stderr


@pytest.mark.parametrize(
    "mistake", [{"lora_rnak": 4}, pytest.param({"lr_multipliers": "nothing=2"}, marks=pytest.mark.exhaustive)]
)
def test_a_users_error_is_printed_once_without_a_traceback(job, mistake):
    assert_one_error_without_a_traceback(command(*launcher(), RECIPE, *flags(**job, **mistake)))


def test_weights_of_the_wrong_size_are_refused_under_zero_3(job, tmp_path):
    resized = shutil.copytree(job["model_name_or_path"], tmp_path / "resized")
    (resized / "config.json").write_text((resized / "config.json").read_text().replace(": 261", ": 300"))
    done = command(*launcher(), RECIPE, *flags(**job | {"model_name_or_path": resized}, zero_stage=3))
    assert "do not have the sizes in its config: model.embed_tokens.weight" in done.stderr
    assert_one_error_without_a_traceback(done)


def test_launch_files_hold_topology_only():
    configs = {path.stem: load_config_from_file(str(path)) for path in (ROOT / "launch").iterdir()}
    ranks = {name: config.num_processes for name, config in configs.items()}
    assert ranks == {"cpu": 2, "single_gpu": 1, "multi_gpu": 8, "multi_node": 16}
    assert not any("zero_stage" in config.deepspeed_config for config in configs.values())
