"""A frozen rank and a lost node, on a real cluster of two nodes."""

import pytest
from runs import RECIPE, ROOT, Output, assert_same_run, command, flags, launcher, wait_until

import slurm as test_cluster

SBATCH, SCRIPT = ("sbatch", "--output", "log"), ROOT / "slurm/train.sbatch"
RUN = {"zero_stage": 3, "lora_dropout": 0.1, "learning_rate": 1e-3, "global_batch_size": 2, "swa_start": 8}
RUN |= {"max_steps": 60, "eval_steps": 100, "save_steps": 4, "save_total_limit": 1, "ddp_timeout": 10}


@pytest.fixture
def slurm(tmp_path):
    with test_cluster.required_cluster() as running:
        yield running
    print(*(path.read_text() for path in tmp_path.glob("log")))


def rank(slurm, number):
    (worker,) = (process for process in slurm.processes() if process.environ().get("RANK") == str(number))
    return worker


def test_a_frozen_rank_and_a_killed_node_end_on_the_undisturbed_weights(slurm, inputs, tmp_path):
    whole, output, log = Output(tmp_path / "whole"), Output(tmp_path / "out"), tmp_path / "log"
    assert not command(*launcher(), RECIPE, *flags(**inputs | RUN, output_dir=whole.path)).returncode
    job = slurm.submit(*SBATCH, "-N", 2, SCRIPT, RECIPE, *flags(**inputs | RUN, output_dir="out"), cwd=tmp_path)
    wait_until(lambda: output.count_steps() >= 6)
    rank(slurm, 0).suspend()  # its node then cannot tell the batch script, and the other must
    reached = output.count_steps()
    wait_until(lambda: output.count_steps() >= reached + 6)
    assert "no sign of life from rank 0 on node1" in log.read_text() and "after a stall (1 of" in log.read_text()

    slurm.kill_node(2)
    wait_until(lambda: "after the loss of a node (2 of" in log.read_text(), pause=0.2)
    slurm.start_node(2)
    assert slurm.wait_for_end(job).items() >= {"JobState": "COMPLETED", "Restarts": "2"}.items()
    assert len(output.summary["resumed_at"]) == 2 and not [*tmp_path.glob(".shardtune*")]
    assert_same_run(output, whole)


def test_a_job_that_always_stalls_comes_back_only_so_often(slurm, tmp_path):
    """The script stands in for a rank's report, which needs no torch."""
    stall = "import os, time; os.system('scancel -b -s $SHARDTUNE_STALL_SIGNAL $SLURM_JOB_ID'); time.sleep(600)"
    (tmp_path / "stall.py").write_text(stall)
    job = slurm.submit("env", "SHARDTUNE_MOST_REQUEUES=1", *SBATCH, SCRIPT, "stall.py", cwd=tmp_path)
    wait_until(
        lambda: (tmp_path / "log").exists() and "ends after a stall" in (tmp_path / "log").read_text(), pause=0.2
    )
    assert slurm.wait_for_end(job).items() >= {"JobState": "FAILED", "Restarts": "1"}.items()
