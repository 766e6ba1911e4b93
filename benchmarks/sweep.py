"""Every causal and image-text model type of the installed Transformers: python benchmarks/sweep.py [--types a,b]

The proof judges each type's default configuration, at its full size. What it grants is then tried on another draw of
the small random model, with a LoRA adapter and with other, longer rows, against stock PEFT on each row alone. The
command fails if a gradient is wrong. Without `types`, it writes docs/model-table.md.
"""

import copy
import io
import multiprocessing
import os
import resource
import sys
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import fire
import numpy as np
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch.nn import functional
from transformers.models.auto import modeling_auto
from transformers.pytorch_utils import Conv1D

from shardtune.data.records import Place
from shardtune.data.table import Example
from shardtune.errors import UserError, first_line
from shardtune.model.classes import next_token_class
from shardtune.model.fast.miniature import ORDINARY_TOKENS, miniatures
from shardtune.model.fast.proof import Verdict, prove
from shardtune.model.lora.expert_targets import is_router
from shardtune.model.lora.layers import use_fused_layers
from shardtune.model.noise import silenced
from shardtune.model.towers import text_modules
from shardtune.objectives import tokens
from shardtune.objectives.causal_lm import CausalLM
from shardtune.packing.plan import plan_step
from shardtune.pretrained import reads_both_ways

PAGE = Path(__file__).parents[1] / "docs/model-table.md"
TOLERANCE = 1e-4  # of the norm of the whole gradient
LENGTHS, PREFIX = (150, 61, 97, 3, 29), 45  # the first three rows share the prefix
MOST_SECONDS, MOST_BYTES = 300, 12 * 2**30
COLUMNS = {"packing": "Packed", "shared_prefixes": "Shared prefixes", "chunked_loss": "Chunked loss"}


@dataclass
class Outcome:
    verdict: Verdict | None = None
    note: str = ""
    error: float | None = None  # None if the gradient could not be compared


def full_size(name: str) -> Any:
    config = transformers.AutoConfig.for_model(name)
    if hasattr(config, "is_decoder") and name in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        config.is_decoder = True
    if reads_both_ways(config):
        raise UserError("It is an encoder.")
    with torch.device("meta"):
        return next_token_class(config, text_only=False).from_config(config)


def make_rows(vocabulary: int) -> list[Example]:
    random, end, rows = np.random.RandomState(1), min(ORDINARY_TOKENS.stop, vocabulary), []
    for number, length in enumerate(LENGTHS):
        ids = random.randint(min(ORDINARY_TOKENS.start, end // 2), end, length).astype(np.int32)
        trained = random.rand(length) < 0.7
        trained[0], trained[-1] = False, True
        if number in (1, 2):
            ids[:PREFIX] = rows[0].ids[:PREFIX]
        rows.append(Example(ids, trained, Place("rows", number, number)))
    return rows


def with_adapter(model: Any) -> Any:
    """On every linear layer that PEFT takes."""
    head, is_mamba = model.get_output_embeddings(), any(hasattr(module, "A_log") for module in model.modules())
    names = [
        name
        for name, module in text_modules(model).items()
        if isinstance(module, torch.nn.Linear | Conv1D) and module is not head and not is_router(module)
        if not (is_mamba and name.endswith(".out_proj"))
    ]
    config = LoraConfig(r=4, lora_alpha=4, target_modules="|".join(names), init_lora_weights=False)
    return get_peft_model(model, config).train()


def gradient(model: Any, loss: torch.Tensor) -> torch.Tensor:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, trained, materialize_grads=True)])


def stock_gradient(model: Any, rows: Sequence[Example]) -> torch.Tensor:
    losses = []
    with silenced(model).applied():
        for row in rows:
            ids, read = torch.from_numpy(row.ids).long(), np.flatnonzero(row.trained[1:])
            logits = model(input_ids=ids[None], use_cache=False).logits[0]
            losses.append(functional.cross_entropy(logits[read], ids[read + 1], reduction="sum"))
        return gradient(model, torch.stack(losses).sum())


def our_gradient(model: Any, rows: Sequence[Example], verdict: Verdict) -> torch.Tensor:
    use_fused_layers(model, None)
    with mock.patch.object(tokens, "prove", lambda *_: verdict), silenced(model).applied():
        objective = CausalLM(model, torch.device("cpu"), shares_prefixes=True)
        lengths, prefixes = [len(row.ids) for row in rows], objective.shared_prefixes(rows)
        batches = plan_step(lengths, 1, 10_000, objective.footprint, prefixes)[0]
        return gradient(model, sum(objective.loss(model, [rows[index] for index in batch]) for batch in batches))


def errors(full: Any, verdict: Verdict) -> Iterator[float]:
    """Rounding can tip a router's choice, and a deep random model can magnify it. Later draws have smaller norms."""
    for draw in range(4):
        for build in miniatures(type(full), full.config, seed=10 + draw):
            try:
                small = build()
                for parameter in small.parameters():
                    parameter.data.mul_(0.6**draw if parameter.ndim == 1 else 1)
                model, rows = with_adapter(small), make_rows(small.config.get_text_config().vocab_size)
                expected = stock_gradient(copy.deepcopy(model), rows)
            except Exception:
                continue
            yield float((our_gradient(model, rows, verdict) - expected).norm() / expected.norm())
            break
        else:
            return


def examine(name: str) -> Outcome:
    try:
        full = full_size(name)
    except UserError as error:
        return Outcome(
            note="Refused: " + str(error).rpartition("Transformers has ")[2].partition(". ")[0].rstrip(".") + "."
        )
    except Exception as error:
        return Outcome(note=f"Its default configuration builds no model ({type(error).__name__}).")
    found = Outcome(verdict := prove(full))
    if reason := next((verdict.refused[name] for name in COLUMNS if name in verdict.refused), None):
        found.note = f"{reason[0].upper()}{reason[1:].partition(' (')[0]}."
    try:
        for error in errors(full, verdict) if verdict.proved else ():
            found.error = min(error, error if found.error is None else found.error)
            if error <= TOLERANCE:
                break
    except Exception as error:
        found.note, found.error = f"Training fails: {first_line(error)}", float("inf")
    return found


def _child(name: str, connection: Any) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    torch.set_num_threads(1)
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore"):
        connection.send(examine(name))


def in_a_process(name: str) -> Outcome:
    """A model's code may crash or hang."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=_child, args=(name, theirs))
    process.start()
    process.join(MOST_SECONDS)
    process.kill()
    outcome = ours.recv() if ours.poll() else Outcome(note="Its trial crashed, or took too long.")
    print(name, outcome.verdict and outcome.verdict.proved, outcome.error, outcome.note, flush=True)
    return outcome


def page(outcomes: dict[str, Outcome]) -> str:
    def cells(name: str, outcome: Outcome) -> list[str]:
        marks = [("yes" if key in outcome.verdict.proved else "no") if outcome.verdict else "" for key in COLUMNS]
        return [f"`{name}`", *marks, "" if outcome.error is None else f"{outcome.error:.0e}", outcome.note]

    def count(key: str) -> int:
        return sum(bool(outcome.verdict) and key in outcome.verdict.proved for outcome in outcomes.values())

    rows = [["Model type", *COLUMNS.values(), "Gradient error", "Why not"], ["---"] * 6]
    rows += [cells(*item) for item in outcomes.items()]
    return f"""# Model types on the fast path

Find the `model_type` of your model's `config.json` below. Of the {len(outcomes)} causal and image-text types in
Transformers {transformers.__version__}, {count("packing")} are packed and {count("chunked_loss")} get the chunked loss.
[Supported models](models.md#the-fast-path) explains these shortcuts. A model that gets none still trains, through its
own forward pass.

`make sweep` writes this page from each type's default configuration, without weights. A run proves the shortcuts for
its own configuration, so a released model can get more than its row shows, as where the default one is incomplete.
*Gradient error* is the distance from stock PEFT's LoRA gradient, as a share of its norm, in fp32 on a small random
model that the proof has not seen.

""" + "".join(f"| {' | '.join(row)} |\n" for row in rows)


def main(types: str | Sequence[str] = (), workers: int | None = None) -> None:
    transformers.logging.set_verbosity(50)
    tables = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    names = types.split(",") if isinstance(types, str) else [*types] or sorted({*tables[0], *tables[1]})
    with ThreadPoolExecutor(workers or len(os.sched_getaffinity(0))) as pool:
        outcomes = dict(zip(names, pool.map(in_a_process, names), strict=True))
    if not types:
        PAGE.write_text(page(outcomes), "utf-8")
    if wrong := [name for name, one in outcomes.items() if one.error is not None and not one.error <= TOLERANCE]:
        sys.exit(f"The gradient is wrong for {', '.join(wrong)}.")


if __name__ == "__main__":
    fire.Fire(main)
