"""Kills two-rank ZeRO-3 runs with SIGKILL at seeded random moments, and compares what they end on with a whole run.

python benchmarks/kills.py [--sharded]

The whole run is an `accelerate launch`. The others use the launcher behind that, torch's, in a fork of this process,
because importing the libraries anew for each kill would take most of the time.
"""

import gc
import multiprocessing
import os
import random
import runpy
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from importlib import import_module
from io import StringIO
from pathlib import Path
from typing import Any

os.environ.update(OMP_NUM_THREADS="1", ACCELERATE_USE_CPU="true", DS_ACCELERATOR="cpu")  # threads do not survive a fork

import fire
import psutil
from accelerate import PartialState
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from shardtune.checkpoint import staging
from shardtune.output.atomic import SCRATCH
from shardtune.output.checkpoint_directory import verify

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from runs import RECIPE, Output, assert_same_run, command, flags, free_port, launcher, sft, wait_until
from tiny import EVAL_ROWS, ROWS, save_model, write_pairs

STEPS = 18
SETTINGS = {
    "zero_stage": 3,
    "use_dora": True,
    "lora_dropout": 0.1,
    "learning_rate": 2e-3,
    "global_batch_size": 3,
    "max_steps": STEPS,
    "swa_epoch_start": 3,
    "swa_lrs": 1e-3,
    "save_steps": 1,
    "save_total_limit": 1,
    "resume_from_checkpoint": "auto",
}


def arguments(inputs: dict[str, str], output: Output) -> list[str]:
    return [RECIPE, *flags(**inputs, **SETTINGS, output_dir=output.path)]


def run_rank(words: list[str]) -> None:
    sys.argv = words
    runpy.run_path(RECIPE, run_name="__main__")


def run_launcher(words: list[str], log: Path) -> None:
    with open(log, "w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    meeting = {"rdzv_backend": "static", "rdzv_endpoint": f"127.0.0.1:{free_port()}", "rdzv_configs": {"rank": 0}}
    elastic_launch(LaunchConfig(1, 1, 2, run_id="kills", max_restarts=0, start_method="fork", **meeting), run_rank)(
        words
    )


@contextmanager
def launched(inputs: dict[str, str], output: Output) -> Iterator[Any]:
    log = output.path.with_suffix(".log")
    job = multiprocessing.get_context("fork").Process(target=run_launcher, args=(arguments(inputs, output), log))
    job.start()
    try:
        yield job
    except BaseException as error:
        error.add_note(log.read_text()[-3000:])
        with suppress(psutil.NoSuchProcess):
            for process in (*psutil.Process(job.pid).children(), job):
                process.kill()
        raise


def finish(inputs: dict[str, str], output: Output) -> Output:
    with launched(inputs, output) as job:
        job.join(180)
        assert job.exitcode == 0
    return output


def kill(inputs: dict[str, str], output: Output, step: int, delay: float, only_rank: int | None) -> bool:
    """Kill one rank or the whole job, so long after it has logged this step. False if the run finished first."""
    listing, began = output.path / "files.json", time.time()
    with launched(inputs, output) as job:

        def is_due() -> bool:
            return listing.exists() and listing.stat().st_mtime > began and output.count_steps() >= step

        wait_until(lambda: not job.is_alive() or is_due(), pause=0.002)
        assert job.exitcode in (None, 0)
        ranks = []
        with suppress(psutil.NoSuchProcess, IndexError):
            ranks = psutil.Process(job.pid).children()
            time.sleep(delay)
            for victim in (job, *ranks) if only_rank is None else [ranks[only_rank]]:
                victim.kill()
        wait_until(lambda: not job.is_alive() and not any(map(is_running, ranks)), 60)
    return not (output.path / "summary.json").exists()


def is_running(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    return False


def main(kills: int = 200, per_run: int = 5, seed: int = 0, sharded: bool = False) -> None:
    """With `sharded`, all weights are trained, and both ranks write their parts as they would of a large model."""
    if sharded:
        SETTINGS.update(finetuning_type="full", use_dora=False, lora_dropout=0)
        staging.SHARDED_FROM = 0
    chance = random.Random(seed)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        inputs = {
            "model_name_or_path": save_model(folder / "model", "llama"),
            "dataset": write_pairs(folder / "train.jsonl", ROWS),
            "eval_dataset": write_pairs(folder / "eval.jsonl", EVAL_ROWS),
        }
        whole = Output(folder / "whole")
        assert command(*launcher(), *arguments(inputs, whole)).returncode == 0
        with redirect_stdout(StringIO()):  # a run in this process imports what the libraries load on first use
            sft(**inputs, use_dora=True, max_steps=1, output_dir=folder / "warm-up")
        PartialState._reset_state()
        import_module("shardtune.distributed.zero.stage3")
        gc.freeze()
        cycle = whole.summary["seconds"] / STEPS  # a step and its checkpoint
        done = in_saves = runs = 0
        while done < kills:
            output, runs = Output(folder / f"run{runs}"), runs + 1
            for step in sorted(chance.choices(range(STEPS + 1), k=min(per_run, kills - done))):
                if not kill(inputs, output, step, chance.uniform(0, cycle), chance.choice([None, None, 0, 1])):
                    break
                done, in_saves = done + 1, in_saves + any(output.path.glob(f"{SCRATCH}*.partial/"))
                for saved in output.checkpoints:
                    verify(output.path / f"checkpoint-{saved}")
                assert max(output.checkpoints, default=0) >= output.count_steps() - 1 - sharded, "steps were lost"
            assert_same_run(finish(inputs, output), whole)
            print(
                f"run {runs}, {done} kills, {in_saves} in saves: resumed at {output.summary['resumed_at']}",
                flush=True,
            )
    print(f"{done} kills, {in_saves} of them seen inside a save. All {runs} runs ended bit for bit like the whole one.")


if __name__ == "__main__":
    fire.Fire(main)
