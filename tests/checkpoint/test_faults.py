"""Real processes that are stopped, killed, starved of disk, or started twice."""

import os
import signal
import subprocess
import sys
from functools import partialmethod
from pathlib import Path
from unittest import mock

import psutil
import pytest
from runs import (
    RECIPE,
    ROOT,
    Output,
    assert_same_run,
    command,
    flags,
    free_port,
    launcher,
    outcome,
    sft,
    started,
    wait_until,
)

import shardtune
from shardtune.engine.passes import Passes
from shardtune.errors import Stopped, UserError
from shardtune.output import lock
from shardtune.output.checkpoint_directory import verify

ENDLESS = {"max_steps": 10**6, "global_batch_size": 2, "resume_from_checkpoint": "auto", "eval_steps": 10**6}


def training(output, process, beyond=0):
    wait_until(lambda: output.count_steps() > beyond + 1 or process.poll() is not None)
    assert process.poll() is None, outcome(process).stderr


def test_ctrl_c_saves_although_it_ends_the_pipes_reader_and_no_second_job_gets_in(job, monkeypatch):
    output = Output(job["output_dir"])
    with started(sys.executable, RECIPE, *flags(**job, **ENDLESS)) as process:
        training(output, process)
        monkeypatch.setattr(lock, "_PATIENCE", 0)
        for second in (ENDLESS, {"overwrite_output_dir": True}):
            with pytest.raises(UserError, match=f"in use by process {process.pid} on"):
                sft(**job, **second)
        process.stdout.close()
        training(output, process, output.count_steps())
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
        assert "Traceback" not in process.stderr.read()
    assert output.checkpoints[-1] == output.count_steps()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])  # the second kills the launcher outright
def test_a_signal_to_the_launcher_saves(job, number):
    output = Output(job["output_dir"])
    text = 'Costs $$5 at $local_rank, "$(id)"'
    with started(*launcher(), RECIPE, *flags(**job, **ENDLESS, system=text)) as process:
        training(output, process)
        process.send_signal(number)
        done = outcome(process, 60)
    assert f"after step {output.count_steps()} of" in done.stdout
    assert output.checkpoints[-1] == output.count_steps()
    assert text in (output.path / "run.yaml").read_text()


def test_a_dead_rank_ends_the_other_machines_too(job):
    topology = flags(main_process_ip="127.0.0.1", main_process_port=free_port(), num_processes=2)
    first, second = (
        [*launcher(*topology, "--machine_rank", rank, config=ROOT / "launch/multi_node.yaml"), RECIPE]
        for rank in (0, 1)
    )
    options = flags(**job, **ENDLESS, zero_stage=3)
    with started(*first, *options) as one, started(*second, *options) as other:
        training(Output(job["output_dir"]), one)
        other.children()[0].kill()
        survivor, victim = outcome(one, 60), outcome(other, 60)
    assert survivor.returncode and "error: Another rank has died" in survivor.stderr
    assert victim.returncode and "SIGKILL" in victim.stderr


@pytest.mark.parametrize("batch", [1, 4])  # in the live weights' evaluation, and in the average's
def test_a_request_does_not_wait_for_an_evaluation(job, tmp_path, batch):
    options = job | {"global_batch_size": 1, "eval_steps": 3, "swa_start": 1, "swa_space": "weights"}
    whole = sft(**options | {"output_dir": tmp_path / "whole"})
    calls, summed_loss = [], Passes._summed_loss

    def watched(passes, step, plan, run, when):
        calls.extend([when] * (when == "in the evaluation after step 3"))
        if len(calls) == batch:
            Path(job["output_dir"], "STOP").touch()
        return summed_loss(passes, step, plan, run, when)

    with mock.patch.object(Passes, "_summed_loss", watched), pytest.raises(Stopped, match="after step 3"):
        sft(**options)
    assert len(calls) == batch
    assert_same_run(sft(**options, resume_from_checkpoint="auto"), whole)


def test_every_launch_makes_a_step_before_it_stops(job, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDTUNE_JOB_DIR", str(tmp_path))
    (tmp_path / "stop").touch()
    for step in (1, 2):
        with pytest.raises(Stopped, match=f"time limit's warning after step {step}"):
            sft(**job, **ENDLESS)
        (tmp_path / "saved").unlink()
    stop, step = Path(job["output_dir"], "STOP"), shardtune.Trainer._step
    monkeypatch.setattr(shardtune.Trainer, "_step", lambda *own: (stop.touch(), step(*own))[1])
    with pytest.raises(Stopped):
        sft(**job, **ENDLESS)
    assert not (tmp_path / "saved").exists()


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk], check=False).returncode:
        (pytest.fail if os.environ.get("SHARDTUNE_REQUIRE_SLURM") else pytest.skip)("needs root, to mount a small disk")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_leaves_the_last_checkpoint_whole(job, small_disk):
    options = job | {"global_batch_size": 2, "save_steps": 1, "save_total_limit": 1, "resume_from_checkpoint": "auto"}
    whole, output = sft(**options), Output(small_disk / "out")
    size = sum(-(-path.stat().st_size // 4096) * 4096 for path in (whole.path / "checkpoint-4").rglob("*.*"))
    step = shardtune.Trainer._step

    def filling(trainer, room, *arguments):
        if trainer.state.position.steps == 2:
            (small_disk / "ballast").write_bytes(bytes(psutil.disk_usage(small_disk).free - room))
        return step(trainer, *arguments)

    for room in [0, *range(size - 4096, size - 130_000, -12_288)]:  # so that each kind of file is the one that fails
        with (
            mock.patch.object(shardtune.Trainer, "_step", partialmethod(filling, room)),
            pytest.raises(UserError, match=r"step 3 was not saved.*No space left.*checkpoint-2 is whole"),
        ):
            sft(**options | {"output_dir": output.path})
        assert output.checkpoints == [2] and verify(output.path / "checkpoint-2")
        assert not [*output.path.glob(".*")]
        (small_disk / "ballast").unlink()
    assert_same_run(sft(**options | {"output_dir": output.path}), whole)


@pytest.mark.parametrize("kind", [[], ["--sharded"]])
def test_kills_at_random_moments(tmp_path, kind):
    done = command(sys.executable, ROOT / "benchmarks/kills.py", "--kills", 3, *kind, timeout=500, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "3 kills" in done.stdout and "ended bit for bit" in done.stdout
