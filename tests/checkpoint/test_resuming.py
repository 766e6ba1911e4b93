"""In one process: a resumed run ends bit for bit like a whole one, and what would change its result is refused."""

import json
import shutil
import time

import pytest
import stock
import torch
from runs import ROOT, Output, assert_same_run, sft
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tiny import EVAL_ROWS, ROWS, write_pairs

from shardtune.errors import UserError
from shardtune.output.checkpoint_directory import verify

# Three steps an epoch.
RUN = {"global_batch_size": 3, "num_train_epochs": 3, "learning_rate": 5e-3, "save_steps": 1, "lora_rank": 2}
SWA = {"swa_epoch_start": 2, "swa_lrs": 1e-3, "swa_anneal": 3}
EVERY_STEP = range(1, 10)
KINDS = {
    "dora": ({"use_dora": True, "lora_dropout": 0.3, "lorap_lr_ratio": 4, "warmup_steps": 2, **SWA}, EVERY_STEP),
    "exact": ({"use_dora": True, "swa_start": 2, "swa_space": "weights", "swa_max_rank": 4}, [1, 3, 6, 7, 9]),
    "ema": ({"swa_start": 3, "swa_every": 2, "swa_decay": 0.7, "logging_steps": 4, "eval_steps": 2}, [2, 5, 6]),
    "pissa": ({"init_weights": "pissa_niter_1", "use_dora": True, "lora_dtype": "bf16", **SWA}, [4]),
    "olora": ({"init_weights": "olora"}, [4]),
    "qlora": ({"quantization_bit": 4, "lora_dropout": 0.1}, [4]),
    "loftq": ({"init_weights": "loftq", "use_dora": True}, [4]),
    "8bit": ({"optim": "adamw_8bit", "modules_to_save": "lm_head"}, [4]),
    "sgd": ({"optim": "sgd", "dtype": "bf16", "val_size": 1, "eval_dataset": ""}, [3]),
    "full": ({"finetuning_type": "full", "lora_rank": 8, "dtype": "bf16", **SWA}, [7]),
    "fp16": ({"dtype": "fp16", "deepspeed": "scaling.json"}, [1, 7]),
    "plateau": (
        {
            "lr_scheduler_type": "reduce_lr_on_plateau",
            "lr_scheduler_kwargs": "patience=1,factor=0.5,threshold=0.1,cooldown=1",
            "eval_steps": 1,
        },
        [2, 3, 4, 6],
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_bit_for_bit(kind, job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scaling = {"zero_optimization": {"stage": 0}, "fp16": {"initial_scale_power": 18, "loss_scale_window": 2}}
    (tmp_path / "scaling.json").write_text(json.dumps(scaling))
    settings, steps = KINDS[kind]
    whole = sft(**job | RUN | settings)
    if kind == "fp16":
        assert whole.steps[0]["skipped"] and whole.summary["skipped_steps"] < 7
    if kind == "plateau":
        assert len({line["lr"]["decay"] for line in whole.steps}) > 2
    for step in steps:
        start = {"resume_from_checkpoint": whole.path / f"checkpoint-{step}", "output_dir": f"from{step}"}
        resumed = sft(**job | RUN | settings | start | {"save_steps": 0})
        assert_same_run(resumed, whole)
        assert resumed.summary["resumed_at"] == [step]
        assert all(resumed.summary[key] == whole.summary[key] for key in ("tokens", "skipped_steps", "eval_loss"))


def test_pissa_resumes_without_a_second_decomposition(job, tmp_path, monkeypatch):
    whole = sft(**job | RUN, init_weights="pissa")
    monkeypatch.delattr(torch.linalg, "eigh")
    start = {"resume_from_checkpoint": whole.path / "checkpoint-4", "output_dir": tmp_path / "resumed"}
    assert_same_run(sft(**job | RUN | start, init_weights="pissa"), whole)


@pytest.mark.parametrize("settings", [{"init_weights": "pissa", **SWA}, {"finetuning_type": "full", "lora_rank": 8}])
def test_a_checkpoint_loads_with_stock_libraries_and_holds_no_pickle(settings, job):
    output = sft(**job | RUN | settings)
    checkpoint = output.path / "checkpoint-6"
    model = stock.load(*[job["model_name_or_path"]] * ("init_weights" in settings), checkpoint)
    assert stock.mean_loss(model, EVAL_ROWS).item() == pytest.approx(output.evaluations[2]["eval_loss"], rel=1e-5)
    suffixes = {path.suffix for path in checkpoint.rglob("*.*")}
    assert suffixes == {".json", ".jsonl", ".yaml", ".jinja", ".safetensors"}
    trained = {
        name for name in load_file(checkpoint / "state/tensors-00000.safetensors") if name.startswith("weights/")
    }
    assert len(trained) == (28 if "init_weights" in settings else 20)  # and so no frozen weight


@pytest.fixture(scope="module")
def whole(inputs, tmp_path_factory):
    return sft(**inputs | RUN | SWA, output_dir=tmp_path_factory.mktemp("whole"))


@pytest.fixture
def interrupted(whole, job):
    """As if it had been killed in step 8, with its last checkpoint at step 5."""
    path = shutil.copytree(whole.path, job["output_dir"], ignore=shutil.ignore_patterns("checkpoint-[6-9]", "summary*"))
    with open(f"{path}/metrics.jsonl", "a") as metrics:
        metrics.write('{"step": 8, "lo')
    return job | RUN | SWA | {"resume_from_checkpoint": "auto"}


def snapshot(folder):
    return {path: path.read_bytes() for path in Output(folder).path.rglob("*") if path.is_file()}


def test_auto_starts_fresh_resumes_and_then_does_nothing(job, whole, capsys):
    options = job | RUN | SWA | {"resume_from_checkpoint": "auto", "save_total_limit": 2}
    output = sft(**options)
    assert "no checkpoint to resume" in capsys.readouterr().out
    assert output.checkpoints == [8, 9]
    shutil.rmtree(output.path / "checkpoint-9")
    (output.path / "summary.json").unlink()
    sft(config=output.path / "run.yaml", output_dir=output.path, resume_from_checkpoint="auto")
    assert_same_run(output, whole)
    assert output.summary["resumed_at"] == [8]
    before = snapshot(output.path)
    sft(**options, overwrite_output_dir=True)
    assert "has already finished" in capsys.readouterr().out
    with pytest.raises(UserError, match=r"finished run.*\n  seed was 42, and is 1"):
        sft(**options, seed=1)
    assert snapshot(output.path) == before


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)


def test_damaged_checkpoints_are_named_passed_over_and_kept(interrupted, whole, capsys):
    out = Output(interrupted["output_dir"]).path
    flip_a_bit(out / "checkpoint-5/state/tensors-00000.safetensors")
    (out / "checkpoint-4/adapter_model.safetensors").write_bytes(b"cut")
    (out / "checkpoint-3/state/state.json").unlink()
    (out / "checkpoint-2/manifest.json").write_text('{"format_version": 1, "fi')
    (out / "checkpoint-77").mkdir()
    with pytest.raises(UserError, match="checkpoint-5 is damaged"):
        sft(**interrupted | {"resume_from_checkpoint": out / "checkpoint-5"})
    output = sft(**interrupted, save_total_limit=1)
    assert_same_run(output, whole)
    assert (output.summary["resumed_at"], output.checkpoints) == ([1], [9])
    said = capsys.readouterr().err
    causes = {5: "does not match its hash", 4: "has 3 bytes", 3: "is missing", 2: "unreadable", 77: "no manifest"}
    for step, cause in causes.items():
        assert any(f"checkpoint-{step}," in line and cause in line for line in said.splitlines())
        assert (out / "set-aside" / f"checkpoint-{step}").is_dir()


def test_going_back_keeps_the_later_checkpoints_and_pruning_keeps_a_users_file(interrupted, whole):
    out = Output(interrupted["output_dir"]).path
    (out / "checkpoint-1/notes.txt").write_text("mine")
    output = sft(**interrupted | {"resume_from_checkpoint": out / "checkpoint-3"}, save_total_limit=1)
    assert_same_run(output, whole)
    assert output.checkpoints == [9]
    assert {path.name for path in (out / "set-aside").iterdir()} == {"checkpoint-1", "checkpoint-4", "checkpoint-5"}
    assert [path.name for path in (out / "set-aside/checkpoint-1").iterdir()] == ["notes.txt"]


def test_overwriting_keeps_the_checkpoint_that_is_resumed_or_abandoned(interrupted, tmp_path, capsys):
    output = Output(interrupted["output_dir"])
    (tmp_path / "latest").symlink_to(output.path / "checkpoint-5")
    sft(**interrupted | {"resume_from_checkpoint": tmp_path / "latest"}, overwrite_output_dir=True)
    assert output.checkpoints == [*EVERY_STEP]
    (output.path / "adapter_model.safetensors").unlink()
    assert sft(**interrupted).adapter and output.summary["resumed_at"] == [5, 9]
    (output.path / "summary.json").unlink()
    sft(**interrupted | {"resume_from_checkpoint": "none", "save_steps": 0}, overwrite_output_dir=True)
    assert "is unfinished" in capsys.readouterr().err
    assert not output.checkpoints and verify(output.path / "set-aside/checkpoint-9")


def test_one_copied_checkpoint_is_enough_and_the_inputs_may_move(whole, inputs, tmp_path):
    shutil.copytree(whole.path / "checkpoint-7", tmp_path / "out/checkpoint-7")
    moved = {
        "model_name_or_path": shutil.copytree(inputs["model_name_or_path"], tmp_path / "model"),
        "dataset": shutil.copy(inputs["dataset"], tmp_path / "renamed.json"),
        "output_dir": tmp_path / "out",
    }
    free = {"gradient_checkpointing": True, "micro_batch_tokens": 50, "fast_path": False, "save_steps": 5}
    output = sft(**inputs | RUN | SWA | moved | free, resume_from_checkpoint="auto")
    assert output.summary["resumed_at"] == [7]
    assert_same_run(output, whole, atol=1e-5)


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({"learning_rate": 1e-3, "lora_rank": 4}, "learning_rate was 0.005, and is 0.001\n  lora_rank was 2, and is 4"),
        ({"global_batch_size": 2}, "global_batch_size was 3, and is 2"),
        ({"global_batch_size": "none", "per_device_train_batch_size": 2}, "global_batch_size was 3, and is 2"),
        ({"swa_epoch_start": 1.0}, "swa_epoch_start was 2, and is 1.0"),
        ({"dtype": "bf16"}, 'dtype was "fp32", and is "bf16"'),
        ({"shuffle": False}, "shuffle was true, and is false"),
        ({"num_train_epochs": 2}, "had 9 steps, and has 6: it may only grow"),
        ({"cutoff_len": 50}, r"training data had 7 rows of 372 tokens(.|\n)*cutoff_len was 2048, and is 50"),
        ({"train_on_prompt": True}, "train_on_prompt was false"),
        ({"max_samples": 6}, "and has 6 of .*difference is at its end"),
        ({"resume_from_checkpoint": "nowhere"}, "there is no folder nowhere"),
        ({"resume_from_checkpoint": "false"}, "not empty.*give --resume_from_checkpoint auto"),
    ],
)
def test_changed_options_are_refused_with_the_difference(interrupted, change, shown):
    before = snapshot(interrupted["output_dir"])
    with pytest.raises(UserError, match=shown):
        sft(**interrupted | change)
    assert snapshot(interrupted["output_dir"]) == before


def test_changed_files_are_refused(interrupted, tmp_path):
    edited = write_pairs(tmp_path / "edited.jsonl", [*ROWS[:2], ("Add 2 and 3.", "6"), *ROWS[3:]])
    with pytest.raises(UserError, match=r"training data .* first difference is at .*edited.jsonl, line 3"):
        sft(**interrupted | {"dataset": edited})
    model = shutil.copytree(interrupted["model_name_or_path"], tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    weights["model.layers.1.self_attn.v_proj.weight"] = weights["model.layers.1.self_attn.v_proj.weight"] * 1.01
    save_file(weights, model / "changed", metadata={"format": "pt"})
    (model / "changed").replace(model / "model.safetensors")
    with pytest.raises(UserError, match="model_name_or_path was"):
        sft(**interrupted | {"model_name_or_path": model})


def test_other_folders_are_told_apart(interrupted, tmp_path):
    out = Output(interrupted["output_dir"]).path
    with pytest.raises(UserError, match=r"is a run's folder.*checkpoint-5"):
        sft(**interrupted | {"resume_from_checkpoint": out, "output_dir": tmp_path / "other"})
    with pytest.raises(UserError, match="overwriting would remove"):
        sft(**interrupted | {"adapter_name_or_path": out / "checkpoint-2"})
    manifest = out / "checkpoint-5/manifest.json"
    manifest.write_text(manifest.read_text().replace('"format_version": 2', '"format_version": 3'))
    with pytest.raises(UserError, match=r"format_version 3.*Upgrade"):
        sft(**interrupted)
    (out / "checkpoint-500").mkdir()
    (out / "checkpoint-500/trainer_state.json").touch()
    with pytest.raises(UserError, match="written by Transformers' Trainer"):
        sft(**interrupted)


def test_a_requeued_job_resumes_whatever_its_command_says(job, whole, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    options = job | RUN | SWA | {"overwrite_output_dir": True}
    output = sft(**options, resume_from_checkpoint=whole.path / "checkpoint-2")
    (output.path / "summary.json").unlink()
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert sft(**options, resume_from_checkpoint=whole.path / "checkpoint-2").summary["resumed_at"] == [2, 9]
    monkeypatch.setenv("SLURM_JOB_ID", "8")  # requeued before it had got to overwrite the folder
    assert sft(**options, seed=1).summary["resumed_at"] == []


def test_an_extended_run_is_the_longer_run_where_the_schedule_allows(job, tmp_path):
    options = job | RUN | SWA | {"lr_scheduler_type": "constant", "save_steps": 100, "resume_from_checkpoint": "auto"}
    longer = sft(**options | {"output_dir": tmp_path / "longer"})
    sft(**options | {"num_train_epochs": 2})
    assert_same_run(sft(**options), longer)


def test_extending_moves_neither_the_warm_up_nor_a_start_that_has_passed(job, capsys):
    options = job | RUN | {"lr_scheduler_type": "linear", "warmup_ratio": 0.5, "swa_start": 0.5}
    output = sft(**options, max_steps=4)
    for _ in range(2):
        sft(**options, max_steps=12, resume_from_checkpoint="auto")
        assert output.summary["swa_snapshots"] == 11
        assert [line["lr"]["decay"] for line in output.steps[4:]] == pytest.approx([5e-4 * n for n in range(8, 0, -1)])
        for name in ("summary.json", *(f"checkpoint-{step}/manifest.json" for step in range(7, 13))):
            (output.path / name).unlink()
    assert capsys.readouterr().out.count("Extending the run from 4 to 12 steps") == 1


def test_a_finished_run_without_a_checkpoint_is_not_thrown_away(job):
    before = snapshot(sft(**job, save_steps=0).path)
    with pytest.raises(UserError, match="cannot be extended"):
        sft(**job, num_train_epochs=2, resume_from_checkpoint="auto")
    assert snapshot(job["output_dir"]) == before


def test_tensorboard_has_each_step_once(job):
    output = sft(**job | RUN, report_to="tensorboard")
    time.sleep(1)  # the files are ordered by the second in their names
    sft(**job | RUN, report_to="tensorboard", resume_from_checkpoint=output.path / "checkpoint-4")
    events = EventAccumulator(str(output.path / "trackers" / "shardtune")).Reload()
    assert [event.step for event in events.Tensors("loss")] == [*EVERY_STEP]


def test_a_checkpoint_of_format_1_still_resumes(tmp_path, monkeypatch):
    """Never make this fixture anew: it stands for what users have stored. It was saved by two ranks under ZeRO-3."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/format_1", tmp_path / "fixture"))
    paths = {"model_name_or_path": "model", "dataset": "train.jsonl", "eval_dataset": "eval.jsonl", "output_dir": "out"}
    output = sft(config="out/checkpoint-7/state/run.yaml", **paths, zero_stage=0, resume_from_checkpoint="auto")
    assert output.summary["resumed_at"] == [7]
    torch.testing.assert_close(stock.merged("model", "out"), stock.merged("model", "expected"), atol=1e-5, rtol=0)
    expected = [line["loss"] for line in Output("expected").steps]
    assert [line["loss"] for line in output.steps] == pytest.approx(expected, rel=1e-5)


def test_a_checkpoint_of_format_2_still_resumes(tmp_path, monkeypatch):
    """Never make this fixture anew. It is the run of format 1 in its first epoch, when an unread row was another."""
    monkeypatch.chdir(ROOT / "tests/fixtures/format_1")
    paths = {"model_name_or_path": "model", "dataset": "train.jsonl", "eval_dataset": "eval.jsonl"}
    start = "../format_2/checkpoint-2"
    output = sft(config=f"{start}/state/run.yaml", **paths, output_dir=tmp_path, resume_from_checkpoint=start)
    assert output.summary["resumed_at"] == [2] and len(output.summary["data_changes"]) == 1
    torch.testing.assert_close(stock.merged("model", tmp_path), stock.merged("model", "expected"), atol=1e-5, rtol=0)
