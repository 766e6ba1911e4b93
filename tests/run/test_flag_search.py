"""The flags that a dry run finds for a job that does not fit. Each is checked by a dry run that is given them."""

import re

import pytest
import transformers
from tiny import make_tokenizer, write_pairs

from shardtune.distributed.memory import GIB, memory_of

LLAMA_3 = {"8b": (4096, 14336, 32, 32), "70b": (8192, 28672, 80, 64)}


@pytest.fixture
def large(tmp_path):
    def large(name, tokens):
        sizes = zip(
            ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"), LLAMA_3[name], strict=True
        )
        rest = {"num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 2**20}
        transformers.LlamaConfig(**dict(sizes), **rest).save_pretrained(tmp_path / name)
        make_tokenizer().save_pretrained(tmp_path / name)
        data = write_pairs(tmp_path / "rows.jsonl", [(f"Row {number}", "a" * tokens) for number in range(16)])
        return {"model_name_or_path": tmp_path / name, "dataset": data, "cutoff_len": tokens, "gpus_per_node": 8}

    return large


def flags_after(title, text):
    return dict(re.findall(r"--(\w+) (\S+)", re.search(f"{title}.*", text)[0]))


def planned_gib(plan, job, flags):
    work = plan(**job | flags)[1]
    return memory_of(work, int(flags["zero_stage"]), job["gpus_per_node"], int(flags["micro_batch_tokens"])).total / GIB


@pytest.mark.parametrize("given", [pytest.param({}, marks=pytest.mark.exhaustive), {"quantization_bit": 4}])
def test_70b_on_eight_small_gpus(large, plan, given):
    job = large("70b", 2048) | {"gpu_memory": 24} | given
    text = plan(**job)[0]
    flags = flags_after("Recommended", text)
    assert (flags["zero_stage"], flags["gradient_checkpointing"]) == ("3", "true") and "deepspeed" not in flags
    assert f"That takes {(size := planned_gib(plan, job, flags)):.2f} of 24 GiB" in text and size <= 0.8 * 24
    assert ("quantization_bit" in flags) == ("changes the result" in text) == (not given)
    assert given or flags_after("Slower, but unquantised", text)["deepspeed"] == "zero3_offload"


@pytest.mark.parametrize("kind", ["lora", "full"])
def test_8b_at_128000_tokens_is_neither_quantised_nor_offloaded(large, plan, kind):
    job = large("8b", 128_000) | {"finetuning_type": kind}
    flags = flags_after("Recommended", plan(**job)[0])
    assert not {"quantization_bit", "deepspeed"} & flags.keys() and planned_gib(plan, job, flags) <= 0.8 * 80
    assert kind == "lora" or int(flags["sequence_parallel_size"]) > 1


def test_a_stage_that_only_just_fits_is_not_recommended(large, plan):
    job = large("8b", 512)
    needed = memory_of(plan(**job)[1], 2, 8, 512).total / GIB
    text = plan(**job, gpu_memory=needed / 0.89)[0]
    assert re.search(r"fits in 90% .* yes +yes", text) and flags_after("Recommended", text)["zero_stage"] == "3"


def test_the_nearest_miss_has_the_longest_row_that_fits(large, plan):
    job = large("8b", 40_000) | {"gpus_per_node": 1, "gpu_memory": 6}
    text = plan(**job)[0]
    flags, longest = flags_after("The nearest miss", text), int(flags_after("With those flags", text)["cutoff_len"])
    assert "Recommended" not in text and flags["activation_offload"] == "true"
    assert (
        planned_gib(plan, job, flags | {"cutoff_len": longest})
        <= 0.8 * 6
        < planned_gib(plan, job, flags | {"cutoff_len": longest + 128})
    )


@pytest.mark.parametrize(
    ("family", "options", "absent"),
    [
        ("qwen3_5", {}, "sequence_parallel_size"),
        ("llama", {"finetuning_type": "full"}, "quantization_bit"),
        ("llama", {"modules_to_save": "layers.1.mlp", "target_modules": "q_proj"}, "quantization_bit"),
        ("llama", {"resume_from_checkpoint": "."}, "quantization_bit"),
        ("llama", {"init_weights": "pissa"}, "quantization_bit"),
    ],
)
def test_nothing_is_advised_that_the_run_would_refuse(job, saved, plan, family, options, absent):
    text = plan(**job | options | {"model_name_or_path": saved(family)}, gpus_per_node=4, gpu_memory=1e-5)[0]
    assert "Shorter rows would not fit either" in text and absent not in flags_after("The nearest miss", text)


def test_the_flags_keep_a_deepspeed_file_that_the_plan_counts_on(job, plan):
    assert flags_after("Recommended", plan(**job, deepspeed="zero3_offload")[0])["deepspeed"] == "zero3_offload"
