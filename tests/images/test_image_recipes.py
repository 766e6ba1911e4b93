"""Images in the other recipes, in answers, and in what a run leaves."""

import io
import json
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import stock
import torch
import vision
from one_step import LORA, ONE_STEP, assert_one_step
from runs import ROOT, assert_same_run, command, flags, run
from tiny import write_jsonl
from torch.nn.functional import logsigmoid
from vision import ADAPTED, KIND, ROWS, answer_losses, rejected, stock_answers, stock_inputs, stock_processor

from shardtune.data.table import Example
from shardtune.errors import UserError
from shardtune.objectives.causal_lm import CausalLM
from shardtune.options.command_line import parse_options
from shardtune.options.inference import ChatOptions


def log_ratio(model, processor, folder, parts, answer):
    with torch.no_grad(), model.disable_adapter():
        reference = -answer_losses(model, processor, folder, parts, answer).sum()
    return -answer_losses(model, processor, folder, parts, answer).sum() - reference


@pytest.mark.parametrize("family", ["gemma3", "llava_next", "llava_onevision"])
def test_dpo(saved, tmp_path, family):
    base, rows = saved(f"{family} with images"), ROWS[3:] if family == "llava_onevision" else ROWS

    def loss_of(model):
        sides = ((parts, answer, rejected(answer)) for parts, answer in rows)
        ratios = [
            [log_ratio(model, stock_processor(base), tmp_path, parts, one) for one in two] for parts, *two in sides
        ]
        return -torch.stack([logsigmoid(0.1 * (chosen - other)) for chosen, other in ratios]).mean()

    assert_one_step(
        KIND, loss_of, tmp_path, recipe="dpo", model_name_or_path=base, dataset=vision.write_pairs(tmp_path, rows)
    )


def test_kto_takes_each_prompt_with_its_own_image_and_another_rows_answer(saved, tmp_path):
    """The second row has the first one's text, and another image."""
    base, rows = saved("qwen3_vl with images"), [ROWS[0], ROWS[4], ROWS[2]]
    data = vision.write_rows(tmp_path, rows, lambda *row: vision.record(*row) | {"label": row != rows[1]})
    job = ONE_STEP | {"model_name_or_path": base, "dataset": data, "shuffle": False, "max_steps": 2, "save_steps": 1}
    out = run("kto", **job | {"learning_rate": 0.3}, output_dir=tmp_path / "out")
    model = stock.load(base, out.path / "checkpoint-1")

    def ratios(pairs):
        return torch.stack([log_ratio(model, stock_processor(base), tmp_path, *pair) for pair in pairs]).detach()

    kl = ratios((rows[number][0], rows[number - 1][1]) for number in range(3)).mean()
    loss = (0.1 * (kl - ratios(rows)) * torch.tensor([1, -1, 1])).sigmoid().mean()
    assert kl > 0 and [out.steps[1]["kl"], out.steps[1]["loss"]] == pytest.approx([kl.item(), loss.item()], abs=1e-4)


@pytest.mark.parametrize("fast_path", [True, False])
def test_a_reward_model(saved, tmp_path, fast_path):
    base = saved("gemma3 with images")

    def loss_of(model):
        def score(parts, answer):
            return model(**stock_inputs(stock_processor(base), tmp_path, parts, answer), use_cache=False).logits[0, 0]

        return -torch.stack([logsigmoid(score(parts, own) - score(parts, rejected(own))) for parts, own in ROWS]).mean()

    job = LORA | {"model_name_or_path": base, "dataset": vision.write_pairs(tmp_path), "fast_path": fast_path}
    out, _ = assert_one_step(stock.CLASSIFIER, loss_of, tmp_path, recipe="reward", **job)
    assert ("packed_images" in out.summary["fast_path"]) == fast_path


def test_a_teacher_sees_the_images(saved, image_rows, tmp_path):
    """The student starts as its teacher, so they diverge only if their inputs do."""
    base = saved("idefics3 with images")
    job = ONE_STEP | {"model_name_or_path": base, "dataset": image_rows, "teacher_name_or_path": base}
    (line,) = run("distill", **job, output_dir=tmp_path / "out").steps
    expected = vision.mean_loss(stock.load(base), stock_processor(base), Path(image_rows).parent).item()
    assert line["divergence"] < 1e-6 and line["cross_entropy"] == pytest.approx(expected, rel=1e-5)

    other = shutil.copytree(base, tmp_path / "other")
    settings = json.loads((other / "preprocessor_config.json").read_text()) | {"image_mean": [0.1, 0.2, 0.3]}
    (other / "preprocessor_config.json").write_text(json.dumps(settings))
    with pytest.raises(UserError, match="does not take images as"):
        run("distill", **job | {"teacher_name_or_path": other}, output_dir=tmp_path / "never")


@pytest.fixture(scope="module")
def tuned(saved, image_rows, tmp_path_factory):
    def train(family, **options):
        job = {"model_name_or_path": saved(f"{family} with images"), "dataset": image_rows, "eval_dataset": image_rows}
        job |= ADAPTED | {"learning_rate": 0.02, "max_steps": 6, "predict_with_generate": True, "max_new_tokens": 5}
        out = run(**job | options, output_dir=tmp_path_factory.mktemp("tuned"))
        model, processor = stock.load(job["model_name_or_path"], out.path), stock_processor(out.path)
        return out, stock_answers(model, processor, Path(image_rows).parent, ROWS, 5)

    return train


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "idefics3", "llava_next"])
def test_evaluation_predict_and_the_export_answer_as_stock_peft_does(tuned, image_rows, tmp_path, family):
    out, expected = tuned(family, image_max_pixels=300)
    assert [record["predict"] for record in out.records("eval_predictions.jsonl")] == expected
    answered = run("predict", adapter_name_or_path=out.path, dataset=image_rows, max_new_tokens=5, output_dir=tmp_path)
    assert answered.answers == expected
    assert answered.records()[2]["images"] == ["tall.png", "small.png"]
    assert answered.records()[2]["prompt"].count("<image>") == 2 and "images" not in answered.records()[1]

    merged = run("export", adapter_name_or_path=out.path, output_dir=tmp_path / "merged").path
    assert (
        stock_answers(KIND.from_pretrained(merged), stock_processor(merged), Path(image_rows).parent, ROWS, 5)
        == expected
    )
    card = (out.path / "README.md").read_text()
    assert "vLLM adapts only the language model" in card and "5 of the training rows have images" in card
    assert all("pipeline_tag: image-text-to-text" in (one / "README.md").read_text() for one in (out.path, merged))


def test_an_adapter_is_merged_with_a_warning_if_its_processor_does_not_load(saved, image_rows, tmp_path, capsys):
    base = saved("llava with images")
    out = run(**ONE_STEP | ADAPTED, model_name_or_path=base, dataset=image_rows, output_dir=tmp_path / "out")
    (out.path / "preprocessor_config.json").write_text('{"image_processor_type": "Unknown"}')
    merged = run("export", adapter_name_or_path=out.path, output_dir=tmp_path / "merged").path
    assert "The check of the logits has no image" in capsys.readouterr().err
    torch.testing.assert_close(KIND.from_pretrained(merged).state_dict(), stock.merged(base, out.path))


def test_a_continued_adapter_keeps_its_image_size_unless_a_larger_one_is_given(saved, image_rows, tmp_path):
    job = ONE_STEP | {"model_name_or_path": saved("qwen2_vl with images"), "dataset": image_rows}
    small, usual = (run(**job, image_max_pixels=most, output_dir=tmp_path / str(most)) for most in (256, 2048))
    kept = run(**job, adapter_name_or_path=small.path, output_dir=tmp_path / "kept")
    raised = run(**job, adapter_name_or_path=small.path, image_max_pixels=2048, output_dir=tmp_path / "raised")
    assert kept.summary["tokens"] == small.summary["tokens"] < usual.summary["tokens"] == raised.summary["tokens"]


def test_a_lost_image_is_neither_answered_nor_streamed(saved, tmp_path):
    vision.write_rows(tmp_path)
    good = vision.record(*ROWS[0])
    data = write_jsonl(tmp_path / "lost.jsonl", [good] * 256 + [good | {"images": []}] * 64)
    job = {"model_name_or_path": saved("qwen2_vl with images"), "dataset": data}
    with pytest.raises(UserError, match="line 257: its text holds <image>"):
        run("predict", **job, max_new_tokens=1, output_dir=tmp_path / "answers")
    with pytest.raises(UserError, match="its text holds <image>"):
        run(
            "sft", **job, streaming=True, buffer_size=64, max_steps=5, global_batch_size=64, output_dir=tmp_path / "out"
        )


def test_a_chat_takes_images(tuned, image_rows, monkeypatch, capsys):
    out, expected = tuned("qwen2_5_vl")
    monkeypatch.chdir(Path(image_rows).parent)

    def chat(typed, **options):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        capsys.readouterr()
        words = flags(adapter_name_or_path=out.path, max_new_tokens=5, **options)
        runpy.run_path(str(ROOT / "train/chat.py"))["chat"](parse_options(ChatOptions, words))
        return capsys.readouterr().out

    printed = chat("/image lost.png\nWhat?\n/image 'twin.png'\nWhat is it?\nclear\nAdd 2 and 3.\n")
    assert "There is no file" in printed
    assert f"Assistant: {expected[4]}" in printed and f"Assistant: {expected[1]}" in printed
    asked = vision.record(*ROWS[2])
    events = map(
        json.loads, chat(json.dumps(asked | {"messages": asked["messages"][:1]}), json_lines=True).splitlines()
    )
    assert [event["answer"] for event in events if "answer" in event] == [expected[2]]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_changed_image_is_noticed_on_resuming_and_a_moved_one_is_not(saved, tmp_path, streaming):
    (folder := tmp_path / "data").mkdir()
    job = {"model_name_or_path": saved("qwen2_vl with images"), "dataset": vision.write_rows(folder), "shuffle": False}
    job |= {"global_batch_size": 2, "max_steps": 4, "save_steps": 2, "streaming": streaming}
    whole = run(**job, output_dir=tmp_path / "whole")
    job |= {
        "resume_from_checkpoint": whole.path / "checkpoint-2",
        "dataset": folder.rename(tmp_path / "moved") / "rows.jsonl",
    }
    assert_same_run(run(**job, output_dir=tmp_path / "resumed"), whole)
    with pytest.raises(UserError, match="image_max_pixels was unset, and is 256"):
        run(**job, image_max_pixels=256, output_dir=tmp_path / "never")
    vision.draw(tmp_path / "moved/tall.png", 16, 32, 99)
    with pytest.raises(UserError, match="or images, so that" if streaming else "line 3, in its text or its images"):
        run(**job, output_dir=tmp_path / "never")


def test_a_late_image_in_a_stream_of_text_is_refused(saved, tmp_path):
    job = {
        "model_name_or_path": saved("llava with images"),
        "dataset": vision.write_rows(tmp_path, [ROWS[1]] * 256 + ROWS),
    }
    with pytest.raises(UserError, match="line 257 has an image, and the model was set up for text"):
        run(**job, streaming=True, max_steps=1, global_batch_size=300, shuffle=False, output_dir=tmp_path / "out")


def test_the_planner_counts_the_tower_once_and_a_row_that_lost_its_images_is_refused(
    saved, image_rows, tmp_path, monkeypatch
):
    found, loss = [], CausalLM.loss
    monkeypatch.setattr(CausalLM, "loss", lambda *given: found.append(given) or loss(*given))
    job = ONE_STEP | ADAPTED | {"model_name_or_path": saved("llava with images"), "dataset": image_rows}
    run(**job | {"micro_batch_tokens": 9000}, output_dir=tmp_path)
    ((objective, model, rows),) = found
    row = next(row for row in rows if row.place.line == 1)
    bare, length = Example(row.ids, row.trained, row.place), len(row.ids)
    assert objective.row_cost(row, length, 0) > objective.row_cost(bare, length, 0)
    assert objective.row_cost(row, length, length - 3) == objective.row_cost(bare, length, length - 3)
    assert objective.extra_tokens(row) == objective.extra_tokens(row, length - 3) > objective.extra_tokens(row, 3) == 0
    with pytest.raises(UserError, match="line 1 has 9 of the token <image>, and no images"):
        loss(objective, model, [bare])


@pytest.mark.parametrize("tower", [{}, ADAPTED], ids=["frozen", "adapted"])
def test_the_dry_run_counts_the_images_and_the_tower(saved, image_rows, plan, tower):
    base = saved("llava with images")
    text, work = plan(model_name_or_path=base, dataset=image_rows, dtype="fp32", **tower)
    model = stock.load(base)
    assert "Images: 6 in 5 rows, of which 4 differ. Each takes 9 tokens." in text
    assert work.frozen == model.num_parameters() and ("vision_tower/decay" in text) == bool(tower)
    beside = model.model.vision_tower.num_parameters() + sum(
        p.numel() for p in model.model.multi_modal_projector.parameters()
    )
    assert work.unsharded_bytes == (0 if tower else 4 * beside)


def test_a_run_on_text_loads_no_processor(saved, inputs, tmp_path):
    words = flags(
        model_name_or_path=saved("gemma3 with images"), dataset=inputs["dataset"], max_steps=1, output_dir=tmp_path
    )
    done = command(sys.executable, "-X", "importtime", ROOT / "train/sft.py", *words)
    assert done.returncode == 0 and "shardtune.data.table" in done.stderr
    assert not [
        name for name in ("images.processor", "images.files", "image_trial", "processing_gemma3") if name in done.stderr
    ]
