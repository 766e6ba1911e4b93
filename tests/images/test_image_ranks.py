"""Images on two real ranks."""

import pytest
import torch
from one_step import FULL, LORA, ONE_STEP
from runs import Output, assert_same_run, launch_cases, run, stored_weights, thinned
from vision import ADAPTED, ROWS, VISION, one_step, write_pairs, write_rows

pytestmark = pytest.mark.timeout(900)

TOWERS = {"frozen": {}, "adapted": ADAPTED}
_USUAL = {
    "qwen3_vl_moe adapted",
    "qwen3_5 frozen",
    "gemma3 adapted",
    "gemma4 frozen",
    "mistral3 frozen",
    "idefics3 adapted",
}
FAMILIES = [f"{family} {tower}" for family in VISION for tower in TOWERS]
FAMILIES = thinned(FAMILIES, *{*FAMILIES} - _USUAL)
# Two rows a step, in order. So in most steps one rank has an image and the other none, and in the last it has no row.
STEPS = {"optim": "sgd", "learning_rate": 0.02, "global_batch_size": 2, "shuffle": False, "save_steps": 2}
RUNS = {
    "dropout in the tower": (
        "llava",
        LORA | ADAPTED | {"lora_dropout": 0.3, "gradient_checkpointing": True, "swa_start": 2},
    ),
    "the plain path": ("llava_next", ADAPTED | {"predict_with_generate": True, "max_new_tokens": 3}),
    "a whole projector": ("qwen2_vl", FULL | {"freeze_multi_modal_projector": False, "freeze_language_model": True}),
    "square experts, whole": ("qwen3_vl_moe", FULL),
    "split rows": ("gemma3", {"sequence_parallel_size": 2}),
    "split rows with a grid": ("qwen3_vl", {"sequence_parallel_size": 2, "zero_stage": 0}),
    "dpo": ("idefics3", {"recipe": "dpo", "learning_rate": 2e-3, "quantization_bit": 4}),
    "in stage 2": ("mistral3", ADAPTED | {"zero_stage": 2, "use_dora": True}),
    "a teacher": ("llava", {"recipe": "distill", "init_weights": "false"}),
}
RUNS = thinned(RUNS, "in stage 2", "a teacher", "split rows with a grid")


@pytest.fixture(scope="module")
def launched(saved, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    rows, pairs = write_rows(folder), write_pairs(folder)

    def job(name):
        if name in FAMILIES:
            family, tower = name.split()
            own = {"model_name_or_path": saved(f"{family} with images"), "dataset": rows, "micro_batch_tokens": 200}
            return ONE_STEP | LORA | TOWERS[tower] | own
        (family, options), data = RUNS[name], pairs if name == "dpo" else rows
        own = {"model_name_or_path": saved(f"{family} with images"), "dataset": data, "eval_dataset": data}
        return (
            STEPS | own | options | ({"teacher_name_or_path": own["model_name_or_path"]} if "teacher" in name else {})
        )

    cases = {name: {"zero_stage": 3, "output_dir": str(folder / name)} | job(name) for name in (*FAMILIES, *RUNS)}
    cases["bf16"] = cases["dropout in the tower"] | {"dtype": "bf16", "output_dir": str(folder / "bf16")}
    calls = {name: ("recipe", options) for name, options in cases.items()}
    calls["shards"] = "sharded", cases["square experts, whole"] | {"output_dir": str(folder / "shards")}
    launch_cases(folder, calls)
    return folder, job


@pytest.mark.parametrize("name", FAMILIES)
def test_on_two_zero3_ranks_the_loss_and_every_gradient_are_stock(launched, tmp_path, name):
    folder, job = launched
    options, sharded = job(name), Output(folder / name)
    assert (sharded.summary["world_size"], sharded.summary["zero_stage"]) == (2, 3)
    one_step(options.pop("model_name_or_path"), options.pop("dataset"), tmp_path, sharded, ROWS, **options)


@pytest.mark.parametrize("name", RUNS)
def test_two_ranks_match_one_process_and_resume_on_it(launched, tmp_path, name):
    folder, job = launched
    options, sharded = job(name) | {"sequence_parallel_size": 1, "zero_stage": 0}, Output(folder / name)
    alone = run(**options, output_dir=tmp_path / "out")
    assert sharded.summary["world_size"] == 2 and alone.summary["eval_loss"] < alone.summary["initial_eval_loss"]
    assert_same_run(sharded, alone, atol=1e-5)
    resumed = run(**options, resume_from_checkpoint=sharded.path / "checkpoint-2", output_dir=tmp_path / "resumed")
    assert_same_run(resumed, alone, atol=1e-5)


def test_experts_that_all_ranks_save_have_the_layout_of_those_that_one_saves(launched):
    shards, whole = (launched[0] / name for name in ("shards", "square experts, whole"))
    assert len([*shards.glob("model-*.safetensors")]) == 2
    torch.testing.assert_close(stored_weights(shards), stored_weights(whole), atol=0, rtol=0)


def test_bf16_stays_near_fp32(launched):
    losses = ([line["loss"] for line in Output(launched[0] / name).steps] for name in ("bf16", "dropout in the tower"))
    torch.testing.assert_close(*losses, atol=0.03, rtol=0)
