"""shardtune against TRL and LLaMA-Factory on the same rows: speed, peak memory, and whether the losses agree.

python benchmarks/speed.py DATA [--cases alpaca,dora,banking,...] [--llama_factory PYTHON]

DATA is a folder with alpaca_en_demo.json, banking77_train.csv and dpo_en_demo.json.
"""

import gc
import statistics
import sys
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

import datasets
import fire
import shrunken
import torch
import transformers
import workloads
from turns import Contestant, compete
from watched_run import MODEL
from workloads import DEVICE, Workload

# Relative, at every step. In bf16 a different order of summation alone changes the last bits.
AGREEMENT = {"loss": 1e-4, "grad_norm": 1e-3} if workloads.DTYPE == "float32" else {"loss": 1e-2, "grad_norm": 3e-2}


def peers(batches: Sequence[int], llama_factory: str | None, use_dora: bool, defaults: bool) -> list[Contestant]:
    """Tuned is without checkpointing, at each micro-batch size that may be the best, and on a GPU with Liger too."""
    kernels = [False, True] if DEVICE.type == "cuda" and find_spec("liger_kernel") else [False]
    found = []
    for name, trainer, python, no_checkpointing, liger in (
        ("TRL", "trl", sys.executable, {"gradient_checkpointing": False}, kernels),
        ("LLaMA-Factory", "llama_factory", llama_factory, {"disable_gradient_checkpointing": True}, [False]),
    ):
        if not python:
            continue
        name += ", DoRA" * use_dora
        for size, uses_liger in product(batches, liger):
            settings = no_checkpointing | {"per_device_train_batch_size": size, "use_liger_kernel": uses_liger}
            title = f"{name}, tuned (micro-batch {size}{', Liger' * uses_liger})"
            found.append(Contestant(title, trainer, settings, use_dora, python))
        if defaults:
            found.append(Contestant(f"{name}, default", trainer, {}, use_dora, python))
    return found


def ratios(contestant: Contestant, other: Contestant) -> list[float]:
    """How many times as fast as the other it was, in each step."""
    return [theirs["seconds"] / ours["seconds"] for ours, theirs in zip(contestant.steps, other.steps, strict=True)]


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def difference(contestant: Contestant, other: Contestant, key: str) -> float:
    return max(abs(ours[key] / theirs[key] - 1) for ours, theirs in zip(contestant.steps, other.steps, strict=True))


def table(title: str, heads: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n{title}\n")
    for cells in (heads, ["---"] * len(heads), *rows):
        print(f"| {' | '.join(cells)} |", flush=True)


def total(contestant: Contestant, key: str) -> float:
    return sum(step[key] for step in contestant.steps)


def peak(contestant: Contestant) -> str:
    return f"{contestant.steps[-1]['memory'] / 2**30:.2f}"


@dataclass
class Benchmark:
    data: Path
    model: str
    steps: int
    batch: int
    folder: Path
    faults: list[str] = field(default_factory=list)

    def run(self, rows: list[Any], entered: list[Contestant]) -> Workload:
        """Those that fail are taken out of `entered`. The first of each kind of adapter is the others' reference."""
        prepare = workloads.prepare_pairs if isinstance(rows[0], dict) else workloads.prepare
        workload = prepare(self.model, rows, self.batch, self.steps, self.folder)
        adapters = [workloads.starting_adapter(self.model, other.use_dora, self.folder) for other in entered]
        gc.collect()
        if DEVICE.type != "cpu":
            torch.accelerator.empty_cache()
        tasks = [workload.task | {"adapter": adapter} for adapter in adapters]
        compete(list(zip(entered, tasks, strict=True)), self.steps, self.folder)
        for contestant in list(entered):
            if len(contestant.steps) < self.steps:
                if contestant.trainer == "shardtune":
                    sys.exit(f"{contestant.name} failed.")
                self.faults.append(f"{contestant.name} failed.")
                entered.remove(contestant)
                continue
            for key, limit in AGREEMENT.items():
                if not difference(contestant, reference(contestant, entered), key) < limit:
                    self.faults.append(f"The {key} of {contestant.name} disagrees.")
        return workload

    def against_peers(self, title: str, rows: list[Any], entered: list[Contestant]) -> None:
        workload, rate = self.run(rows, entered), workloads.product_rate()

        def cells(contestant: Contestant) -> list[str]:
            ours, seconds = reference(contestant, entered), total(contestant, "seconds")
            own = f"{sum(workload.tokens) / seconds:,.0f}", f"{sum(workload.operations) / seconds / rate:.0%}"
            differences = (f"{difference(contestant, ours, key):.0e}" for key in ("loss", "grad_norm"))
            compared = [""] * 3 if contestant is ours else [spread(ratios(ours, contestant)), *differences]
            return [contestant.name, *own, peak(contestant), *compared]

        heads = "Trainer", "Tokens/s", "Of the product limit", "Peak GiB", "Ratio", "Loss differs", "Gradient norm"
        table(f"{title}. A large matrix product runs at {rate / 1e9:,.0f} GFLOP/s.", heads, map(cells, entered))

    def ranks(self) -> None:
        """Two separate jobs show what the machine itself gives two processes."""
        metered = {"measure_communication": True}
        entered = [
            Contestant(
                name, "shardtune", metered | {"zero_stage": stage}, ranks=ranks, are_joined=are_joined, threads=1
            )
            for name, stage, ranks, are_joined in (
                ("1 rank, ZeRO-2", 2, 1, True),
                ("2 separate jobs", 2, 2, False),
                ("2 ranks, ZeRO-2", 2, 2, True),
                ("2 ranks, ZeRO-3", 3, 2, True),
            )
        ]
        tokens = sum(self.run(workloads.alpaca(self.data), entered).tokens)

        def cells(contestant: Contestant) -> list[str]:
            seconds, jobs = total(contestant, "seconds"), 1 if contestant.are_joined else contestant.ranks
            scaling = spread([ratio * jobs / contestant.ranks for ratio in ratios(contestant, entered[0])])
            traffic = (
                f"{total(contestant, 'idle') / seconds:.1%}",
                f"{total(contestant, 'sent') / self.steps / 1e6:,.0f}",
            )
            return [contestant.name, f"{jobs * tokens / seconds:,.0f}", scaling, *traffic, peak(contestant)]

        heads = "Ranks of one thread", "Tokens/s", "Of one rank's speed, each", "Idle", "MB a step", "Peak GiB a rank"
        table("Alpaca, LoRA.", heads, map(cells, entered))

    def lengths(self) -> None:
        rows = []
        for length in (1024, 2048, 4096, 8192):
            ours = Contestant("shardtune", "shardtune", {"gradient_checkpointing": True, "cutoff_len": 8192})
            replace(self, steps=1, batch=1).run(workloads.long_rows(self.data, self.model, length), [ours])
            rows.append([f"{length:,}", peak(ours)])
        table("One row, with gradient checkpointing.", ("Tokens", "Peak GiB"), rows)

    def with_shape(self, name: str, settings: dict[str, Any]) -> "Benchmark":
        return replace(self, model=shrunken.save(settings, self.folder / name), folder=self.folder / name)

    def windows(self, tokens: int = 16_000) -> None:
        """The two are different models, so their losses are not compared."""
        entered = []
        for name, window in (("No window", None), ("A window of 512", 512)):
            own = self.with_shape(f"window_{window}", shrunken.NARROW | {"sliding_window": window})
            rows = workloads.long_rows(self.data, own.model, tokens)
            task = workloads.prepare(own.model, rows, 1, self.steps, own.folder).task
            task["adapter"] = workloads.starting_adapter(own.model, False, own.folder)
            entered.append((Contestant(name, "shardtune", {"cutoff_len": 2 * tokens}), task))
        compete(entered, self.steps, self.folder)
        rows = [
            [one.name, f"{total(one, 'seconds') / self.steps:.1f}", peak(one), spread(ratios(one, entered[0][0]))]
            for one, _ in entered
        ]
        table(f"One row of {tokens:,} tokens.", ("Model", "Seconds a step", "Peak GiB", "Ratio"), rows)


def reference(contestant: Contestant, entered: Sequence[Contestant]) -> Contestant:
    return next(other for other in entered if other.use_dora == contestant.use_dora)


def main(
    data: str,
    model: str = MODEL,
    cases: str | Sequence[str] = ("alpaca", "dora", "banking"),
    steps: int = 5,
    batch: int = 16,
    peer_batches: int | Sequence[int] = 1 if DEVICE.type == "cpu" else (8, 16),
    defaults: bool = True,
    llama_factory: str | None = None,
) -> None:
    """Ratio is how many times as fast shardtune is, with the same adapter: the median over steps, and the range.

    Args:
        data: A folder with alpaca_en_demo.json, banking77_train.csv and dpo_en_demo.json.
        cases: Any of alpaca, dora (Alpaca with DoRA too), banking, dpo, ranks (two against one), length (memory),
            and three with random models of their own: qwen3_5, gemma4 and window (a long row with and without one).
        steps: Timed steps, after one that warms up.
        peer_batches: The micro-batch sizes to try as the peers' best setting. Each must divide the batch.
        defaults: Also run the peers with their default batch and checkpointing, on Alpaca with LoRA.
        llama_factory: The Python of an environment that has LLaMA-Factory.
    """
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    cases = [cases] if isinstance(cases, str) else cases
    sizes = [peer_batches] if isinstance(peer_batches, int) else peer_batches
    if unknown := set(cases) - {"alpaca", "dora", "banking", "dpo", "ranks", "length", "window", *shrunken.SHAPES}:
        sys.exit(f"There is no case {', '.join(unknown)}.")
    if any(batch % size for size in [*sizes, *[8] * (defaults and "alpaca" in cases)]):
        sys.exit(f"A batch of {batch} is no multiple of the peers' micro-batches: {sizes}, and 8 by default.")
    files = {
        {"banking": "banking77_train.csv", "dpo": "dpo_en_demo.json"}.get(case, "alpaca_en_demo.json") for case in cases
    }
    if missing := [name for name in sorted(files) if not Path(data, name).is_file()]:
        sys.exit(f"{data} has no {missing[0]}.")

    with tempfile.TemporaryDirectory() as folder:
        benchmark = Benchmark(Path(data), workloads.in_dtype(model, Path(folder)), steps, batch, Path(folder))
        if "alpaca" in cases or "dora" in cases:
            lora, dora = Contestant("shardtune", "shardtune"), Contestant("shardtune, DoRA", "shardtune", use_dora=True)
            entered = [lora, *(peers(sizes, llama_factory, False, defaults) if "alpaca" in cases else [])]
            entered += [dora, *peers(sizes, llama_factory, True, False)] if "dora" in cases else []
            benchmark.against_peers("Alpaca", workloads.alpaca(Path(data)), entered)
            if dora.steps:
                print(f"\nshardtune's DoRA runs at {spread(ratios(dora, lora))} of its LoRA's speed.")
        if "banking" in cases:
            entered = [Contestant("shardtune", "shardtune"), *peers(sizes, llama_factory, False, False)]
            benchmark.against_peers("Banking77, intents in the system prompt", workloads.banking(Path(data)), entered)
        if "dpo" in cases:
            entered = [Contestant("shardtune", "shardtune", {"cutoff_len": 8192}), *peers(sizes, None, False, False)]
            benchmark.against_peers("DPO with LoRA, the reference included", workloads.preferences(Path(data)), entered)
        if "ranks" in cases:
            benchmark.ranks()
        if "length" in cases:
            benchmark.lengths()
        for name in (case for case in cases if case in shrunken.SHAPES):
            entered = [Contestant("shardtune", "shardtune"), *peers(sizes, None, False, False)]
            own = benchmark.with_shape(name, shrunken.SHAPES[name])
            own.against_peers(f"Alpaca on a shrunken {name}", workloads.alpaca(Path(data)), entered)
        if "window" in cases:
            benchmark.windows()
    if benchmark.faults:
        sys.exit(" ".join(benchmark.faults))


if __name__ == "__main__":
    fire.Fire(main)
