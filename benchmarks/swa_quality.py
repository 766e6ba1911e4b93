"""Held-out loss of the last iterate, the factor average and the exact average, over seeds and schedules.

python benchmarks/swa_quality.py GSM8K_TRAIN.jsonl GSM8K_TEST.jsonl
"""

import statistics
import tempfile
from pathlib import Path
from typing import Any

import fire
import torch
from watched_run import MODEL, watched_run

SETTINGS = {
    "columns": "prompt=question,response=answer",
    "global_batch_size": 4,
    "learning_rate": 5e-4,
    "swa_start": 0.5,
    "swa_every": 4,
    "swa_space": "weights",
}


def three_losses(**options: Any) -> list[float]:
    """All from one run: it makes the exact average, and the factors are averaged here from the same snapshots."""
    snapshots: list[list[torch.Tensor]] = []
    of_factors = []

    def trained(trainer: Any) -> list[torch.Tensor]:
        return [parameter.data for group in trainer.groups for parameter in group["params"]]

    def on_step(trainer: Any, line: dict[str, Any]) -> None:
        if line["swa_snapshots"] > len(snapshots):
            snapshots.append([tensor.clone() for tensor in trained(trainer)])

    def before_averaging(trainer: Any) -> None:
        for tensor, *history in zip(trained(trainer), *snapshots, strict=True):
            tensor.copy_(torch.stack(history).mean(0))
        of_factors.append(trainer.evaluate()["eval_loss"])

    summary = watched_run(on_step, before_averaging, **SETTINGS, **options)
    return [summary["initial_eval_loss"], summary["last_eval_loss"], *of_factors, summary["eval_loss"]]


def main(train: str, test: str, model: str = MODEL, rows: int = 200, test_rows: int = 64, seeds: int = 3) -> None:
    print("| Schedule | Seed | Before | Last iterate | Factor average | Exact average |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        held_out = Path(folder, "held_out.jsonl")
        held_out.write_bytes(b"".join(Path(test).read_bytes().splitlines(keepends=True)[:test_rows]))
        data = {"model_name_or_path": model, "dataset": train, "eval_dataset": str(held_out), "max_samples": rows}
        for schedule in ("constant", "cosine"):
            runs = []
            for seed in range(1, seeds + 1):
                runs.append(three_losses(**data, lr_scheduler_type=schedule, seed=seed))
                print(f"| {schedule} | {seed} |", *(f"{loss:.4f} |" for loss in runs[-1]), flush=True)
            print(f"| {schedule} | mean |", *(f"{statistics.mean(column):.4f} |" for column in zip(*runs, strict=True)))


if __name__ == "__main__":
    fire.Fire(main)
