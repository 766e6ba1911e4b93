"""The names of routed experts mean the same in every mixture, and the run says what it trains."""

import pytest
import stock
import torch
from runs import sft
from tiny import EVAL_ROWS

from shardtune.errors import UserError

NAMES = "gate_proj,up_proj,down_proj"
MIXTURES = {
    **{family: {} for family in ("mixtral", "qwen2_moe", "qwen3_moe", "qwen3_5_moe", "qwen3_next", "lfm2_moe")},
    **{family: {} for family in ("nemotron_h", "gpt_oss", "deepseek_v3", "llama4", "glm4_moe")},
    "granitemoe": {"intermediate_size": 48},
    "phimoe": {"intermediate_size": 48, "num_local_experts": 4},
    "jamba": {"intermediate_size": 48, "num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1},
    "gemma4": {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16},
}


def changed(base, output):
    """The weights that stock PEFT's merge changes."""
    before = dict(stock.load(base).named_parameters())
    return {name for name, weight in stock.merged(base, output.path).items() if not torch.equal(weight, before[name])}


def stacks(base):
    return {
        name
        for name, weight in stock.load(base).named_parameters()
        if weight.ndim == 3 and "conv" not in name and "vis" not in name
    }


@pytest.mark.parametrize("family", MIXTURES)
@pytest.mark.parametrize("way", ["usual names", "target_parameters"])
def test_every_stack_is_adapted_and_reloads(job, saved, family, way, capsys):
    job["model_name_or_path"] = base = saved(family, **MIXTURES[family])
    if way == "usual names":
        job["target_modules"] = "up_proj,down_proj" if family == "nemotron_h" else NAMES
    else:
        job |= {
            "target_modules": "q_b_proj" if family == "deepseek_v3" else "q_proj",
            "target_parameters": ",".join({".".join(name.split(".")[-2:]) for name in stacks(base)}),
        }
    output = sft(**job, learning_rate=3e-3, max_steps=2, save_steps=0)
    assert stacks(base) and stacks(base) <= changed(base, output)
    reloaded = stock.mean_loss(stock.load(base, output.path), EVAL_ROWS).item()
    assert (
        reloaded == pytest.approx(output.summary["eval_loss"], rel=1e-5)
        and reloaded < output.summary["initial_eval_loss"]
    )
    said = capsys.readouterr().out
    assert "The routed experts are trained, and their routers are frozen" in said and "loss is off" in said


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "gpt_oss"])
def test_either_familys_name_means_the_same_stack(job, saved, family, tmp_path):
    job |= {"model_name_or_path": saved(family), "max_steps": 1}
    found = [
        sft(**job | {"output_dir": tmp_path / name}, target_modules=f"q_proj,{name}") for name in ("w2", "down_proj")
    ]
    expected = {name for name in stacks(saved(family)) if name.endswith("down_proj")}
    assert [changed(saved(family), output) & stacks(saved(family)) for output in found] == [expected] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_modules": "up_proj"}, "up_proj and gate_proj are one tensor"),
        ({"target_modules": "q_proj,down_proj", "use_dora": True}, "down_proj names only the routed experts"),
        ({"target_parameters": "experts.down"}, "no matrix 'experts.down'.*experts.down_proj"),
        ({"target_parameters": "experts.down_proj", "lora_dropout": 0.1}, "needs plain LoRA"),
    ],
)
def test_what_cannot_be_adapted_is_refused(job, saved, options, message):
    with pytest.raises(UserError, match=message):
        sft(**job | {"model_name_or_path": saved("gpt_oss")}, **options)


@pytest.mark.parametrize(("family", "name"), [("deepseek_v3", "gate"), ("qwen3_5_moe", "gate"), ("gpt_oss", "router")])
def test_a_router_is_adapted_by_its_name(job, saved, family, name, capsys):
    job["model_name_or_path"] = base = saved(family)
    output = sft(**job, target_modules=f"o_proj,{name}", learning_rate=3e-3, max_steps=2)
    routers = {path for path, _ in stock.load(base).named_parameters() if path.endswith(f".{name}.weight")}
    assert routers and routers <= changed(base, output) and "routers are trained" in capsys.readouterr().out


def test_experts_without_a_gate_say_so(job, saved):
    with pytest.raises(UserError, match="have no gate projection"):
        sft(**job | {"model_name_or_path": saved("nemotron_h")}, target_modules=NAMES)
