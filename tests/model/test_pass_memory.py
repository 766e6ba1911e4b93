"""What a forward and backward pass holds, by the allocator's own events."""

from dataclasses import replace

import pytest
import torch
from allocations import bytes_held
from runs import assert_same_run, sft
from tiny import write_pairs

from shardtune.distributed.backend import PlainBackend
from shardtune.distributed.memory import memory_of
from shardtune.model import base_model as loading
from shardtune.model.fast.costs import MEASURED
from shardtune.objectives.causal_lm import CausalLM

WIDE = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 6}


def tensors_of(work, *cluster):
    """The plan without the heap's gaps, which these tests do not measure."""
    return memory_of(replace(work, gaps=0), *cluster)


@pytest.fixture
def one_row(job, saved, tmp_path):
    def one_row(family, tokens, **sizes):
        dataset = write_pairs(tmp_path / "row.jsonl", [("Q", "a" * tokens)])
        model = {"model_name_or_path": saved(family, **sizes), "dataset": dataset, "cutoff_len": tokens}
        return model | {"output_dir": job["output_dir"], "save_steps": 0}

    return one_row


def bytes_over_time(monkeypatch, owner, name, **options):
    """Since the start of the run's first call of that method."""
    method, sums = getattr(owner, name), []

    def watched(*arguments):
        with bytes_held() as totals:
            result = method(*arguments)
        sums.append(totals)
        return result

    monkeypatch.setattr(owner, name, watched)
    sft(**options)
    return sums[0]


def test_the_measure_leaves_out_the_release_of_an_earlier_block():
    with bytes_held():
        earlier = torch.empty(5000)
    with bytes_held() as totals:
        del earlier
        first, second = torch.empty(100), torch.empty(25)
        del first
    assert totals == [0, 400, 500, second.nbytes]


@pytest.mark.parametrize(
    ("family", "options", "matrices"),
    [("mixtral", {}, 3 * 4), ("llama", {"quantization_bit": 4, "use_dora": True, "lora_dropout": 0.1}, 3)],
)
def test_a_forward_pass_keeps_no_copy_of_the_weights(one_row, monkeypatch, family, options, matrices):
    job = one_row(family, 24, **WIDE | {"hidden_size": 512}, **{"num_local_experts": 4} if family == "mixtral" else {})
    kept = bytes_over_time(monkeypatch, CausalLM, "loss", **job, **options)[-1]
    kept -= 4 * (2**22 + 2**18) * ("lora_dropout" in options)  # its table, whatever the model
    assert 0 < kept < 4 * 512 * 512 * 6 * matrices  # the fp32 weights of the MLPs alone


@pytest.mark.parametrize(
    ("family", "tokens", "options"),
    [("mixtral", 24, {}), ("gemma2", 500, {}), ("llama", 200, {"use_dora": True, "lora_dropout": 0.1})],
)
def test_the_plan_covers_summed_experts_stored_scores_and_unfused_adapters(
    one_row, plan, monkeypatch, family, tokens, options
):
    job = one_row(family, tokens, **{} if family == "gemma2" else WIDE) | options
    planned = memory_of(plan(**job, gpus_per_node=0)[1], 0, 1, tokens)
    peak = max(bytes_over_time(monkeypatch, PlainBackend, "accumulate", **job))
    assert peak <= planned.gradients + planned.buffers + planned.activations <= 2 * peak


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe"])
@pytest.mark.parametrize("options", [{}, {"dtype": "bf16"}, {"finetuning_type": "full"}])
def test_making_the_experts_again_changes_no_bit(job, saved, tmp_path, monkeypatch, family, options):
    job |= {"model_name_or_path": saved(family), "max_steps": 2, "learning_rate": 0.01} | options
    remade = sft(**job)
    monkeypatch.setattr(loading, "remake_expert_weights", lambda model: None)
    assert_same_run(remade, sft(**job | {"output_dir": tmp_path / "kept"}))


LARGER = {"hidden_size": 128, "intermediate_size": 384, "head_dim": 32}
EXPERTS = {"moe_intermediate_size": 64}
DELTA_RULE = {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
NEWER = {
    "qwen3_5": DELTA_RULE,
    "qwen3_5_moe": DELTA_RULE | EXPERTS | {"shared_expert_intermediate_size": 64},
    "lfm2": {"block_auto_adjust_ff_dim": False},
    "nemotron_h": EXPERTS | {"mamba_num_heads": 8, "mamba_head_dim": 32, "ssm_state_size": 64},
    "gpt_oss": {"intermediate_size": 128, "sliding_window": 64},
    "deepseek_v3": EXPERTS | {"qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32, "head_dim": 16},
    "gemma4": {"global_head_dim": 64, "sliding_window": 64, "use_double_wide_mlp": True},
}


@pytest.mark.parametrize("family", NEWER)
@pytest.mark.parametrize("options", [{}, {"gradient_checkpointing": True}], ids=["kept", "checkpointed"])
def test_the_plan_knows_hybrids_windows_and_latent_attention(one_row, plan, monkeypatch, family, options):
    job = one_row(family, 1500, **LARGER | NEWER[family]) | options
    text, work = plan(**job, gpus_per_node=0)
    planned = tensors_of(work, 0, 1, 1500)
    peak = max(bytes_over_time(monkeypatch, PlainBackend, "accumulate", **job))
    assert peak <= planned.gradients + planned.buffers + planned.activations <= 2 * peak
    assert "rough" not in text and len(NEWER) == len(MEASURED)
