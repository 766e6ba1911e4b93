"""What ZeRO-3 and sequence parallelism save, on real CPU ranks, and how near the dry run is. The weights are random.

python benchmarks/sharding.py [--cases memory,speed,rows] [--model tinyllama]
"""

import io
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout, suppress
from pathlib import Path
from random import Random
from statistics import median
from typing import Any, NamedTuple
from unittest import mock

import fire
from shrunken import NARROW, ORIGINALS, new_tokenizer, save

from shardtune.assets import shipped_path
from shardtune.distributed.memory import GIB, memory_of
from shardtune.options.scripts import shipped_recipes
from shardtune.options.submission import NothingToTrain
from shardtune.run import dry_run

_TINY = NARROW | {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
_LETTERS = "abcdefghijklmnopqrstuvwxyz"  # each is a token


class Result(NamedTuple):
    peak: float  # GiB
    seconds: float  # of the median step after the first
    loss: float


class Bench:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def model(self, name: str, settings: dict[str, Any]) -> str:
        if not (self.folder / name).exists():
            save(settings | {"dtype": "bfloat16"}, new_tokenizer([]), self.folder / name)
        return str(self.folder / name / "model")

    def job(self, model: str, tokens: int, rows: int, steps: int, **options: Any) -> dict[str, Any]:
        """Rows of exactly so many tokens, of which nearly all are trained."""
        draw, data = Random(0), self.folder / f"{tokens}x{rows * steps}.jsonl"
        texts = ("".join(draw.choices(_LETTERS, k=tokens)) for _ in range(rows * steps))
        data.write_text("".join(json.dumps({"prompt": text[:4], "completion": text}) + "\n" for text in texts))
        places = {"model_name_or_path": model, "dataset": str(data), "output_dir": str(self.folder / "out")}
        sizes = {"cutoff_len": tokens, "micro_batch_tokens": tokens, "global_batch_size": rows}
        return places | sizes | {"save_steps": 0, "overwrite_output_dir": True} | options

    def run(self, ranks: int, job: dict[str, Any]) -> Result:
        launch = ["-m", "accelerate.commands.launch", "--config_file", shipped_path("launch/cpu.yaml")]
        flags = [f"--{name}={value}" for name, value in job.items()]
        words = [sys.executable, *launch, "--num_processes", ranks, shipped_path("train/sft.py"), *flags]
        if (done := subprocess.run([*map(str, words)], capture_output=True, text=True)).returncode:
            sys.exit(done.stderr[-4000:])
        summary = json.loads(Path(job["output_dir"], "summary.json").read_text())
        _, *steps = map(json.loads, Path(job["output_dir"], "metrics.jsonl").read_text().splitlines())
        return Result(summary["peak_memory_bytes"] / GIB, median(line["seconds"] for line in steps), summary["loss"])

    def idle(self, ranks: int, **options: Any) -> float:
        """The peak of the same job on a model of next to no size."""
        return self.run(ranks, self.job(self.model("tiny", _TINY), 32, ranks, 2, **options)).peak


def planned(ranks: int, job: dict[str, Any]) -> float:
    """The dry run's total, in GiB."""
    script, found, stock = shipped_recipes()["sft"], [], dry_run.workload
    with (
        mock.patch.object(dry_run, "workload", lambda *arguments: found.append(stock(*arguments)) or found[-1]),
        redirect_stdout(io.StringIO()),
        suppress(NothingToTrain),
    ):
        script.function(script.options(**job, dry_run=True, nodes=ranks, gpus_per_node=0))
    return memory_of(found[0], job["zero_stage"], ranks, job["micro_batch_tokens"]).total / GIB


def _table(*names: str) -> Callable[..., None]:
    def row(*cells: Any) -> None:
        print("|", " | ".join(f"{one:.2f}" if isinstance(one, float) else str(one) for one in cells), "|", flush=True)

    print()
    row(*names)
    print("|---" * len(names) + "|")
    return row


def memory(bench: Bench, model: str) -> None:
    row = _table("Base, on 4 ranks", "Stage", "Peak GiB", "Of ZeRO-2's", "Dry run", "Dry run / peak")
    for name, base in {"16 bits": {}, "4 bits": {"quantization_bit": 4}}.items():
        options, peaks = {"dtype": "bf16", "gradient_checkpointing": True, **base}, []
        idle = bench.idle(4, zero_stage=2, **options)
        for stage in (2, 3):
            job = bench.job(model, 32, 4, 2, zero_stage=stage, **options)
            peaks.append(peak := bench.run(4, job).peak - idle)
            row(name, stage, peak, peak / peaks[0], plan := planned(4, job), plan / peak)


def speed(bench: Bench, model: str) -> None:
    """In fp32, since a CPU that emulates bf16 would compute so slowly that gathering seemed free."""
    row = _table("Stage, on 2 ranks", "Seconds a step", "Of ZeRO-2's speed", "Peak GiB with the process", "Loss")
    results = []
    for stage in (2, 3):
        results.append(found := bench.run(2, bench.job(model, 512, 2, 4, zero_stage=stage)))
        row(stage, found.seconds, results[0].seconds / found.seconds, found.peak, f"{found.loss:.6f}")


def rows(bench: Bench, _: str) -> None:
    row = _table("sequence_parallel_size", "Tokens in a row", "Peak GiB", "Dry run", "Dry run / peak")
    shape = {"hidden_size": 512, "intermediate_size": 1792, "num_hidden_layers": 16, "num_attention_heads": 16}
    shape |= {"num_key_value_heads": 4, "sliding_window": None}
    model, idle = bench.model("narrow", NARROW | shape), bench.idle(4, zero_stage=2)
    for size, tokens in ((1, 2048), (4, 3 * 2048)):
        job = bench.job(model, tokens, 4 // size, 2, zero_stage=2, sequence_parallel_size=size)
        job["micro_batch_tokens"] //= size
        row(size, tokens, peak := bench.run(4, job).peak - idle, plan := planned(4, job), plan / peak)


def main(cases: Sequence[str] | str = ("memory", "speed", "rows"), model: str = "tinyllama") -> None:
    """`model` is tinyllama (1.1B) or llama_1b (1.2B, with four times the vocabulary)."""
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder))
        base = bench.model(model, ORIGINALS[model] | {"tie_word_embeddings": model != "tinyllama"})
        for case in [cases] if isinstance(cases, str) else cases:
            {"memory": memory, "speed": speed, "rows": rows}[case](bench, base)


if __name__ == "__main__":
    fire.Fire(main)
