"""Files with the keys of LLaMA-Factory's examples, and the options that they brought."""

import json
import os

import pytest
import stock
import torch
import yaml
from huggingface_hub import constants
from runs import LIKE_STOCK, RECIPES, TASKS, flags, run, sft, stored_weights
from tiny import DOCUMENTS, FEEDBACK, PREFERENCES, ROWS, write_jsonl, write_pairs

from shardtune.errors import UserError
from shardtune.model import neftune
from shardtune.options.command_line import parse_options
from shardtune.options.export import ExportOptions
from shardtune.options.inference import ChatOptions

COMMON = {
    "trust_remote_code": True,
    "do_train": True,
    "cutoff_len": 2048,
    "max_samples": 1000,
    "preprocessing_num_workers": 16,
    "dataloader_num_workers": 4,
    "logging_steps": 10,
    "save_steps": 500,
    "plot_loss": True,
    "overwrite_output_dir": True,
    "save_only_model": False,
    "report_to": "none",
    "per_device_train_batch_size": 1,
    "gradient_accumulation_steps": 8,
    "learning_rate": 1e-4,
    "num_train_epochs": 3.0,
    "lr_scheduler_type": "cosine",
    "warmup_ratio": 0.1,
    "bf16": True,
    "ddp_timeout": 180000000,
    "resume_from_checkpoint": None,
    "template": "qwen3_nothink",
    "output_dir": "saves/x",
}
LORA = {"finetuning_type": "lora", "lora_rank": 8, "lora_target": "all"}
SFT = {"stage": "sft", "dataset": "identity,alpaca"}
EXAMPLES = {
    "lora": SFT | LORA,
    "pretrain": LORA | {"stage": "pt", "dataset": "c4", "enable_thinking": True, "packing": True},
    "dpo": LORA | {"stage": "dpo", "dataset": "pairs", "pref_beta": 0.1, "pref_loss": "sigmoid"},
    "kto": LORA | {"stage": "kto", "dataset": "feedback", "pref_beta": 0.1},
    "reward": LORA | {"stage": "rm", "dataset": "pairs"},
    "qlora": SFT | LORA | {"quantization_bit": 4, "quantization_method": "bnb", "double_quantization": False},
    "full": SFT | {"finetuning_type": "full", "gradient_checkpointing_kwargs": {"use_reentrant": False}},
}
MERGE = {"template": "qwen3_nothink", "trust_remote_code": True, "export_dir": "merged", "export_size": 5}
MERGE |= {"export_device": "cpu", "export_legacy_format": False}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_trains_and_merges(name, saved, tmp_path, monkeypatch):
    import shardtune

    monkeypatch.chdir(tmp_path)
    os.mkdir("data")
    (
        write_pairs("data/rows.json", ROWS),
        write_jsonl("data/c4.jsonl", DOCUMENTS),
        write_jsonl("data/pairs.json", PREFERENCES),
    )
    turns = [[("user", row["prompt"]), ("assistant", row["completion"])] for row in FEEDBACK]
    messages = [[{"role": role, "content": text} for role, text in own] for own in turns]
    write_jsonl(
        "data/kto.json", [{"messages": own, "label": row["label"]} for own, row in zip(messages, FEEDBACK, strict=True)]
    )
    registry = {
        "feedback": {
            "file_name": "kto.json",
            "formatting": "sharegpt",
            "columns": {"messages": "messages", "kto_tag": "label"},
            "tags": {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"},
        },
        **dict.fromkeys(("identity", "alpaca"), {"file_name": "rows.json"}),  # noqa: RUF024
        "c4": {"file_name": "c4.jsonl", "columns": {"prompt": "text"}},
        "pairs": {
            "file_name": "pairs.json",
            "ranking": True,
            "columns": {"prompt": "prompt", "chosen": "chosen", "rejected": "rejected"},
        },
    }
    (tmp_path / "data/dataset_info.json").write_text(json.dumps(registry))
    base = {"model_name_or_path": saved("qwen3")}
    (tmp_path / "train.yaml").write_text(yaml.dump(base | COMMON | EXAMPLES[name]))
    done = run(name if name in TASKS else "sft", config="train.yaml", output_dir="saves/x")
    assert done.summary["steps"] == (6 if "," in EXAMPLES[name]["dataset"] else 3)
    source = {"model_name_or_path": "saves/x"} if name == "full" else base | {"adapter_name_or_path": "saves/x"}
    (tmp_path / "merge.yaml").write_text(yaml.dump(source | MERGE))
    shardtune.export_model(options := parse_options(ExportOptions, ["--config", "merge.yaml"]))
    merged, before = stored_weights(tmp_path / "merged"), stored_weights(tmp_path / saved("qwen3"))
    assert options.shard_megabytes == 5000 and merged.keys() ^ before.keys() == (
        {"score.weight", "lm_head.weight"} if name == "reward" else set()
    )
    assert not torch.equal(*(one["model.layers.0.mlp.up_proj.weight"].float() for one in (merged, before)))


def test_a_file_for_chatting(tmp_path):
    keys = {"model_name_or_path": "a/b", "template": "qwen3", "infer_backend": "huggingface", "finetuning_type": "lora"}
    (tmp_path / "chat.yaml").write_text(yaml.dump(keys))
    assert parse_options(ChatOptions, ["--config", str(tmp_path / "chat.yaml")]).template == "qwen3"


@pytest.mark.parametrize("optim", ["adamw", "paged_adamw_32bit"])
def test_adams_settings_reach_the_optimizer(job, optim, monkeypatch):
    settings = {"adam_beta1": 0.5, "adam_beta2": 0.7, "adam_epsilon": 1e-3}
    done, usual = sft(**job | LIKE_STOCK, **settings, optim=optim, learning_rate=1e-2), torch.optim.AdamW
    monkeypatch.setattr(torch.optim, "AdamW", lambda groups: usual(groups, betas=(0.5, 0.7), eps=1e-3))
    expected = stock.train(job["model_name_or_path"], optim="adamw", rate=1e-2, lora={})[0]
    torch.testing.assert_close(done.adapter, expected, atol=2e-5, rtol=0)
    with pytest.raises(UserError, match="adam_beta1 has no effect without an Adam optimizer"):
        sft(**job, **settings, optim="sgd")


def test_fp4_is_trained_and_merged_as_stock_bitsandbytes_has_it(job, tmp_path):
    done = sft(**job, quantization_bit=4, quantization_type="fp4", double_quantization=False, learning_rate=1e-2)
    stored = json.loads((done.path / "quantization_config.json").read_text())
    assert (stored["bnb_4bit_quant_type"], stored["bnb_4bit_use_double_quant"]) == ("fp4", False)
    merged = run("export", adapter_name_or_path=done.path, output_dir=tmp_path / "merged").path
    again = sft(**job | {"output_dir": tmp_path / "again"}, adapter_name_or_path=done.path)
    rows = [(row["instruction"], row["output"]) for row in map(json.loads, open(job["eval_dataset"]))]  # noqa: SIM115
    losses = [
        stock.mean_loss(model, rows).item()
        for model in (stock.load(job["model_name_or_path"], done.path), stock.load(merged))
    ]
    assert [*losses, again.summary["initial_eval_loss"]] == pytest.approx([done.summary["eval_loss"]] * 3, abs=1e-4)


@pytest.mark.parametrize("fast_path", [True, False])
def test_neftune_is_uniform_within_its_bound_for_each_row_and_only_in_training(job, tmp_path, monkeypatch, fast_path):
    noises, noisy = [], neftune._noisy

    def watched(alpha, module, inputs, output):
        noises.append(((changed := noisy(alpha, module, inputs, output)) - output).detach().flatten(0, 1))
        return changed

    monkeypatch.setattr(neftune, "_noisy", watched)
    rows = write_pairs(tmp_path / "rows", [("Q", "a" * 28), ("Q", "b" * 178)])  # of 50 and 200 tokens
    sft(**job | {"dataset": rows}, neftune_noise_alpha=5, max_steps=2, micro_batch_tokens=200, fast_path=fast_path)
    drawn = [noise for noise in noises if noise.any()]
    assert sorted(map(len, drawn)) == [50, 50, 200, 200] and len(noises) > 4
    for noise in drawn:
        unit = noise / (5 / (len(noise) * 32) ** 0.5)
        assert 0.98 < unit.abs().max() <= 1.001 and abs(unit.mean()) < 0.05 and abs(unit.std() - 3**-0.5) < 0.03
    assert not torch.equal(*(noise for noise in drawn if len(noise) == 50))


def test_cache_dir_becomes_the_hubs_cache(job, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", constants.HF_HUB_CACHE)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", constants.HF_HUB_CACHE)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    model, commit = tmp_path / "hub/models--org--tiny", "a" * 40
    (model / "refs").mkdir(parents=True), (model / "snapshots").mkdir()
    (model / "refs/main").write_text(commit)
    (model / "snapshots" / commit).symlink_to(job["model_name_or_path"])
    assert sft(**job | {"model_name_or_path": "org/tiny"}, cache_dir=tmp_path / "hub", max_steps=1).steps


def test_the_files_that_its_web_ui_writes(job):
    towers = {"freeze_vision_tower": True, "freeze_multi_modal_projector": True, "freeze_language_model": False}
    idle = towers | {"image_max_pixels": 589824, "use_dft_loss": False, "label_smoothing_factor": 0.0}
    pretraining = parse_options(RECIPES["pretrain"], flags(**job, **idle, template="default", enable_thinking=False))
    assert pretraining.do_train
    del job["dataset"]
    assert not parse_options(RECIPES["sft"], flags(**job, do_eval=True)).do_train
    with pytest.raises(UserError, match="Only text and images are trained"):
        parse_options(RECIPES["sft"], flags(**job, video_fps=2))
    with pytest.raises(UserError, match="add_special_tokens adds tokens only in training"):
        parse_options(ExportOptions, flags(model_name_or_path="a/b", export_dir="out", add_special_tokens="<a>"))
