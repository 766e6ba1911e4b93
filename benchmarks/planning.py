"""The CPU seconds that every rank spends on planning a step: finding prefixes, dealing rows and packing them.

python benchmarks/planning.py
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import fire
import numpy as np
import torch
import transformers

from shardtune.data.records import Place
from shardtune.data.table import Example
from shardtune.distributed.cluster import lone_cluster
from shardtune.engine.batch_loader import Step
from shardtune.engine.budget import Budget
from shardtune.engine.passes import Passes
from shardtune.objectives.causal_lm import causal_lm
from shardtune.objectives.preference import Preference

VOCABULARY = 1000
CPU = torch.device("cpu")
PLACE = Place("benchmark", 1, 1)


def tiny_model() -> Any:
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCABULARY, **sizes))


def make_rows(count: int, median: int, prefix: int = 0, group: int = 1, pairs: bool = False) -> list[Example]:
    """Each `group` of rows has a prefix in common. The length of the rest is log-normal, and half of it is trained."""
    random = np.random.RandomState(0)

    def tokens(length: int) -> Any:
        return random.randint(VOCABULARY, size=length).astype(np.int32)

    def row(start: Any) -> Example:
        lengths = random.lognormal(np.log(median), 0.7, 1 + pairs).astype(int) + 2
        sides = [np.concatenate([start, tokens(length)]) for length in lengths]
        trained = [np.arange(len(side)) >= (prefix + len(side)) // 2 for side in sides]
        return Example(np.concatenate(sides), np.concatenate(trained), PLACE, split=len(sides[0]) * pairs)

    starts = [tokens(prefix) for _ in range(0, count, group)]
    return [row(starts[number // group]) for number in random.permutation(count)]


def cpu_seconds(call: Callable[..., object], *arguments: Any) -> float:
    started = time.process_time()
    call(*arguments)
    return time.process_time() - started


def main(
    rows: int = 12800,
    ranks: tuple[int, ...] = (1, 8, 64, 512, 4096),
    budgets: tuple[int, ...] = (1024, 32768),
    repeats: int = 5,
) -> None:
    """Prints the median of `repeats` plans for each kind of rows, micro_batch_tokens and number of ranks."""
    model = tiny_model()
    packed, padded = causal_lm(model, CPU), causal_lm(tiny_model(), CPU, fast_path=False)
    cases = {
        "No prefix": (packed, make_rows(rows, 200)),
        "No prefix, padded": (padded, make_rows(rows, 200)),
        "One system prompt": (packed, make_rows(rows, 20, prefix=400, group=rows)),
        "Groups of 4": (packed, make_rows(rows, 100, prefix=200, group=4)),
        "DPO pairs": (Preference(tiny_model(), CPU, 0.1), make_rows(rows, 100, prefix=100, pairs=True)),
    }
    print(f"| Rows | `micro_batch_tokens` | {' | '.join(f'{count:,}' for count in ranks)} |")
    print("|---" * (2 + len(ranks)) + "|")
    for name, (objective, examples) in cases.items():
        step = Step(examples, range(rows), 1, False)
        for budget in budgets:
            passes = Passes(model, objective, None, Budget(budget), lone_cluster())  # planning needs no backend
            times = [
                statistics.median(cpu_seconds(passes._plan, step, count) for _ in range(repeats)) for count in ranks
            ]
            print(f"| {name} | {budget:,} | {' | '.join(f'{seconds:.2f}' for seconds in times)} |", flush=True)


if __name__ == "__main__":
    fire.Fire(main)
