"""What averaging the factors at every step costs, in time and memory, in each ZeRO stage.

accelerate launch --config_file launch/cpu.yaml benchmarks/swa_cost.py DATASET
"""

import gc
import statistics
import time
import warnings
from typing import Any
from unittest import mock

import fire
import torch
from watched_run import MODEL, watched_run

from shardtune.averaging.weight_average import WeightAverage
from shardtune.console import say


def tensor_bytes() -> int:
    """Of every tensor that is alive in this process."""
    gc.collect()
    with warnings.catch_warnings(action="ignore"):
        storages = [item.untyped_storage() for item in gc.get_objects() if isinstance(item, torch.Tensor)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def now() -> float:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()


def measure(**options: Any) -> tuple[float, float, int, int]:
    """The median seconds of a step and of a snapshot, the bytes that the run holds, and its trained parameters."""
    steps, snapshots, held, before, snapshot = [], [], [], tensor_bytes(), WeightAverage.snapshot

    def timed(average: WeightAverage) -> None:
        started = now()
        snapshot(average)
        snapshots.append(now() - started)

    def on_step(trainer: Any, line: dict[str, Any]) -> None:
        steps.append(line["seconds"])
        if line["step"] == trainer.total_steps:
            held.append(tensor_bytes() - before)

    with mock.patch.object(WeightAverage, "snapshot", timed):
        summary = watched_run(on_step, **options)
    return (
        statistics.median(steps),
        statistics.median(snapshots or [0]),
        held[0],
        summary.get("trainable_parameters", 1),
    )


def main(dataset: str, model: str = MODEL, steps: int = 5, batch: int = 4) -> None:
    options = {"model_name_or_path": model, "dataset": dataset, "use_dora": True, "global_batch_size": batch}
    options |= {"max_steps": steps, "max_samples": steps * batch}
    say(
        "| Stage | Step | Snapshot | Share of the step | Memory added | In fp32 copies of the rank's shard |\n"
        + "|---" * 6
        + "|"
    )
    for stage in range(4):
        plain = measure(**options, zero_stage=stage)[2]
        step, snapshot, held, parameters = measure(**options, zero_stage=stage, swa_start=1)
        shard = 4 * parameters / (torch.distributed.get_world_size() if stage else 1)
        added = held - plain
        say(
            f"| {stage} | {step:.1f} s | {snapshot * 1e3:.1f} ms | {snapshot / step:.3%} "
            f"| {added / 2**20:.1f} MiB | {added / shard:.2f} |"
        )


if __name__ == "__main__":
    fire.Fire(main)
