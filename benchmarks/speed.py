"""shardtune against TRL and LLaMA-Factory on the same rows: speed, peak memory, and whether the losses agree.

python benchmarks/speed.py DATA [--cases alpaca,banking,ranks,length] [--llama_factory PYTHON]

DATA is a folder with alpaca_en_demo.json and banking77_train.csv.
"""

import gc
import statistics
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import datasets
import fire
import torch
import transformers
import workloads
from turns import Contestant, compete
from watched_run import MODEL
from workloads import DEVICE, Conversation, Workload

# Of the loss at every step, relative. In bf16 a different order of summation alone changes the last bits.
AGREEMENT = 1e-4 if workloads.DTYPE == "float32" else 1e-2


def peers(batches: Sequence[int], llama_factory: str | None, use_dora: bool, defaults: bool) -> list[Contestant]:
    """Tuned is without checkpointing, at each micro-batch size that may be the best."""
    found = []
    for name, trainer, python, no_checkpointing in (
        ("TRL", "trl", sys.executable, {"gradient_checkpointing": False}),
        ("LLaMA-Factory", "llama_factory", llama_factory, {"disable_gradient_checkpointing": True}),
    ):
        if not python:
            continue
        name += ", DoRA" * use_dora
        for size in batches:
            settings = no_checkpointing | {"per_device_train_batch_size": size}
            found.append(Contestant(f"{name}, tuned (micro-batch {size})", trainer, settings, use_dora, python))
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


def report(title: str, contestants: Sequence[Contestant], workload: Workload) -> bool:
    """Each is compared with the first of its adapter's kind. Returns whether all losses agree."""
    rate, agree = workloads.product_rate(), True
    print(f"\n{title}. A large matrix product runs at {rate / 1e9:,.0f} GFLOP/s.\n")
    print("| Trainer | Tokens/s | Ratio | Of the product limit | Peak GiB | Loss differs by | Gradient norm by |")
    print("|---" * 7 + "|")
    for contestant in contestants:
        first = next(other for other in contestants if other.use_dora == contestant.use_dora)
        seconds = sum(step["seconds"] for step in contestant.steps)
        loss, norm = (difference(contestant, first, key) for key in ("loss", "grad_norm"))
        agree &= loss < AGREEMENT
        compared = (
            ("", "", "") if contestant is first else (spread(ratios(first, contestant)), f"{loss:.0e}", f"{norm:.0e}")
        )
        print(
            f"| {contestant.name} | {sum(workload.tokens) / seconds:,.0f} | {compared[0]} "
            f"| {sum(workload.operations) / seconds / rate:.0%} | {contestant.steps[-1]['memory'] / 2**30:.2f} "
            f"| {compared[1]} | {compared[2]} |",
            flush=True,
        )
    return agree


def main(
    data: str,
    model: str = MODEL,
    cases: str | Sequence[str] = ("alpaca", "banking"),
    steps: int = 5,
    batch: int = 16,
    peer_batches: int | Sequence[int] = 1 if DEVICE.type == "cpu" else (8, 16),
    defaults: bool = True,
    llama_factory: str | None = None,
) -> None:
    """Ratio is how many times as fast the first row of the same adapter is: the median over steps, and the range.

    Args:
        cases: Any of alpaca, banking, ranks (two ranks of one thread against one) and length (memory by row length).
        steps: Timed steps, after one that warms up.
        peer_batches: The micro-batch sizes to try as the peers' best setting.
        defaults: Also run the peers with their default batch and checkpointing, on Alpaca with LoRA.
        llama_factory: The Python of an environment that has LLaMA-Factory.
    """
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    cases = [cases] if isinstance(cases, str) else cases
    sizes = [peer_batches] if isinstance(peer_batches, int) else peer_batches
    if unknown := set(cases) - {"alpaca", "banking", "ranks", "length"}:
        sys.exit(f"There is no case {', '.join(unknown)}.")
    folder, faults = Path(stack.enter_context(tempfile.TemporaryDirectory())), []

    def run(
        title: str, rows: list[Conversation], entered: list[Contestant], batch: int = batch, steps: int = steps
    ) -> None:
        workload = workloads.prepare(model, rows, batch, steps, folder)
        tasks = [workload.task | {"adapter": workloads.starting_adapter(model, c.use_dora, folder)} for c in entered]
        gc.collect()
        if DEVICE.type != "cpu":
            torch.accelerator.empty_cache()
        compete(list(zip(entered, tasks, strict=True)), steps, folder)
        finished = [contestant for contestant in entered if len(contestant.steps) == steps]
        if not report(title, finished, workload) or finished != entered:
            faults.append(title)

    if "alpaca" in cases:
        lora, dora = Contestant("shardtune", "shardtune"), Contestant("shardtune, DoRA", "shardtune", use_dora=True)
        others = peers(sizes, llama_factory, False, defaults), peers(sizes, None, True, False)
        run("Alpaca", workloads.alpaca(Path(data)), [lora, *others[0], dora, *others[1]])
        if len(lora.steps) == len(dora.steps) == steps:
            print(f"\nshardtune's DoRA runs at {spread(ratios(dora, lora))} of its LoRA's speed.")
    if "banking" in cases:
        entered = [Contestant("shardtune", "shardtune"), *peers(sizes, None, False, False)]
        run("Banking77, with all intents in the system prompt", workloads.banking(Path(data)), entered)
    if "ranks" in cases:
        entered = [
            Contestant(f"{name}, ZeRO-{stage}", "shardtune", {"zero_stage": stage}, ranks=ranks, threads=1)
            for name, ranks, stage in (("2 ranks", 2, 2), ("2 ranks", 2, 3), ("1 rank", 1, 2))
        ]
        run("Alpaca, on ranks of one thread", workloads.alpaca(Path(data)), entered)
        for contestant in entered[:2] if all(len(other.steps) == steps for other in entered) else ():
            print(f"\n{contestant.name}: {spread([r / 2 for r in ratios(contestant, entered[2])])} of twice one rank.")
    for length in (1024, 2048, 4096, 8192) if "length" in cases else ():
        entered = [Contestant("shardtune", "shardtune", {"gradient_checkpointing": True, "cutoff_len": 8192})]
        run(
            f"One row of {length:,} tokens, with checkpointing",
            workloads.long_rows(Path(data), model, length),
            entered,
            1,
            1,
        )
    if faults:
        sys.exit(f"A trainer failed, or the losses disagree, in: {'; '.join(faults)}.")


if __name__ == "__main__":
    with ExitStack() as stack:
        fire.Fire(main)
