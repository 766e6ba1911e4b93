"""Rows split among four real ranks, against one process on the plain path. test_ranks.py has the cases of two."""

import json

import pytest
import torch
from failing import PAIRS
from own_losses import with_a_term
from runs import Output, assert_same_run, launch_cases, run, sft, thinned
from tiny import CURRENT, FAMILIES, make_model, save_model, write_pairs

from shardtune import Trainer, TrainOptions
from shardtune.errors import UserError
from shardtune.model.fast.decoder import SEQUENCE_PARALLEL
from shardtune.model.fast.proof import prove
from shardtune.objectives.function import MeanOverBatch
from shardtune.options.sharding import resolve_sharding

pytestmark = pytest.mark.timeout(900)

# SGD, since Adam would hide a wrong scale. The third step has one row, so a second group has none.
STEPS = {"optim": "sgd", "learning_rate": 0.02, "global_batch_size": 3, "max_steps": 3, "micro_batch_tokens": 40}
RELEASING = {"stage": 3, "stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 0, "reduce_bucket_size": 100}
SIZES = {
    "nine heads": {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 36},
    "stretched": {"max_position_embeddings": 32, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}},
}
PREFIX = {"system": "Answer briefly. " * 3, "micro_batch_tokens": 100}
# The recipe, the model, sequence_parallel_size, the stage, and other options. The models have 2 key heads.
CASES = {
    "dora": ("sft", "llama", 2, 3, {"use_dora": True, "swa_start": 2, "swa_space": "weights", "save_steps": 1}),
    "nine heads": ("sft", "llama", 4, 0, PREFIX | {"lora_dropout": 0.3, "target_modules": "q_proj,up_proj,lm_head"}),
    "windows": ("sft", "gemma2", 4, 1, {"finetuning_type": "full", "gradient_checkpointing": True}),
    "sinks": ("sft", "gpt_oss", 4, 2, {"finetuning_type": "full"}),
    "stretched": ("sft", "llama", 4, 0, {"cutoff_len": 200}),
    "4 bits": ("sft", "qwen2", 2, 3, {"quantization_bit": 4, "gradient_checkpointing": True}),
    "4-bit experts": ("sft", "qwen3_moe", 2, 3, {"quantization_bit": 4}),
    "dpo": ("dpo", "llama", 4, 3, {"learning_rate": 2e-3, "modules_to_save": "lm_head"}),
    "dpo in groups": ("dpo", "qwen3", 2, 2, {"learning_rate": 2e-3}),
    "classes": ("classify", "llama", 2, 2, {}),
    "chunks": ("sft", "llama4", 4, 0, {}),
    "shared keys": ("sft", "gemma4", 2, 2, {}),
    "latent": ("pretrain", "deepseek_v3", 4, 1, {"cutoff_len": 24}),
}
CASES = thinned(CASES, "shared keys", "latent")
FAILING = {"global_batch_size": 2, "shuffle": False, "sequence_parallel_size": 2, "resume_from_checkpoint": "auto"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("split")


@pytest.fixture(scope="module")
def job_of(folder, saved, data_for):
    own = {name: save_model(folder / "models" / name, "llama", **sizes) for name, sizes in SIZES.items()}

    def job_of(name):
        recipe, family, _, _, options = CASES[name]
        return STEPS | data_for(recipe) | {"model_name_or_path": own.get(name) or saved(family)} | options

    return job_of


@pytest.fixture(scope="module")
def results(folder, job_of, inputs):
    (releasing := folder / "releasing.json").write_text(json.dumps({"zero_optimization": RELEASING}))
    sharded, cases = {"deepspeed": str(releasing)}, {}
    for name, (_, _, size, stage, _) in CASES.items():
        cluster = {"sequence_parallel_size": size} | (sharded if stage == 3 else {"zero_stage": stage})
        cases[name] = "recipe", job_of(name) | cluster
    earlier = {"resume_from_checkpoint": str(folder / "dora/checkpoint-2")}
    cases["resumed"] = "recipe", job_of("dora") | earlier | {"sequence_parallel_size": 4, "zero_stage": 2}
    cases["a term"] = "with_a_term", inputs | STEPS | {"sequence_parallel_size": 2, "zero_stage": 3}
    cases["a hook"] = "with_a_hook", cases["a term"][1]
    marked = write_pairs(folder / "marked.jsonl", [*PAIRS[:3], ("~", "A"), *PAIRS[4:]])
    for where in ("forward", "backward"):
        fault = {"fault": "out_of_memory", "where": where, "rank": 3, "dataset": marked}
        cases[where] = "failing_recipe", inputs | STEPS | FAILING | sharded | fault
    cases = {name: (run, options | {"output_dir": str(folder / name)}) for name, (run, options) in cases.items()}
    return launch_cases(folder, cases, ranks=4)


@pytest.mark.parametrize("name", CASES)
def test_four_ranks_match_one_process(results, folder, job_of, tmp_path, name):
    assert results[name] == [None] * 4
    alone, split = run(**job_of(name), fast_path=False, output_dir=tmp_path / "out"), Output(folder / name)
    assert alone.summary["eval_loss"] != alone.summary["initial_eval_loss"]
    assert split.summary["sequence_parallel_size"] == CASES[name][2] and SEQUENCE_PARALLEL in split.summary["fast_path"]
    assert_same_run(split, alone, atol=1e-5)


def test_a_run_resumes_at_another_size(results, folder):
    assert Output(folder / "resumed").summary["resumed_at"] == [2]
    assert_same_run(Output(folder / "resumed"), Output(folder / "dora"), atol=1e-5)


def test_a_users_own_term_of_the_loss_counts_once(results, folder, inputs, tmp_path):
    with_a_term(**inputs, **STEPS, output_dir=tmp_path / "out")
    assert_same_run(Output(folder / "a term"), Output(tmp_path / "out"), atol=1e-5)


def test_a_term_that_sees_only_one_ranks_tokens_is_refused(results):
    assert all("have different losses in the evaluation after step 0" in rank["error"] for rank in results["a hook"])


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_when_one_rank_fails_its_group_and_the_others_save_the_step_before(results, folder, inputs, tmp_path, where):
    (error,) = {rank["error"] for rank in results[where]}
    assert "out of memory at step 2" in error and "a higher sequence_parallel_size (now 2)" in error
    job = inputs | STEPS | {"global_batch_size": 2, "shuffle": False, "dataset": folder / "marked.jsonl"}
    resumed = sft(**job, resume_from_checkpoint=folder / where / "checkpoint-1", output_dir=tmp_path / "resumed")
    assert_same_run(resumed, sft(**job, output_dir=tmp_path / "whole"), atol=1e-5)


@pytest.mark.parametrize(
    ("recipe", "family", "options", "reason"),
    [
        ("sft", "qwen3_5", {}, "its Qwen3_5GatedDeltaNet layers are recurrent"),
        ("sft", "lfm2", {}, "its Lfm2ShortConv layers are recurrent"),
        ("classify", "bert", {}, "BertForSequenceClassification, since it is an encoder"),
        ("sft", "llama", {"fast_path": False}, "fast_path false does not pack"),
        ("sft", "llama", {"gpus_per_node": 3}, "the job has 3 ranks. It must divide"),
    ],
)
def test_what_cannot_be_split_is_refused_by_name(saved, data_for, plan, recipe, family, options, reason):
    job = data_for(recipe) | {"model_name_or_path": saved(family), "gpus_per_node": 4, "sequence_parallel_size": 2}
    with pytest.raises(UserError, match=reason):
        plan(**job | options)


def test_a_loss_function_is_refused():
    with pytest.raises(UserError, match="MeanOverBatch does not split its rows"):
        MeanOverBatch(torch.sum, torch.device("cpu")).split_tokens(None)
    with pytest.raises(UserError, match="the job has 1 rank"):
        Trainer(torch.nn.Linear(1, 1), torch.sum, [1], TrainOptions(sequence_parallel_size=2))


def test_a_batch_size_for_each_device_counts_once_in_a_group():
    options = TrainOptions(per_device_train_batch_size=3, sequence_parallel_size=4)
    assert resolve_sharding(options, {"WORLD_SIZE": "8"})[0].global_batch_size == 6


def test_the_proof_refuses_a_layer_that_reads_its_neighbours_and_finds_the_rows_itself():
    """The recurrent layers are such, once nothing names them."""
    verdict = prove(make_model("lfm2"), also=[SEQUENCE_PARALLEL])
    assert "packing" in verdict.proved and SEQUENCE_PARALLEL in verdict.refused


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "family", [*FAMILIES, *(name for name in CURRENT if not name.startswith(("qwen3_5", "qwen3_next", "lfm2", "nemo")))]
)
def test_every_family_without_recurrence_can_be_split(family):
    assert SEQUENCE_PARALLEL in prove(make_model(family), also=[SEQUENCE_PARALLEL]).proved
