"""What test_once.py runs on two ranks, in one launch. They join only in the last case, and no lock holds."""

import json
import os
import socket
import sys
from contextlib import chdir
from itertools import count
from pathlib import Path
from unittest.mock import patch

import libraries  # noqa: F401
import torch
from huggingface_hub import constants
from loading import answers, load
from peft import load_peft_weights
from runs import sft, wait_until
from tiny import write_pairs
from transformers import AutoModelForCausalLM

from shardtune import SftTask
from shardtune.data import cache
from shardtune.data.sources.files import DataFile
from shardtune.data.tokenizer import load_tokenizer
from shardtune.errors import UserError
from shardtune.model.base_model import load_model
from shardtune.model.fingerprint import source_fingerprints
from shardtune.model.inherited import fit_cutoff, follow_adapter
from shardtune.model.lora.config import stored_config
from shardtune.model.spec import ModelSpec
from shardtune.options.recipes import SftOptions

FOLDER, RANK, _MEETINGS = Path(sys.argv[1]), int(os.environ["RANK"]), count()


def meet():
    number = next(_MEETINGS)
    (FOLDER / f"meeting-{number}-{RANK}").touch()
    wait_until((FOLDER / f"meeting-{number}-{1 - RANK}").exists)


def counted(path, **options):
    meet()
    with (
        patch.object(DataFile, "digest", autospec=True, side_effect=DataFile.digest) as digest,
        patch.object(cache, "_build", side_effect=cache._build) as build,
    ):
        try:
            data = load(path, **options)
            found = {"answers": answers(data), "fingerprint": data.fingerprint()}
        except UserError as error:
            found = {"error": str(error)}
    meet()
    return found | {"hashed": digest.call_count, "built": build.call_count}


def shared_file(answer, **options):
    if RANK == 0:
        write_pairs(FOLDER / "shared.jsonl", [("Q", "A"), ("Q", answer)])
        os.utime(FOLDER / "shared.jsonl", (0, 0))
    return counted(FOLDER / "shared.jsonl", **options)


def own_files():
    """Of one name, size and date."""
    (own := FOLDER / f"disk{RANK}").mkdir()
    with chdir(own):
        os.utime(write_pairs("own.jsonl", [("Q", str(RANK))]), (0, 0))
        return counted("own.jsonl")


def failing_once():
    from shardtune.job.once import once_a_job

    def compute():
        try:
            (FOLDER / "failed").touch(exist_ok=False)
        except FileExistsError:
            return "computed"
        raise MemoryError

    try:
        return once_a_job("fails once", compute)
    except MemoryError:
        return "failed"


def filled_on(host):
    from shardtune.job.once import once_a_folder

    fills = []
    with patch.object(socket, "gethostname", lambda: host):
        once_a_folder(FOLDER, host[:3], lambda: fills.append(host))
    return len(fills)


def on_the_hub(owner):
    names = {"model_name_or_path": "model", "adapter_name_or_path": "adapter", "dataset": "set"}
    return {option: f"{owner}/{name}" for option, name in names.items()} | {"model_revision": "v2"}


def from_the_hub(owner):
    """All that a recipe loads."""
    from shardtune.pretrained import adapter_folder

    options = follow_adapter(fit_cutoff(SftOptions(**on_the_hub(owner), output_dir="unused", dtype="fp32")))
    tokenizer = load_tokenizer(options)
    data, model = (
        SftTask().load_examples(options, tokenizer),
        load_model(ModelSpec.of(options, AutoModelForCausalLM), torch.device("cpu")),
    )
    return {
        "data": data.fingerprint(),
        "tokenizer": [Path(path).read_text() for path in tokenizer.save_pretrained(FOLDER / f"{owner}{RANK}")],
        "weights": sum(parameter.sum().item() for parameter in model.parameters()),
        "lora_rank": stored_config(model, ModelSpec.of(options, AutoModelForCausalLM)).r,
        "adapter": sorted(load_peft_weights(adapter_folder(options.adapter_name_or_path), "cpu")),
        "sources": source_fingerprints(options),
    }


def alone():
    with patch.dict(os.environ, WORLD_SIZE="1"):
        return from_the_hub("alone") if RANK == 0 else None


def with_own_caches():
    own = {"SHARDTUNE_CACHE": str(FOLDER / f"tokens{RANK}")}
    with patch.object(constants, "HF_HUB_CACHE", str(FOLDER / f"hub{RANK}")), patch.dict(os.environ, own):
        return from_the_hub("apart")


def whole_recipe():
    sft(**on_the_hub("recipe"), output_dir=FOLDER / "out", max_steps=1, global_batch_size=2, zero_stage=3)


CASES = {
    "shared": lambda: shared_file("B"),
    "changed": lambda: shared_file("C"),
    "bad": lambda: shared_file(None),
    "skipped": lambda: shared_file(None, skip_bad_rows=True),
    "own caches": lambda: shared_file("D", data_cache_dir=str(FOLDER / f"cache{RANK}")),
    "own files": own_files,
    "failing": failing_once,
    "one machine": lambda: filled_on("one"),
    "two machines": lambda: filled_on(f"two{RANK}"),
    "alone": alone,
    "together": lambda: from_the_hub("together"),
    "apart": with_own_caches,
    "recipe": whole_recipe,
}

if __name__ == "__main__":
    results = {}
    with patch("shardtune.output.lock.fcntl"):
        for name, case in CASES.items():
            meet()
            results[name] = case()
    (FOLDER / f"rank{RANK}.json").write_text(json.dumps(results))
