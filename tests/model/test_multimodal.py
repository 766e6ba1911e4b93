"""Training a multimodal checkpoint on text: its class, its towers, and results for either of its two classes."""

import json
import shutil

import pytest
import stock
import torch
import transformers
from peft import LoraConfig, get_peft_model
from runs import ROOT, Output, assert_same_run, run, sft
from safetensors.torch import load_file
from tiny import EVAL_ROWS, LABELLED, TOWERS, write_jsonl

import shardtune
from shardtune.errors import UserError

FAST = {"learning_rate": 3e-3, "max_steps": 2}
TEXT = transformers.AutoModelForCausalLM


def loss_of(*folders, kind=None):
    return pytest.approx(stock.mean_loss(stock.load(*folders, kind=kind), EVAL_ROWS).item(), rel=1e-5)


def is_of_a_tower(name):
    return "vis" in name or "multi_modal" in name


@pytest.mark.parametrize("family", TOWERS)
def test_names_skip_the_towers_and_the_merged_model_keeps_them(job, saved, family, tmp_path):
    job["model_name_or_path"] = base = saved(family)
    output = sft(**job, **FAST, target_modules="q_proj,v_proj")
    assert not any(map(is_of_a_tower, output.adapter)) and output.summary["eval_loss"] == loss_of(base, output.path)
    assert not any(is_of_a_tower(name) and "lora" in name for name in stock.load(base, output.path).state_dict())

    merged = run("export", adapter_name_or_path=output.path, output_dir=tmp_path / "merged").path
    assert type(stock.load(merged)) is type(stock.load(base)) and output.summary["eval_loss"] == loss_of(merged)
    assert_same_towers(merged, base)
    for folder in (output.path, merged):
        assert json.loads((folder / "preprocessor_config.json").read_text()) == {"patch_size": 2}


def assert_same_towers(*folders):
    towers = [{n: w for n, w in stock.load(folder).state_dict().items() if is_of_a_tower(n)} for folder in folders]
    torch.testing.assert_close(*towers, atol=0, rtol=0)
    assert towers[0]


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4", "mistral3", "llama4"])
def test_a_full_fine_tune_leaves_the_towers_and_resumes(job, saved, family, tmp_path):
    job |= {"model_name_or_path": saved(family), "finetuning_type": "full", "weight_decay": 0.5, **FAST}
    output = sft(**job, save_steps=1)
    assert output.summary["eval_loss"] == loss_of(output.path)
    assert_same_towers(output.path, saved(family))
    assert_same_run(
        sft(**job | {"output_dir": tmp_path / "again"}, resume_from_checkpoint=output.path / "checkpoint-1"), output
    )


def test_a_tower_stays_on_the_host(job, saved):
    with shardtune.start_run(
        shardtune.SftTask(), shardtune.SftOptions(**job | {"model_name_or_path": saved("qwen3_5")})
    ) as started:
        started.load_data()
        model = started.add_adapters(started.load_model()).to("meta")
        assert {p.device.type for p in model.parameters()} == {"meta"}
        assert {p.device.type for p in model.get_base_model().model.visual.parameters()} == {"cpu"}


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", "llama4", "gemma4"])
@pytest.mark.parametrize("text_only", [False, True])
def test_an_adapter_acts_on_the_other_class_or_export_converts_it(job, saved, family, text_only, tmp_path, capsys):
    job["model_name_or_path"] = base = saved(family)
    own, other = (TEXT, None) if text_only else (None, TEXT)
    output = sft(**job, **FAST, text_only=text_only, use_dora=family == "qwen3_5")
    trained, folder = output.summary["eval_loss"], output.path
    assert trained == loss_of(base, folder, kind=own) and trained != loss_of(base)
    if "export converts it" in capsys.readouterr().out:
        folder = run(
            "export", adapter_name_or_path=folder, merge=False, text_only=not text_only, output_dir=tmp_path / "other"
        ).path
    assert trained == loss_of(base, folder, kind=other)

    more = sft(
        **job | {"output_dir": tmp_path / "more"}, **FAST, adapter_name_or_path=output.path, text_only=not text_only
    )
    assert more.summary["initial_eval_loss"] == pytest.approx(trained, rel=1e-5)
    assert more.summary["eval_loss"] == loss_of(base, more.path, kind=other)


@pytest.mark.parametrize("own", [TEXT, None])
def test_stock_patterns_and_saved_modules_mean_the_same_in_the_other_class(job, saved, own, tmp_path):
    """The tower has modules named `norm` too, and the patterns match in one class alone."""
    job["model_name_or_path"] = base = saved("qwen3_5")
    layer = r"^model\." + r"language_model\." * (own is None) + r"layers\.1\.self_attn\."
    patterns = {"alpha_pattern": {f"{layer}q_proj": 64}, "rank_pattern": {f"{layer}v_proj": 2}}
    config = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False, **patterns)
    config.task_type, config.modules_to_save = "CAUSAL_LM", ["norm"] if own else None
    model = get_peft_model(stock.load(base, kind=own), config)
    for name, parameter in model.named_parameters():
        parameter.data.add_(0.1 * ("modules_to_save" in name))
    model.save_pretrained(adapter := tmp_path / "adapter")
    expected, other = loss_of(base, adapter, kind=own), None if own else TEXT

    def exported(name, **options):
        return run(
            "export", adapter_name_or_path=adapter, text_only=not own, output_dir=tmp_path / name, **options
        ).path

    for folders in ([exported("merged")], [base, exported("converted", merge=False)]):
        assert stock.mean_loss(stock.load(*folders, kind=other), EVAL_ROWS).item() == expected
    more = sft(**job, **FAST, adapter_name_or_path=adapter)
    assert more.summary["initial_eval_loss"] == expected and more.summary["eval_loss"] == loss_of(base, more.path)


def test_modules_to_save_names_the_same_modules_in_both_classes(job, saved, tmp_path):
    job |= {"model_name_or_path": saved("qwen3_5"), "modules_to_save": "norm", "max_steps": 1}
    whole, text = (sft(**job | {"output_dir": tmp_path / str(only)}, text_only=only) for only in (False, True))
    assert {name.replace("language_model.", "") for name in whole.adapter} == text.adapter.keys()


def test_a_model_without_a_classifier_is_refused_by_name(saved, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", LABELLED)
    with pytest.raises(UserError, match="AutoModelForSequenceClassification, which has no class for mistral3 models"):
        run("classify", model_name_or_path=saved("mistral3"), dataset=rows, output_dir=tmp_path / "out")


def test_text_only_is_refused_where_there_is_no_such_class(job, saved):
    with pytest.raises(UserError, match="AutoModelForCausalLM cannot load a mistral3 model"):
        sft(**job | {"model_name_or_path": saved("mistral3")}, text_only=True)


def test_a_run_of_format_1_on_the_text_class_resumes_continues_and_exports(tmp_path, monkeypatch):
    """Never make this fixture anew. 76f9c7f trained Qwen3.5 as its text model alone."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/format_1_multimodal", tmp_path / "fixture"))
    data = ROOT / "tests/fixtures/format_1"
    paths = {"model_name_or_path": "model", "dataset": data / "train.jsonl", "eval_dataset": data / "eval.jsonl"}
    resumed = sft(
        config="checkpoint-2/state/run.yaml", **paths, output_dir="out", resume_from_checkpoint="checkpoint-2"
    )
    torch.testing.assert_close(resumed.adapter, load_file("expected/adapter_model.safetensors"), atol=1e-5, rtol=0)
    trained = Output("expected").evaluations[-1]["eval_loss"]
    assert resumed.summary["eval_loss"] == pytest.approx(trained, rel=1e-5)

    more = sft(**paths, adapter_name_or_path="expected", max_steps=1, output_dir="more")
    assert more.summary["initial_eval_loss"] == pytest.approx(trained, rel=1e-5)
    run("export", adapter_name_or_path="expected", model_name_or_path="model", output_dir="merged")
    assert type(stock.load("merged")) is transformers.Qwen3_5ForConditionalGeneration
    assert stock.mean_loss(stock.load("model", "expected", kind=TEXT), EVAL_ROWS).item() == loss_of("merged")
