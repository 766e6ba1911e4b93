"""Kills two-rank ZeRO-3 runs with SIGKILL at seeded random moments, and compares what they end on with a whole run.

python benchmarks/kills.py
"""

import os
import random
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import fire
import psutil

from shardtune.engine.checkpoints.shelf import verify
from shardtune.engine.durable import STAGING

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from runs import RECIPE, Output, assert_same_run, command, flags, launcher, outcome, started, wait_until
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


def launch(inputs: dict[str, str], output: Output) -> list[Any]:
    return [*launcher(), RECIPE, *flags(**inputs, **SETTINGS, output_dir=output.path)]


def finish(inputs: dict[str, str], output: Output) -> Output:
    done = command(*launch(inputs, output))
    assert done.returncode == 0, done.stderr
    return output


def kill(inputs: dict[str, str], output: Output, step: int, delay: float, only_rank: int | None) -> bool:
    """Kill one rank or the whole job, so long after it has logged this step. False if the run finished first."""
    listing, began = output.path / "files.json", time.time()
    with started(*launch(inputs, output)) as job:

        def is_due() -> bool:
            return listing.exists() and listing.stat().st_mtime > began and output.count_steps() >= step

        wait_until(lambda: job.poll() is not None or is_due(), pause=0.002)
        assert job.poll() in (None, 0), outcome(job).stderr
        with suppress(psutil.NoSuchProcess, IndexError):
            ranks = job.children()
            time.sleep(delay)
            for victim in (*ranks, job) if only_rank is None else [ranks[only_rank]]:
                victim.kill()
        outcome(job, 60)
    return not (output.path / "summary.json").exists()


def main(kills: int = 50, per_run: int = 5, seed: int = 0) -> None:
    chance = random.Random(seed)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        inputs = {
            "model_name_or_path": save_model(folder / "model", "llama"),
            "dataset": write_pairs(folder / "train.jsonl", ROWS),
            "eval_dataset": write_pairs(folder / "eval.jsonl", EVAL_ROWS),
        }
        whole = finish(inputs, Output(folder / "whole"))
        cycle = whole.summary["seconds"] / STEPS  # a step and its checkpoint
        done = in_saves = runs = 0
        while done < kills:
            output, runs = Output(folder / f"run{runs}"), runs + 1
            for step in sorted(chance.choices(range(STEPS + 1), k=min(per_run, kills - done))):
                if not kill(inputs, output, step, chance.uniform(0, cycle), chance.choice([None, None, 0, 1])):
                    break
                done, in_saves = done + 1, in_saves + os.path.exists(output.path / STAGING)
                for saved in output.checkpoints:
                    verify(output.path / f"checkpoint-{saved}")
                assert max(output.checkpoints, default=0) >= output.count_steps() - 1, "more than a step was lost"
            assert_same_run(finish(inputs, output), whole)
            print(f"run {runs}: resumed after steps {output.summary['resumed_at']}", flush=True)
    print(f"{done} kills, {in_saves} of them seen inside a save. All {runs} runs ended bit for bit like the whole one.")


if __name__ == "__main__":
    fire.Fire(main)
