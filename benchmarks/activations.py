"""The dry run's estimate of the activations against a measurement: python benchmarks/activations.py"""

import io
import json
import os
import runpy
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any
from unittest import mock

import fire
import torch
from allocations import bytes_held
from watched_run import MODEL, watched_run

from shardtune.assets import shipped_path
from shardtune.distributed.backend import PlainBackend
from shardtune.options.recipes import PretrainOptions
from shardtune.run.memory_plan import MemoryPlan

ENCODER = "distilbert/distilbert-base-uncased"
CASES: dict[str, dict[str, Any]] = {
    "LoRA": {},
    "DoRA": {"use_dora": True},
    "LoRA with checkpointing": {"gradient_checkpointing": True},
    "LoRA with dropout": {"lora_dropout": 0.1},
    "LoRA on the plain path": {"fast_path": False},
    "Full fine-tuning": {"finetuning_type": "full"},
    "DistilBERT, masked, full": {"finetuning_type": "full", "model_name_or_path": ENCODER},
}


def estimated(options: dict[str, Any]) -> float:
    """Bytes for each token."""
    found: list[Any] = []
    with mock.patch.object(MemoryPlan, "estimates", lambda _, work, is_rough: found.append(work) or []):
        checked = PretrainOptions(**options, output_dir="unused", dry_run=True, gpus_per_node=0)
        with redirect_stdout(io.StringIO()):
            runpy.run_path(str(shipped_path("train/pretrain.py")))["pretrain"](checked)
    return float(found[0].token_bytes)


def peak(options: dict[str, Any], rows: int) -> tuple[int, int]:
    """The tokens of a micro-batch of so many rows, and the most bytes that it adds, by the allocator's own events."""
    accumulate, found = PlainBackend.accumulate, []

    def watched(backend: PlainBackend, batch: Any, *arguments: Any) -> Any:
        for parameter in backend._trained:  # as after a step's first micro-batch
            parameter.grad = torch.zeros_like(parameter)
        with bytes_held() as totals:
            loss = accumulate(backend, batch, *arguments)
        found.append((sum(len(row.ids) for row in batch), max(totals)))
        return loss

    with mock.patch.object(PlainBackend, "accumulate", watched):
        watched_run(lambda *_: None, recipe="pretrain", **options, global_batch_size=rows, max_steps=1, save_steps=0)
    return found[0]


def main(model: str = MODEL, row_tokens: int = 256, rows: int = 2) -> None:
    """Measured is the growth of a micro-batch's peak from `rows` rows to twice as many, for each added token.

    Checkpointing gets more rows. With few, its peak is at the head's chunk of logits, and not in the backward pass.
    """
    os.environ["ACCELERATE_USE_CPU"] = "true"
    print("| Run | Estimated KiB a token | Measured | Estimate / measurement |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        dataset = Path(folder, "rows.jsonl")
        dataset.write_text(json.dumps({"text": " ".join(map(str, range(32 * rows * row_tokens)))}))
        for name, settings in CASES.items():
            options = {"model_name_or_path": model, "dataset": str(dataset), "cutoff_len": row_tokens, "shuffle": False}
            count = rows * (4 if "gradient_checkpointing" in settings else 1)
            options |= {"micro_batch_tokens": 2 * count * row_tokens} | settings
            (few, low), (many, high) = peak(options, count), peak(options, 2 * count)
            ours, real = estimated(options), (high - low) / (many - few)
            print(f"| {name} | {ours / 1024:,.0f} | {real / 1024:,.0f} | {ours / real:.2f} |", flush=True)


if __name__ == "__main__":
    fire.Fire(main)
