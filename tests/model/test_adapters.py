"""Every kind of adapter, through the recipe in one process, and back into stock PEFT."""

import json
import shutil
import sys

import pytest
import stock
import torch
import transformers
from peft import LoraConfig, get_peft_model
from runs import LIKE_STOCK, ROOT, assert_same_run, command, run, sft
from safetensors.torch import load_file
from tiny import EVAL_ROWS, make_model, make_tokenizer

from shardtune.errors import UserError
from shardtune.model.lora import targets as adapter_targets
from shardtune.model.quantization import dense_weight

FAST = {"learning_rate": 3e-3, "global_batch_size": 3}


def assert_reloads(job, output):
    """Stock PEFT on the untouched base gives the loss that the trained model had, and that loss has fallen."""
    model = stock.load(job["model_name_or_path"], output.path)
    assert stock.mean_loss(model, EVAL_ROWS).item() == pytest.approx(output.summary["eval_loss"], rel=1e-5)
    assert output.summary["eval_loss"] < output.summary["initial_eval_loss"] - 0.01


def base_loss(job):
    return stock.mean_loss(stock.load(job["model_name_or_path"]), EVAL_ROWS).item()


@pytest.mark.parametrize("optim, rate", [("sgd", 0.05), ("adamw", 2e-4)])
@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("micro_batch_tokens", [1, 4096])
def test_one_process_is_a_plain_peft_loop(job, optim, rate, use_dora, micro_batch_tokens):
    settings = LIKE_STOCK | {"micro_batch_tokens": micro_batch_tokens}
    output = sft(**job, **settings, optim=optim, learning_rate=rate, use_dora=use_dora)
    weights = stock.train(job["model_name_or_path"], optim=optim, rate=rate, lora={"use_dora": use_dora})[0]
    torch.testing.assert_close(output.adapter, weights, atol=1e-5, rtol=0)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("variant", [{}, {"use_dora": True, "use_rslora": True}], ids=["lora", "rs-dora"])
@pytest.mark.parametrize("init_weights", ["true", "false", "gaussian", "pissa", "pissa_niter_2", "olora"])
def test_initialisations_load_on_the_untouched_base(job, saved, family, variant, init_weights):
    job["model_name_or_path"] = saved(family)
    output = sft(**job, **FAST, **variant, init_weights=init_weights, lora_rank=4, lora_alpha=6)
    assert_reloads(job, output)
    starts_as_base = output.summary["initial_eval_loss"] == pytest.approx(base_loss(job), rel=1e-5)
    assert starts_as_base == (init_weights != "false")
    assert output.adapter_config["r"] == (8 if init_weights[0] in "po" else 4)


def test_pissa_starts_from_the_principal_components(job):
    adapter = sft(**job, init_weights="pissa", lora_rank=4, learning_rate=0).adapter
    a, b = (adapter[f"base_model.model.model.layers.0.mlp.up_proj.lora_{side}.weight"] for side in "AB")
    u, s, v = torch.linalg.svd(stock.load(job["model_name_or_path"]).model.layers[0].mlp.up_proj.weight)
    torch.testing.assert_close(32 / 4 * b[:, :4] @ a[:4], u[:, :4] * s[:4] @ v[:4])


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("settings", [{"quantization_bit": 4}, {"quantization_bit": 8}, {"init_weights": "loftq"}])
def test_quantised_results_reload(job, saved, family, settings):
    job["model_name_or_path"] = saved(family)
    assert_reloads(job, sft(**job, **FAST, **settings, optim="adamw_8bit"))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("scaling", [{"lora_alpha": 2}, {"lora_alpha": 8}, {"lora_alpha": 32}, {"use_rslora": True}])
def test_loftq_removes_the_best_low_rank_part_of_the_error(job, bits, scaling):
    output = sft(**job, **scaling, init_weights="loftq", quantization_bit=bits, learning_rate=0)
    original = stock.load(job["model_name_or_path"]).model.layers[1].mlp.down_proj.weight
    layer = stock.load(job["model_name_or_path"], output.path).base_model.model.model.layers[1].mlp.down_proj
    error = original - dense_weight(layer.base_layer)
    left = (error - layer.get_delta_weight("default")).norm().item()
    assert left == pytest.approx(torch.linalg.svdvals(error)[8:].norm().item(), rel=1e-3)
    assert left < 0.8 * error.norm()


@pytest.mark.parametrize("bits", [4, 8])
def test_quantised_dora_is_dora_on_the_dequantised_base(job, bits, tmp_path):
    settings = LIKE_STOCK | {"optim": "sgd", "learning_rate": 0.05}
    plain = sft(**job | {"output_dir": tmp_path / "plain"}, quantization_bit=bits, max_steps=1)
    dense = stock.load(job["model_name_or_path"])
    for name, layer in stock.load(job["model_name_or_path"], plain.path).unload().named_modules():
        if name.endswith("_proj"):
            dense.get_submodule(name).weight.data = dense_weight(layer)
    dense.save_pretrained(tmp_path / "dense")
    weights = stock.train(tmp_path / "dense", optim="sgd", rate=0.05, lora={"use_dora": True})[0]
    torch.testing.assert_close(
        sft(**job, **settings, quantization_bit=bits, use_dora=True).adapter, weights, atol=1e-5, rtol=0
    )


@pytest.mark.parametrize(
    ("targets", "layers"),
    [
        ("q_proj,down_proj", {"0.q_proj", "0.down_proj", "1.q_proj", "1.down_proj"}),
        (r".*\.1\..*[kv]_proj", {"1.k_proj", "1.v_proj"}),
    ],
)
def test_target_modules(job, targets, layers):
    output = sft(**job, **FAST, target_modules=targets, lora_dropout=0.1)
    assert {f"{name.split('.')[4]}.{name.split('.')[6]}" for name in output.adapter} == layers
    assert_reloads(job, output)


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "qwen3_moe"])
@pytest.mark.parametrize("use_dora", [False, True])
def test_mixtures_of_experts(job, saved, family, use_dora, capsys):
    job["model_name_or_path"] = saved(family)
    output = sft(**job, **FAST, use_dora=use_dora)
    assert_reloads(job, output)
    assert any(".experts." in name for name in output.adapter) == (not use_dora)
    assert ("leaves them frozen" in capsys.readouterr().out) == use_dora


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        {"lora_dropout": 0.05},
        {"init_weights": "pissa", "lora_rank": 1, "lora_alpha": 4},
        {"target_modules": ".*(attn|shared).*_proj"},
    ],
)
def test_adapters_of_shared_experts_do_not_spread_to_the_stacked_ones_on_loading(job, saved, tmp_path, options):
    """From 20 layers on, PEFT shortens their names, here to those that mean the stacked experts too."""
    job["model_name_or_path"] = saved("qwen2_moe", num_hidden_layers=3)
    output = sft(**job, **FAST, **options, save_steps=2)
    resumed = {"output_dir": tmp_path / "resumed", "resume_from_checkpoint": output.path / "checkpoint-2"}
    assert_same_run(sft(**job | resumed, **FAST, **options), output)
    assert not any(
        ".experts." in name
        for name in stock.load(job["model_name_or_path"], output.path).state_dict()
        if "lora" in name
    )
    assert_reloads(job, output)

    short = sorted({name.rpartition(".")[2] for name in output.adapter_config["target_modules"]})
    (output.path / "adapter_config.json").write_text(json.dumps(output.adapter_config | {"target_modules": short}))
    alone = shutil.copytree(output.path, tmp_path / "short", ignore=shutil.ignore_patterns("checkpoint-*"))
    both = f"{alone},{output.path}/checkpoint-3"  # the same weights
    merged = run("export", checkpoints=both, output_dir=tmp_path / "merged").path
    assert stock.mean_loss(stock.load(merged), EVAL_ROWS).item() == pytest.approx(output.summary["eval_loss"], rel=1e-5)
    assert_reloads(job, sft(**job | {"output_dir": tmp_path / "more"}, **FAST, adapter_name_or_path=output.path))


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe"])
def test_a_pattern_adapts_only_its_own_layers_in_a_mixture_of_experts(job, saved, family, monkeypatch):
    job |= {"model_name_or_path": saved(family), "target_modules": r".*\.1\..*(q_proj|experts\.(w.|.*_proj))", **FAST}
    output = sft(**job, save_steps=2)
    assert {".".join(name.split(".")[4:7]) for name in output.adapter} == {"1.self_attn.q_proj", "1.mlp.experts"}
    assert_reloads(job, output)

    def resumes(whole):
        resumed = {"output_dir": f"{whole.path}-resumed", "resume_from_checkpoint": whole.path / "checkpoint-2"}
        assert_same_run(sft(**job | resumed), whole)

    resumes(output)
    with monkeypatch.context() as patch:  # as in a release that left the pattern to PEFT
        patch.setattr(adapter_targets, "target_modules", lambda _, __, options, ___: options.target_modules)
        wider = sft(**job | {"output_dir": f"{output.path}-wider"}, save_steps=2)
    assert len(wider.adapter) > len(output.adapter)
    resumes(wider)


def test_a_pattern_for_shared_experts_beside_a_dense_layer_resumes(job, saved, tmp_path):
    sizes = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "head_dim": 8}
    job |= {"model_name_or_path": saved("glm4_moe", num_hidden_layers=4, **sizes), **FAST}
    whole = sft(**job, target_modules=".*(attn|shared).*_proj", save_steps=2)
    resumed = {"output_dir": tmp_path / "resumed", "resume_from_checkpoint": whole.path / "checkpoint-2"}
    assert_same_run(sft(config=whole.path / "run.yaml", **resumed), whole)


def test_experts_that_peft_does_not_find_are_said_to_stay_frozen(job, saved, capsys):
    output = sft(**job | {"model_name_or_path": saved("granitemoe", intermediate_size=48)}, max_steps=1)
    said = capsys.readouterr().out
    assert "all-linear does not reach the stacked experts" in said and "The routed experts are frozen" in said
    assert not any(".experts." in name for name in output.adapter)


def test_a_weight_that_mamba_reads_directly_is_neither_split_nor_quantised(job, saved):
    job["model_name_or_path"] = saved("mamba", state_size=4, time_step_rank=8)
    with pytest.raises(UserError, match=r"pissa would change the model: it reads the weight of \S+dt_proj"):
        sft(**job, init_weights="pissa")
    assert_reloads(job, sft(**job, **FAST))
    assert_reloads(job, sft(**job, **FAST, quantization_bit=4, overwrite_output_dir=True))


@pytest.mark.parametrize("settings", [{"init_weights": "loftq"}, {"quantization_bit": 8}, {"template": "default"}])
def test_continuing_keeps_the_adapters_quantisation_and_template(job, settings, tmp_path):
    earlier = sft(**job | {"output_dir": tmp_path / "earlier"}, **FAST, **settings)
    output = sft(**job, adapter_name_or_path=earlier.path)
    assert output.summary["initial_eval_loss"] == pytest.approx(earlier.summary["eval_loss"], rel=1e-6)


def test_continuing_unquantised_on_request(job, tmp_path):
    earlier = sft(**job | {"output_dir": tmp_path / "earlier"}, quantization_bit=4).path
    output = sft(**job, adapter_name_or_path=earlier, quantization_bit="none")
    again = sft(config=output.path / "run.yaml", output_dir=tmp_path / "again")
    assert not any((run.path / "quantization_config.json").exists() for run in (output, again))


@pytest.mark.parametrize("init_weights", ["true", "olora"])
def test_lora_dtype(job, init_weights):
    output = sft(**job, **FAST, lora_dtype="bf16", init_weights=init_weights, lora_alpha=8, num_train_epochs=2)
    assert {tensor.dtype for tensor in output.adapter.values()} == {torch.bfloat16}
    reloaded = stock.mean_loss(stock.load(job["model_name_or_path"], output.path), EVAL_ROWS).item()
    assert reloaded == pytest.approx(output.summary["eval_loss"], rel=2**-8)
    assert reloaded < base_loss(job) - 0.1


def test_full_model_in_bf16(job):
    output = sft(**job, **FAST, finetuning_type="full", dtype="bf16")
    assert {tensor.dtype for tensor in load_file(output.path / "model.safetensors").values()} == {torch.bfloat16}
    assert json.loads((output.path / "config.json").read_text())["dtype"] == "bfloat16"
    model = stock.load(output.path)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert stock.mean_loss(model, EVAL_ROWS).item() == pytest.approx(output.summary["eval_loss"], rel=2**-8)


def test_a_part_that_only_decays_is_no_reason_for_fp32(job, tmp_path):
    job["model_name_or_path"] = base = tmp_path / "base"
    make_model("gemma3").bfloat16().save_pretrained(base)
    make_tokenizer().save_pretrained(base)
    output = sft(**job, **FAST, finetuning_type="full", dtype="bf16")
    config = json.loads((output.path / "config.json").read_text())
    assert {part["dtype"] for part in (config, config["text_config"], config["vision_config"])} == {"bfloat16"}


@pytest.mark.parametrize("family", ["phimoe", "llama4_text"])
def test_a_router_that_passes_for_a_linear_layer_is_left_alone(job, tmp_path, family):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "intermediate_size_mlp": 32, "num_local_experts": 4}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    config = transformers.AutoConfig.for_model(family, vocab_size=300, pad_token_id=0, **sizes)
    job["model_name_or_path"] = base = tmp_path / "base"
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(base)
    make_tokenizer().save_pretrained(base)
    with pytest.raises(UserError, match="router is a router"):
        sft(**job, target_modules="q_proj,router")
    output = sft(**job, **FAST)
    reloaded = stock.mean_loss(stock.load(base, output.path), EVAL_ROWS).item()
    assert reloaded == pytest.approx(output.summary["eval_loss"], rel=1e-5)
    assert reloaded < output.evaluations[0]["eval_loss"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "settings",
    [
        {"init_lora_weights": False, "use_dora": True, "rank_pattern": {"v_proj": 2}, "modules_to_save": ["norm"]},
        {"init_lora_weights": "pissa", "alpha_pattern": {"v_proj": 9}},
        {"init_lora_weights": False, "target_modules": ["q_proj", "embed_tokens"]},
    ],
)
def test_continuing_an_adapter_that_peft_made(job, settings, tmp_path):
    config = LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": ["q_proj", "v_proj"]} | settings)
    earlier = get_peft_model(stock.load(job["model_name_or_path"]), config)
    for parameter in earlier.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
    earlier.save_pretrained(tmp_path / "earlier")

    output = sft(**job, **FAST, adapter_name_or_path=tmp_path / "earlier", num_train_epochs=4)
    assert output.summary["initial_eval_loss"] == pytest.approx(stock.mean_loss(earlier, EVAL_ROWS).item(), rel=1e-5)
    assert output.adapter.keys() == load_file(tmp_path / "earlier" / "adapter_model.safetensors").keys()
    assert_reloads(job, output)


def test_continuing_refuses_another_shape_or_base(job, saved, tmp_path):
    earlier = sft(**job | {"output_dir": tmp_path / "earlier"}, lora_rank=4, target_modules="q_proj").path
    with pytest.raises(UserError, match=r"lora_rank is 8, but .* has 4"):
        sft(**job, adapter_name_or_path=earlier, lora_rank=8)
    for change in ({"num_hidden_layers": 1}, {"num_hidden_layers": 3}, {"hidden_size": 16}):
        with pytest.raises(UserError, match=r"does not fit this model"):
            sft(**job | {"model_name_or_path": saved("llama", **change)}, adapter_name_or_path=earlier)


def test_result_loads_in_a_process_without_shardtune(job):
    output = sft(**job, **FAST, use_dora=True, init_weights="pissa_niter_2", modules_to_save="lm_head")
    script = "import sys, stock, tiny; print(stock.mean_loss(stock.load(*sys.argv[1:]), tiny.EVAL_ROWS).item())"
    script += "; assert 'shardtune' not in sys.modules"
    done = command(sys.executable, "-c", script, job["model_name_or_path"], output.path, cwd=ROOT / "tests/support")
    assert done.returncode == 0, done.stderr
    assert float(done.stdout) == pytest.approx(output.summary["eval_loss"], rel=1e-5)
