"""The proof, on models whose code comes from their repository."""

import pytest
import stock
import torch
import transformers
from like_stock import CPU
from peft import PeftModel
from runs import sft
from tiny import EVAL_ROWS, make_model, make_tokenizer

from shardtune.model.fast.proof import prove
from shardtune.objectives.causal_lm import CausalLM

CODE = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM


class OwnConfig(LlamaConfig):
    model_type = "own"
    layer_look_back: int = 3000


class Mixer(torch.nn.Module):
    def __init__(self, norm, config):
        super().__init__()
        self.weight, self.norm, self.config = torch.nn.Parameter(torch.ones(1)), norm, config

    def forward(self, x):
        x, back = self.norm(x), self.config.layer_look_back
        return x + {change}


class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.layers[0].input_layernorm = Mixer(self.model.layers[0].input_layernorm, config)
        self.post_init()
"""
SHIFTED = "torch.nn.functional.pad(x, (0, 0, {0}, 0))[:, : x.shape[1]]"
# What a layer adds outside attention, and whether rows may then be packed.
CHANGES = {
    "within a token": ("x.tanh()", True),
    "the token before": (SHIFTED.format(1), False),
    "faintly": ("1e-3 * " + SHIFTED.format(1), False),
    "only in long rows": (SHIFTED.format("back"), False),
    "only in the gradient": ("(lambda y: y - y.detach())(" + SHIFTED.format(1) + ")", False),
    "the row's mean": ("x.mean(1, keepdim=True)", False),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_model_that_mixes_tokens_outside_attention_is_not_packed(name, job, tmp_path, capsys, monkeypatch):
    change, is_packed = CHANGES[name]
    job["model_name_or_path"] = base = tmp_path / f"own_{[*CHANGES].index(name)}"
    llama = make_model("llama")
    llama.config.auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    state, mixer = llama.state_dict(), "model.layers.0.input_layernorm"
    state[f"{mixer}.norm.weight"], state[f"{mixer}.weight"] = state[f"{mixer}.weight"], torch.ones(1)
    llama.save_pretrained(base, state_dict=state)
    make_tokenizer().save_pretrained(base)
    (base / "own.py").write_text(CODE.format(change=change))
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))

    output = sft(**job, trust_remote_code=True, max_steps=1, learning_rate=0.01)
    assert ("packing" in output.summary["fast_path"]) == is_packed and "chunked_loss" in output.summary["fast_path"]
    (line,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("Fast path"))
    assert ("Off for this model: packing" in line) != is_packed
    assert ("a forward pass to itself" in line) == (name == "the row's mean")
    model = PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(base, trust_remote_code=True), output.path
    )
    assert stock.mean_loss(model, EVAL_ROWS, end="\n").item() == pytest.approx(output.summary["eval_loss"], rel=1e-5)


def test_a_layer_that_the_configuration_does_not_describe_turns_the_fast_path_off(capsys):
    class Added(torch.nn.Module):
        def forward(self, x):
            return x.cumsum(1)

    model = make_model("llama")
    model.model.norm = Added()
    assert not CausalLM(model, CPU).is_fast and "does not describe its Added" in capsys.readouterr().out


def test_it_needs_no_weights_and_leaves_the_random_state():
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model("mistral"))
    before = torch.get_rng_state()
    assert model.num_parameters() > 7e9 and not prove(model).refused
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    ("family", "options", "layer"),
    [
        ("qwen3_5", {"target_modules": "q_proj", "target_parameters": "conv1d.weight"}, "linear_attn.conv1d"),
        ("lfm2", {"target_modules": "q_proj,conv.conv", "lora_rank": 32}, "conv.conv"),
        ("qwen3_5", {}, None),
    ],
)
def test_the_run_names_the_adapters_that_learn_nothing(job, saved, family, options, layer, capsys):
    output = sft(**job | {"model_name_or_path": saved(family)}, **options, max_steps=1)
    idle = [name for name, weight in output.adapter.items() if "lora_B" in name and not weight.any()]
    warnings = [line for line in capsys.readouterr().err.splitlines() if "learn nothing" in line]
    assert len(idle) == len(warnings) == bool(layer) and all(f"layers.0.{layer}" in one for one in (*idle, *warnings))


def test_an_adapter_on_the_heads_parameter_trains_as_on_the_plain_path(job, saved, tmp_path):
    job |= {"model_name_or_path": saved("glm4"), "target_modules": "q_proj", "target_parameters": "lm_head.weight"}
    fast, plain = (
        sft(**job | {"output_dir": tmp_path / str(on)}, fast_path=on, optim="sgd", learning_rate=0.1)
        for on in (True, False)
    )
    assert "packing" in fast.summary["fast_path"] and fast.adapter["base_model.model.lm_head.lora_B.weight"].any()
    torch.testing.assert_close(fast.adapter, plain.adapter, atol=1e-6, rtol=0)
