"""The operations of one decoder layer's forward and backward pass, as PyTorch's profiler records them.

python benchmarks/operations.py [--checkout FOLDER]

With a checkout of another commit, it counts that one's.
"""

import json
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import fire
import torch
import transformers
from torch.profiler import ProfilerActivity, profile

_NO_WORK = ("empty", "new_empty", "resolve_conj", "promote_types", "result_type", "_unsafe_view")


def computes(event: Any) -> bool:
    """Whether it is more than a view or an allocation, and so launches a kernel on a GPU."""
    if event.cpu_children and event.name in ("aten::to", "aten::contiguous", "aten::reshape", "aten::flatten"):
        return any(map(computes, event.cpu_children))
    operator = getattr(torch.ops.aten, name := event.name.removeprefix("aten::"), None)
    is_view = operator is not None and any(getattr(operator, one).is_view for one in operator.overloads())
    return not (is_view or name.startswith(_NO_WORK))


def count(tokenizer: Any, depth: int, **options: Any) -> Counter[str]:
    """In the second step of a real run, up to the end of its backward pass. The step is one row."""
    from watched_run import watched_run

    sizes = {"hidden_size": 192, "intermediate_size": 512, "num_attention_heads": 3, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=depth, **sizes)
    recorded = profile(activities=[ProfilerActivity.CPU])
    with tempfile.TemporaryDirectory() as folder:
        transformers.LlamaForCausalLM(config).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        (rows := Path(folder, "rows.jsonl")).write_text(json.dumps({"instruction": "Count.", "output": "1, 2, 3."}))
        options |= {"model_name_or_path": folder, "dataset": str(rows), "global_batch_size": 1, "max_steps": 2}
        watched_run(lambda _, line: recorded.start() if line["step"] == 1 else recorded.stop(), **options)
    end = max(event.time_range.end for event in recorded.events() if event.name.startswith("autograd::"))
    events = [event for event in recorded.events() if event.name.startswith("aten::") and event.time_range.end <= end]
    inner = {id(child) for event in events for child in event.cpu_children}
    calls = [event for event in events if id(event) not in inner]
    return Counter({"Recorded": len(events), "Called": len(calls), "Computing": sum(map(computes, calls))}) + Counter(
        event.name for event in calls
    )


def main(checkout: str | None = None, model: str | None = None, by_name: bool = False, **options: Any) -> None:
    """Recorded are all, Called those that no other operation calls, and Computing those of them that are no views.

    Args:
        model: Its tokenizer is used.
        by_name: Also list the called ones.
        options: Further options of the recipe.
    """
    sys.path[:0] = [str(Path(checkout, part)) for part in ("src", "benchmarks")] if checkout else []
    from watched_run import MODEL

    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(model or MODEL)
    print("| Adapter | Recorded | Called | Computing |\n|---|---|---|---|")
    for name, use_dora in (("LoRA", False), ("DoRA", True)):
        deeper, shallower = (count(tokenizer, depth, use_dora=use_dora, **options) for depth in (4, 3))
        found = deeper - shallower
        print(f"| {name} | {found.pop('Recorded')} | {found.pop('Called')} | {found.pop('Computing')} |")
        if by_name:
            print(dict(found.most_common()))


if __name__ == "__main__":
    fire.Fire(main)
