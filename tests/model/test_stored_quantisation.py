"""Checkpoints that are stored quantised train and merge as their dequantised twins do."""

import json
from functools import cache
from pathlib import Path

import pytest
import stock
import torch
from quantised_files import by_bitsandbytes, in_fp8, in_groups, in_mxfp4, labelled_as
from runs import LIKE_STOCK, assert_same_run, run, sft
from safetensors.torch import load_file

from shardtune.errors import UserError

IDS = torch.arange(40, 70)[None]
SGD = {"optim": "sgd", "learning_rate": 0.05}
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
BITSANDBYTES = {
    "nf4": NF4 | {"bnb_4bit_compute_dtype": "bfloat16"},
    "fp4": {"load_in_4bit": True},
    "int8": {"load_in_8bit": True},
    "partly": NF4 | {"llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp"]},
    "for-fsdp": NF4 | {"bnb_4bit_quant_storage": "bfloat16"},
}
KINDS = ["nf4", "fp4", "int8", "partly", "fp8", "fp8-experts", "mxfp4"]


@pytest.fixture(scope="module")
def files(saved, tmp_path_factory):
    @cache
    def files(kind):
        folder = tmp_path_factory.mktemp(kind)
        if kind in BITSANDBYTES:
            return by_bitsandbytes(saved("qwen2", intermediate_size=64), folder, **BITSANDBYTES[kind])
        if kind == "mxfp4":
            return in_mxfp4(saved("gpt_oss", intermediate_size=32), folder)
        return in_fp8(saved("llama" if kind == "fp8" else "deepseek_v3"), folder)

    return files


@pytest.mark.parametrize("kind", KINDS)
def test_it_trains_and_merges_as_its_twin(files, job, tmp_path, kind):
    stored, twin = files(kind)
    output = sft(**job | LIKE_STOCK | SGD | {"model_name_or_path": stored})
    weights, losses, _ = stock.train(twin, optim="sgd", rate=0.05, lora={})
    torch.testing.assert_close(output.adapter, weights, atol=1e-5, rtol=0)
    assert [line["loss"] for line in output.steps] == pytest.approx(losses, rel=1e-5)

    merged = run("export", adapter_name_or_path=output.path, output_dir=tmp_path / "merged").path
    assert "quantization_config" not in json.loads((merged / "config.json").read_text())
    assert load_file(merged / "model.safetensors").keys() == load_file(f"{twin}/model.safetensors").keys()
    expected = stock.PeftModel.from_pretrained(stock.load(twin), output.path)(IDS).logits
    torch.testing.assert_close(stock.load(merged)(IDS).logits, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("kind", "recipe", "options"),
    [
        ("nf4", "classify", {}),
        ("partly", "classify", {}),
        ("int8", "dpo", {"use_dora": True}),
        ("nf4", "sft", {"fast_path": False, "quantization_bit": 4}),
        ("fp8", "sft", {"finetuning_type": "full"}),
        ("mxfp4", "sft", {"finetuning_type": "full"}),
        ("fp8", "sft", {"init_weights": "pissa", "dtype": "bf16"}),
    ],
)
def test_other_recipes_and_options(files, data_for, tmp_path, kind, recipe, options):
    common = data_for(recipe) | SGD | {"max_steps": 2, "global_batch_size": 3}
    ours = run(**common | options, model_name_or_path=files(kind)[0], output_dir=tmp_path / "ours")
    plain = options | {"quantization_bit": "none"}
    twin = run(**common | plain, model_name_or_path=files(kind)[1], output_dir=tmp_path / "twin")
    for key in ("loss", "grad_norm"):
        assert [line[key] for line in ours.steps] == pytest.approx([line[key] for line in twin.steps], rel=1e-5)
    if "finetuning_type" in options:
        torch.testing.assert_close(stock.load(ours.path).state_dict(), stock.load(twin.path).state_dict())


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("nf4", {"quantization_bit": 8}, r"\(4 bits, by bitsandbytes\), so quantization_bit 8 cannot be honoured"),
        ("fp8", {"quantization_bit": 4}, r"\(fp8\), so quantization_bit 4 cannot be honoured. Leave it out"),
        ("int8", {"finetuning_type": "full"}, "finetuning_type full would change those weights"),
        ("nf4", {"init_weights": "olora"}, "init_weights olora would change those weights"),
        ("for-fsdp", {}, "into bfloat16 tensors, which loading in float32 would convert"),
        ("nf4", {"init_weights": "loftq"}, "loftq needs the weights of before"),
    ],
)
def test_what_the_files_cannot_honour_is_refused(files, job, kind, options, message):
    with pytest.raises(UserError, match=message):
        sft(**job | options | {"model_name_or_path": files(kind)[0]})


@pytest.mark.parametrize("settings", [{"quant_method": "hqq"}, {"quant_method": "new"}, {"bits": 4, "group_size": 64}])
def test_any_other_format_is_refused_by_name(job, tmp_path, settings):
    base = labelled_as(job["model_name_or_path"], tmp_path / "base", settings)
    with pytest.raises(UserError, match=f"{settings.get('quant_method', 'does not name')}.*Give the unquantised model"):
        sft(**job | {"model_name_or_path": base})


@pytest.mark.parametrize("kind", ["nf4", "fp8"])
def test_the_dry_run_plans_it_as_it_will_be_held(files, job, capsys, kind):
    def plan(base, **options):
        sft(**job | options | {"model_name_or_path": base}, dry_run=True)
        return [line for line in capsys.readouterr().out.splitlines() if "GiB" in line or "parameters" in line]

    stored, twin = files(kind)
    capsys.readouterr()
    assert plan(stored) == plan(twin, quantization_bit=4 if kind == "nf4" else "none") != []


def test_a_run_that_recorded_other_bits_than_its_files_resumes(files, job, tmp_path):
    options = job | {"model_name_or_path": files("nf4")[0], "lr_scheduler_type": "constant", "global_batch_size": 2}
    options |= {"save_steps": 1, "resume_from_checkpoint": "auto"}
    whole = sft(**options | {"output_dir": tmp_path / "whole"}, max_steps=2)
    with pytest.MonkeyPatch.context() as patch:  # as the first release did
        for module in ("stored_quantisation", "base_model"):
            patch.setattr(f"shardtune.model.{module}.held_bits", lambda options: options.quantization_bit)
        sft(**options, max_steps=1, quantization_bit=8)
    assert_same_run(sft(**options, max_steps=2), whole)


def test_an_adapter_from_elsewhere_merges_into_the_stored_weights(files, job, tmp_path):
    stored, twin = files("nf4")
    adapter = sft(**job | SGD | {"model_name_or_path": twin}, max_steps=1).path
    merged = run("export", adapter_name_or_path=adapter, model_name_or_path=stored, output_dir=tmp_path / "merged").path
    torch.testing.assert_close(load_file(merged / "model.safetensors"), stock.merged(twin, adapter))


def test_a_model_that_cannot_be_quantised_is_refused(saved, job):
    with pytest.raises(UserError, match="cannot be honoured for rwkv models"):
        sft(**job | {"model_name_or_path": saved("rwkv")}, quantization_bit=4)


def test_bytes_that_are_stored_as_floats(files, job, tmp_path):
    def trained_and_merged(kind):
        options = SGD | {"model_name_or_path": files(kind)[0], "output_dir": tmp_path / kind}
        adapter = sft(**job | options, dtype="bf16", max_steps=1).path
        merged = run("export", adapter_name_or_path=adapter, output_dir=tmp_path / f"{kind}-merged").path
        return load_file(merged / "model.safetensors")

    torch.testing.assert_close(trained_and_merged("for-fsdp"), trained_and_merged("nf4"), atol=0, rtol=0)


@pytest.fixture(params=["gptq", "awq"])
def grouped(request, saved, tmp_path):
    return in_groups(saved("llama", hidden_size=128, intermediate_size=256), tmp_path, request.param)


def test_gptq_and_awq_train_as_their_twins(grouped, job, tmp_path):
    pytest.importorskip("gptqmodel")
    stored, twin = grouped
    job |= SGD | {"max_steps": 3, "global_batch_size": 3, "eval_steps": 1, "learning_rate": 0.005}
    start = sft(**job | {"model_name_or_path": twin, "output_dir": tmp_path / "start"}).path
    if is_awq := "awq" in Path(stored, "config.json").read_text():
        with pytest.raises(UserError, match="give dtype fp16"):
            sft(**job | {"model_name_or_path": stored})
    sft(**job | {"model_name_or_path": stored, "output_dir": tmp_path / "new"}, dtype="fp16")
    runs = job | {"adapter_name_or_path": start, "max_steps": 9, "dtype": "fp16" if is_awq else "fp32"}
    ours = sft(**runs | {"model_name_or_path": stored})
    plain = sft(**runs | {"model_name_or_path": twin, "output_dir": tmp_path / "plain"})
    assert "packing" in ours.summary["fast_path"] and ours.steps[-1]["grad_norm"]
    assert_same_run(ours, plain, atol=2**-8 if is_awq else 1e-5)
    for option, value in (("use_dora", True), ("zero_stage", 3), ("finetuning_type", "full")):
        with pytest.raises(UserError, match=f"stored quantised .*{option}"):
            sft(**job | {"model_name_or_path": stored, "output_dir": tmp_path / "no", option: value}, dry_run=True)
    with pytest.raises(UserError, match="no adapter can be merged into that"):
        run("export", adapter_name_or_path=ours.path, output_dir=tmp_path / "merged")
    merged = run("export", adapter_name_or_path=ours.path, model_name_or_path=twin, output_dir=tmp_path / "merged").path
    (ours.path / "quantization_config.json").unlink()
    torch.testing.assert_close(dict(stock.load(merged).named_parameters()), stock.merged(twin, ours.path))


def test_without_their_libraries_they_name_them(grouped, job, monkeypatch):
    monkeypatch.setattr("shardtune.model.stored_quantisation.find_spec", lambda _: None)
    with pytest.raises(UserError, match="needs `pip install gptqmodel optimum`"):
        sft(**job | {"model_name_or_path": grouped[0]})
