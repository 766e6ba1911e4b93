import json
import re
import shutil
import subprocess
import sys
from contextlib import suppress

import pytest
import stock
import torch
import transformers
from peft.utils.integrations import dequantize_bnb_weight
from runs import ROOT, flags, outcome, run, started
from safetensors.torch import load_file, save_file
from stock import CLASSIFIER, stock_model
from tiny import CHATML, make_model, make_tokenizer

from shardtune.errors import TrainingError, UserError
from shardtune.export import weights

IDS = torch.arange(40, 70)[None]
STEPS = {"learning_rate": 0.01, "global_batch_size": 2, "max_steps": 4, "save_steps": 1}


@pytest.fixture
def train(saved, data_for, tmp_path):
    def train(family="llama", recipe="sft", name="run", **options):
        base = options.pop("base", None) or saved(family)
        return base, run(**STEPS | data_for(recipe) | options, model_name_or_path=base, output_dir=tmp_path / name).path

    return train


@pytest.fixture
def export(tmp_path):
    return lambda name="merged", **options: run("export", output_dir=tmp_path / name, **options).path


def loaded(folder, kind=transformers.AutoModelForCausalLM):
    model, found = kind.from_pretrained(folder, output_loading_info=True, attn_implementation="eager")
    assert not any(found.values())
    return model


def stored(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("qwen2", {"use_dora": True, "use_rslora": True}),
        ("gpt2", {"use_dora": True}),
        ("gemma3", {"init_weights": "pissa"}),
        ("mixtral", {}),
        ("llama", {"use_dora": True, "swa_start": 2, "swa_space": "weights"}),
        ("llama", {"modules_to_save": "lm_head,norm"}),
        ("llama", {"target_modules": "embed_tokens,lm_head,q_proj"}),
        ("qwen2", {"target_modules": "embed_tokens,q_proj", "use_dora": True}),
    ],
)
def test_a_merged_model_computes_what_stock_peft_does(train, export, tmp_path, family, options):
    base, adapter = train(family, **options)
    merged = export(adapter_name_or_path=adapter, shard_megabytes=0.02)
    expected = stock.load(base, adapter)(IDS).logits
    assert (expected - stock.load(base)(IDS).logits).abs().max() > 0.05
    torch.testing.assert_close(loaded(merged)(IDS).logits, expected, atol=2e-5, rtol=0)
    unties = family == "llama" and "lm_head" in str(options)
    assert stored(merged).keys() == {*stored(type(merged)(base)), *["lm_head.weight"] * unties}
    assert len([*merged.glob("model-*")]) > 2
    assert transformers.AutoTokenizer.from_pretrained(merged).chat_template == CHATML
    assert json.loads((merged / "export.json").read_text())["logit_error"] < 1e-5


@pytest.mark.parametrize(
    ("family", "recipe", "options"),
    [
        ("bert", "classify", {"use_dora": True}),
        ("distilbert", "classify", {"quantization_bit": 4}),
        ("llama", "classify", {}),
        ("bert", "pretrain", {}),
    ],
)
def test_other_tasks_keep_their_head_and_labels(train, export, family, recipe, options):
    base, adapter = train(family, recipe, **options)
    kind = CLASSIFIER if recipe == "classify" else transformers.AutoModelForMaskedLM
    merged = loaded(export(adapter_name_or_path=adapter, quantization_bit="none"), kind)
    torch.testing.assert_close(
        merged(IDS).logits, stock_model(kind, base, adapter).eval()(IDS).logits, atol=2e-5, rtol=0
    )
    assert recipe != "classify" or merged.config.id2label == {0: "long", 1: "short", 2: "sum"}


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {"init_weights": "loftq"}), ("llama", {"quantization_bit": 8}), ("gpt2", {"quantization_bit": 4})],
)
def test_a_quantised_run_merges_into_the_weights_that_it_was_trained_on(train, export, family, options):
    base, adapter = train(family, **options)
    expected = stock.load(base, adapter)(IDS).logits
    torch.testing.assert_close(loaded(export(adapter_name_or_path=adapter))(IDS).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("family", "bits"), [("llama", 4), ("gemma", 4), ("llama", 8)])
def test_a_base_is_quantised_from_the_precision_that_the_run_loaded_it_in(train, export, family, bits):
    base, adapter = train(family, quantization_bit=bits, dtype="bf16", learning_rate=0)
    merged = stored(export(adapter_name_or_path=adapter))
    for name, layer in stock.load(base, adapter, torch.bfloat16).get_base_model().named_modules():
        if name.endswith("_proj"):
            weight = layer.base_layer.weight
            trained_on = dequantize_bnb_weight(weight, weight.quant_state if bits == 4 else layer.base_layer.state)
            # Neighbouring levels are further apart than this.
            torch.testing.assert_close(merged[f"{name}.weight"], trained_on.float(), atol=0, rtol=2**-8 + 1e-5)


def test_the_files_say_what_precision_a_base_has_and_not_its_config(train, export, saved, tmp_path):
    base = shutil.copytree(saved("llama"), tmp_path / "base")
    (base / "config.json").write_text((base / "config.json").read_text().replace("float32", "bfloat16"))
    _, adapter = train(base=base)
    torch.testing.assert_close(stored(export(adapter_name_or_path=adapter)), stock.merged(base, adapter))


@pytest.fixture
def in_bf16(tmp_path):
    def in_bf16(family, **overrides):
        make_model(family, **overrides).bfloat16().save_pretrained(tmp_path / "base")
        make_tokenizer().save_pretrained(tmp_path / "base")
        return tmp_path / "base"

    return in_bf16


@pytest.mark.parametrize(("family", "targets"), [("mixtral", "w1,w2,w3"), ("gemma", "embed_tokens")])
def test_rounding_spares_the_adapters_of_experts_and_embeddings_too(train, export, in_bf16, family, targets):
    base, faint = train(base=in_bf16(family), target_modules=targets, learning_rate=1e-6)
    with pytest.raises(UserError, match=r"Rounding to bfloat16 would undo \d\d+%"):
        export("lost", adapter_name_or_path=faint, dtype="bf16")
    merged = loaded(export(adapter_name_or_path=faint))
    torch.testing.assert_close(merged(IDS).logits, stock.load(base, faint)(IDS).logits, atol=2e-5, rtol=0)


def test_a_full_fine_tune_is_not_rounded_away(train, export, in_bf16, capsys):
    """A step of 1e-6 is a hundredth of bf16's own between two weights."""
    job = {"base": in_bf16("llama"), "finetuning_type": "full", "dtype": "bf16", "lr_scheduler_type": "constant"}
    base, folder = train(**job, learning_rate=1e-6, swa_start=2)
    assert re.search(r"bfloat16 would undo 9\d% of the training", capsys.readouterr().out)
    assert loaded(folder).dtype == torch.float32
    moved = [(stored(folder)[name] != before).float().mean() for name, before in stored(base).items() if "mlp" in name]
    assert min(moved) > 0.95
    torch.testing.assert_close(stored(export(checkpoints=folder, last_checkpoints=3)), stored(folder), atol=0, rtol=0)


def test_half_precision_is_kept_unless_it_would_lose_the_adapter(train, export, in_bf16, tmp_path):
    base, adapter = train(base=in_bf16("llama"))
    merged = stored(export(adapter_name_or_path=adapter))
    torch.testing.assert_close(
        merged, {k: v.bfloat16() for k, v in stock.merged(base, adapter).items()}, atol=0, rtol=2**-7
    )

    _, faint = train(base=base, name="faint", learning_rate=1e-6)
    with pytest.raises(UserError, match=r"Rounding to bfloat16 would undo 9\d% .* --dtype fp32"):
        export("lost", adapter_name_or_path=faint, dtype="bf16")
    assert not (tmp_path / "lost").exists()
    torch.testing.assert_close(
        stored(export("exact", adapter_name_or_path=faint)), stock.merged(base, faint), atol=1e-7, rtol=0
    )

    # A new head that has learnt much must not hide that the rest would be lost.
    _, classifier = train(recipe="classify", base=base, name="head", finetune_lr_multiplier=1e-4, seed=1)
    assert loaded(export("classifier", adapter_name_or_path=classifier), CLASSIFIER).dtype == torch.float32


def test_what_transformers_keeps_in_fp32_is_never_rounded(train, export, tmp_path):
    """In bf16 these biases would all be 8, and the router would choose other experts."""
    sizes = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "head_dim": 8}
    model, bias = make_model("glm4_moe", **sizes).bfloat16(), torch.tensor([8.01, 8.02, 7.99, 8.03])
    model.model.layers[1].mlp.gate.e_score_correction_bias = bias
    model.save_pretrained(base := tmp_path / "base")
    make_tokenizer().save_pretrained(base)
    _, adapter = train(base=base, dtype="bf16")
    _, full = train(base=base, dtype="bf16", name="full", finetuning_type="full")
    for folder in (export(adapter_name_or_path=adapter), full, export("averaged", checkpoints=full)):
        files, held = stored(folder), loaded(folder).state_dict()
        assert torch.equal(files["model.layers.1.mlp.gate.e_score_correction_bias"], bias)
        assert files["lm_head.weight"].dtype == torch.bfloat16
        assert all(files[name].dtype == held[name].dtype for name in files.keys() & held.keys())


@pytest.mark.parametrize(("base_is_half", "dtype"), [(True, "fp32"), (True, "fp16"), (False, "bf16")])
@pytest.mark.parametrize("options", [{}, {"modules_to_save": "embed_tokens"}, {"target_modules": "embed_tokens"}])
def test_gemmas_rounded_scale_is_not_taken_for_a_wrong_merge(
    train, export, in_bf16, saved, base_is_half, dtype, options
):
    """The root of 48 is 6.928, and 6.938 in bf16."""
    _, adapter = train(base=(in_bf16 if base_is_half else saved)("gemma", hidden_size=48), max_steps=2, **options)
    merged = export(adapter_name_or_path=adapter, dtype=dtype)
    assert json.loads((merged / "export.json").read_text())["merge_error"] < 1e-5


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
@pytest.mark.parametrize(
    ("family", "sizes", "targets"),
    [
        ("phi", {}, "q_proj,lm_head"),
        ("mamba2", {"num_heads": 8, "head_dim": 8, "n_groups": 1, "chunk_size": 16}, "all"),
    ],
)
def test_no_part_of_the_check_runs_in_half_precision(train, export, in_bf16, family, sizes, targets, dtype):
    """Phi's head has a bias, and Mamba casts its last state to the precision of the head."""
    _, adapter = train(base=in_bf16(family, **sizes), target_modules=targets, max_steps=2)
    merged = export(adapter_name_or_path=adapter, dtype=dtype)
    assert json.loads((merged / "export.json").read_text())["merge_error"] < 1e-5


def test_half_precision_hides_no_wrong_merge(train, export, in_bf16, monkeypatch):
    """Each weight is off by about one step of bf16."""
    (_, adapter), right = train(base=in_bf16("llama")), weights.merged_linear
    monkeypatch.setattr(weights, "merged_linear", lambda layer: right(layer) * 1.004)
    with pytest.raises(TrainingError, match="off the unmerged"):
        export(adapter_name_or_path=adapter)


def test_a_wrong_merge_is_caught_and_leaves_the_earlier_export(train, export, monkeypatch):
    _, adapter = train()
    before = stored(export(adapter_name_or_path=adapter))
    with pytest.raises(UserError, match="overwrite_output_dir"):
        export(adapter_name_or_path=adapter)
    right = weights.merged_linear
    monkeypatch.setattr(weights, "merged_linear", lambda layer: right(layer) * 1.01)
    with pytest.raises(TrainingError, match="off the unmerged"):
        export(adapter_name_or_path=adapter, overwrite_output_dir=True)
    monkeypatch.undo()
    torch.testing.assert_close(stored(adapter.parent / "merged"), before, atol=0, rtol=0)
    again = export(adapter_name_or_path=adapter, overwrite_output_dir=True, shard_megabytes=0.02)
    assert not (again / "model.safetensors").exists()


@pytest.mark.parametrize(
    "options",
    [
        {"swa_space": "factors"},
        {"swa_space": "weights", "swa_decay": 0.6},
        {"swa_space": "weights", "swa_max_rank": 10},
    ],
)
def test_averaging_afterwards_gives_what_training_gave(train, export, options):
    base, folder = train(use_dora=True, swa_start=2, **options)
    adapter = export("adapter", checkpoints=folder, last_checkpoints=3, merge=False, **options)
    torch.testing.assert_close(stored(adapter), stored(folder), atol=0, rtol=0)
    merged = export(checkpoints=",".join(f"{folder}/checkpoint-{step}" for step in (4, 2, 3)), **options)
    torch.testing.assert_close(stored(merged), stock.merged(base, folder), atol=1e-6, rtol=0)


@pytest.mark.parametrize("options", [{"init_weights": "pissa"}, {"finetuning_type": "full"}])
def test_the_average_in_weight_space_is_the_mean_of_the_models(train, export, options):
    base, folder = train(**options)
    models = [stock.merged(base, p) if "init_weights" in options else stored(p) for p in folder.glob("checkpoint-*")]
    mean = {name: sum(model[name] for model in models) / 4 for name in models[0]}
    torch.testing.assert_close(
        stored(export(checkpoints=f"{folder}/checkpoint-*", swa_space="weights")), mean, atol=1e-6, rtol=0
    )


def test_what_cannot_be_exported_is_refused_by_name(train, export, saved, tmp_path):
    base = shutil.copytree(saved("llama"), tmp_path / "base")
    (_, first), (_, reseeded), (_, wider) = (
        train(base=base),
        train(base=base, name="b", seed=1),
        train(base=base, name="c", lora_rank=4),
    )

    def refused(match, **options):
        with pytest.raises(UserError, match=match):
            export(**options)
        assert not (tmp_path / "merged").exists()

    refused("either adapter_name_or_path")
    refused("swa_space has no effect without checkpoints", adapter_name_or_path=first, swa_space="weights")
    refused("whole model already", adapter_name_or_path=base)
    refused("only 4", checkpoints=first, last_checkpoints=5)
    refused("differ in their start", checkpoints=f"{first},{reseeded}")
    refused("differ in their r", checkpoints=f"{first},{wider}")
    refused("is also the input", adapter_name_or_path=first, name="run", overwrite_output_dir=True)
    refused("and no export", adapter_name_or_path=first, name="b", overwrite_output_dir=True)
    refused("does not fit", adapter_name_or_path=first, model_name_or_path=saved("llama", hidden_size=64))
    (first / "checkpoint-2" / "adapter_model.safetensors").write_bytes(b"")
    refused("checkpoint-2 is damaged", checkpoints=first)
    save_file({name: tensor + 1 for name, tensor in stored(base).items()}, base / "model.safetensors")
    refused("not those that", adapter_name_or_path=first)
    shutil.rmtree(base)
    refused("is not here. Give model_name_or_path", adapter_name_or_path=first)


def test_merging_holds_a_small_part_of_the_model(train, saved, tmp_path):
    """Mapped files are the kernel's cache, so the measure is the memory that is not backed by a file."""
    large = saved("llama", hidden_size=768, intermediate_size=2048, num_hidden_layers=24, initializer_range=0.02)
    size = (type(tmp_path)(large) / "model.safetensors").stat().st_size

    def peak(base, name):
        model = stock.get_peft_model(
            stock.load(base), stock.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        )
        model.save_pretrained(tmp_path / name)
        options = flags(
            adapter_name_or_path=tmp_path / name, output_dir=tmp_path / f"{name}-merged", shard_megabytes=20
        )
        most = 0
        with started(sys.executable, ROOT / "train" / "export.py", *options) as process:
            while process.poll() is None:
                memory = process.memory_info()
                most = max(most, memory.rss - memory.shared)
                with suppress(subprocess.TimeoutExpired):
                    process.communicate(timeout=0.01)
            assert "Verified" in (done := outcome(process)).stdout, done.stderr
        return most

    assert size > 600e6
    assert peak(large, "large") - peak(saved("llama"), "small") < size / 3
