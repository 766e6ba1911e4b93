"""In one process: a failing step loses nothing, and there is a way past its row."""

import json
import shutil
from collections import Counter
from itertools import count
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from failing import PAIRS, crash, failing, out_of_memory
from hypothesis import given
from hypothesis import strategies as st
from runs import ROOT, Output, assert_same_run, run, sft
from tiny import EVAL_ROWS, LABELLED, PREFERENCES, make_model, make_tokenizer, write_jsonl, write_pairs

import shardtune
from shardtune.callbacks import checkpoints
from shardtune.data.digests import first_copies
from shardtune.engine.passes import Passes
from shardtune.errors import Stopped, TrainingError, UserError
from shardtune.packing.plan import StepOrder

RUN = {"global_batch_size": 2, "learning_rate": 2e-3, "lora_rank": 2, "resume_from_checkpoint": "auto"}
RUN |= {"target_modules": "q_proj,down_proj"}
BAD = ("~", "A")


def replaced(rows, number, *new):
    return [*rows[:number], *new, *rows[number + 1 :]]


def row_of_step(step, rows):
    return StepOrder(rows, 2, 42, True).epoch(0)[step - 1][0]


@pytest.fixture
def data(job, tmp_path):
    """Writes the job's training file."""
    job |= RUN | {"dataset": str(tmp_path / "train.jsonl")}
    return lambda rows: write_pairs(job["dataset"], rows)


@pytest.fixture(scope="module")
def poisoned(tmp_path_factory):
    """A model for which any row with a `~` has a NaN loss."""
    model, folder = make_model("qwen2"), tmp_path_factory.mktemp("poisoned")
    model.model.embed_tokens.weight.data[make_tokenizer().encode("~")] = torch.nan
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def trained(monkeypatch):
    """The text of each row of the steps that were taken."""
    texts, step, tokenizer = [], shardtune.Trainer._step, make_tokenizer()

    def watched(trainer, own):
        line = step(trainer, own)
        texts.extend(tokenizer.decode(row.ids).split("\n")[1].removesuffix("<|im_end|>") for row in own.rows)
        return line

    monkeypatch.setattr(shardtune.Trainer, "_step", watched)
    return texts


@pytest.mark.parametrize("fault", ["nan", out_of_memory])
def test_a_fault_at_step_38_of_40_leaves_checkpoint_37(fault, job, data, tmp_path, capsys):
    job |= {"swa_start": 30, "swa_lrs": 1e-3, "lora_dropout": 0.1}
    output, row = Output(job["output_dir"]), row_of_step(38, 80)
    data(replaced(PAIRS, row, BAD))
    for _ in range(2):  # resuming meets it again
        with failing(fault), pytest.raises(TrainingError, match=rf"step 38(.|\n)*line {row + 1}(.|\n)*checkpoint-37"):
            sft(**job)
        assert output.checkpoints == [37]
    data(PAIRS)
    assert_same_run(sft(**job), sft(**job | {"output_dir": tmp_path / "whole"}))
    assert f"the first difference is at {job['dataset']}, line {row + 1}" in capsys.readouterr().err
    (change,) = output.summary["data_changes"]
    assert change.startswith("After step 37, the training data had 80 rows")


def test_any_error_in_a_step_saves_and_nothing_older_is_pruned(job, data):
    data(replaced(PAIRS[:12], row_of_step(5, 12), BAD))
    with failing(crash), pytest.raises(KeyError) as error:
        sft(**job, save_steps=3, save_total_limit=1)
    assert Output(job["output_dir"]).checkpoints == [3, 4] and "checkpoint-4" in error.value.__notes__[0]


def test_a_fault_in_the_first_step_claims_no_checkpoint(job, data):
    data([BAD, BAD])
    with failing("nan"), pytest.raises(TrainingError, match="The run has saved no checkpoint"):
        sft(**job)


def test_a_fault_in_an_evaluation_saves_and_its_data_may_change(job, data, tmp_path, capsys):
    data(PAIRS[:8])
    job |= {"eval_steps": 2, "swa_start": 1}
    whole, summed, calls = sft(**job | {"output_dir": tmp_path / "whole"}), Passes._summed_loss, count()

    def in_the_averages(passes, step, plan, call, when):
        is_due = when.endswith("after step 2") and next(calls) == 2
        spoilt = (lambda *batch: (call(*batch)[0] * torch.nan, None)) if is_due else call
        return summed(passes, step, plan, spoilt, when)

    with mock.patch.object(Passes, "_summed_loss", in_the_averages), pytest.raises(TrainingError, match="checkpoint-2"):
        sft(**job)
    output = sft(**job | {"eval_dataset": write_pairs(tmp_path / "fewer.jsonl", EVAL_ROWS[:2])})
    torch.testing.assert_close(output.adapter, whole.adapter, atol=0, rtol=0)
    assert "the evaluation data had 3 rows" in capsys.readouterr().err and output.evaluations[-1]["eval_rows"] == 2


def test_a_plateau_schedule_keeps_its_evaluation_data(job, data, tmp_path):
    data(PAIRS[:4])
    sft(**job, lr_scheduler_type="reduce_lr_on_plateau")
    job["eval_dataset"] = write_pairs(tmp_path / "fewer.jsonl", EVAL_ROWS[:2])
    with pytest.raises(UserError, match="schedule compares its loss with the earlier ones"):
        sft(**job, lr_scheduler_type="reduce_lr_on_plateau", num_train_epochs=2)


def test_a_change_to_a_trained_row_is_refused_with_its_line(job, data):
    rows, row = replaced(PAIRS[:12], row_of_step(5, 12), BAD), row_of_step(2, 12)
    data(rows)
    with failing("nan"), pytest.raises(TrainingError):
        sft(**job)
    data(replaced(rows, row, ("Other", "words")))
    with pytest.raises(UserError, match=rf"1 of the rows that were trained differ or are gone: .*, line {row + 1}\n"):
        sft(**job)


@pytest.mark.parametrize("val_size", [0, 5])
def test_with_rows_removed_and_added_each_is_trained_once_through_two_restarts(val_size, job, data, trained):
    job |= {"eval_dataset": "", "val_size": val_size, "num_train_epochs": 2, "save_steps": 1}
    rows, output = [*PAIRS[:20], PAIRS[3], PAIRS[3]], Output(job["output_dir"])
    data(rows)
    sft(**job)
    first_epoch = trained[: 22 - val_size]
    held = Counter(question for question, _ in rows) - Counter(first_epoch)
    for step in output.checkpoints[4:]:
        shutil.rmtree(output.path / f"checkpoint-{step}")
    (output.path / "summary.json").unlink()
    del trained[8:]
    gone = next(text for text in first_epoch[8:] if text != PAIRS[3][0])
    rows = [("New", "row"), ("Newer", "row"), *(row for row in rows if row[0] != gone)]
    data(rows)
    once = shutil.copytree(sft(**job).path, output.path.with_name("once"))
    places = (once / "held_out.jsonl").read_text().splitlines() if val_size else []
    evaluated = [rows[json.loads(place)["line"] - 1][0] for place in places]
    size = len(rows) - len(evaluated)
    assert not held - Counter(evaluated) and not {*evaluated} & {*first_epoch} - {PAIRS[3][0]}
    for epoch in (trained[:size], trained[size:]):
        assert Counter(epoch) + Counter(evaluated) == Counter(question for question, _ in rows)
    for step in (6, 14):  # in the first epoch, and after it
        assert_same_run(sft(**job | {"resume_from_checkpoint": output.path / f"checkpoint-{step}"}), Output(once))


def test_removing_the_last_steps_rows_finishes_the_run(job, data):
    job |= {"shuffle": False, "swa_start": 1}
    data([*PAIRS[:6], BAD])
    with failing("nan"), pytest.raises(TrainingError, match="checkpoint-3"):
        sft(**job)
    data(PAIRS[:6])
    assert sft(**job).summary.items() >= {"steps": 3, "swa_snapshots": 3}.items()


@pytest.mark.parametrize("long", [("Q", "~" * 300), ("~" * 300, "A")])  # the first is cut, and the second dropped
def test_the_cutoff_len_that_the_message_advises_resumes(long, job, data, trained):
    data(replaced(PAIRS[:12], row_of_step(5, 12), long))
    with failing(out_of_memory), pytest.raises(TrainingError, match="a lower cutoff_len") as error:
        sft(**job)
    least = int(str(error.value).split("at least ")[1].split()[0])
    with pytest.raises(UserError, match=r"rows that were trained differ(.|\n)*cutoff_len was 2048"):
        sft(**job, cutoff_len=least - 1)
    assert sft(**job, cutoff_len=least).summary["resumed_at"] == [4]
    assert len(trained) == len({*trained}) == 12 - (long[1] == "A")


def test_a_streamed_token_beyond_the_vocabulary_loses_nothing(job, data, saved, tmp_path):
    job |= {"streaming": True, "buffer_size": 100, "global_batch_size": 50, "max_steps": 8}
    job["model_name_or_path"], rows = saved("llama", vocab_size=258), [(f"Q{number}", "A") for number in range(400)]
    data(replaced(rows, 350, ("<s>", "A")))
    with pytest.raises(UserError, match=r"line 351: token id 258(.|\n)*saved in .*checkpoint-[67]"):
        sft(**job)
    data(replaced(rows, 280, ("Other", "A")))
    with pytest.raises(UserError, match="the trained steps have other rows"):
        sft(**job)
    data(rows)
    assert_same_run(sft(**job), sft(**job | {"output_dir": tmp_path / "whole"}))


def test_skip_bad_rows_goes_past_a_nan_and_counts_it(job, data, poisoned, tmp_path, capsys):
    job |= {"model_name_or_path": poisoned, "report_to": "tensorboard"}
    data(replaced(PAIRS[:8], row_of_step(4, 8), BAD))
    with pytest.raises(TrainingError, match="--skip_bad_rows true"):
        sft(**job)
    output = sft(**job, skip_bad_rows=True)
    assert_same_run(output, sft(**job | {"output_dir": tmp_path / "whole"}, skip_bad_rows=True))
    assert [line.get("skipped") for line in output.steps] == [None, None, None, True]
    assert output.summary.items() >= {"skipped_steps": 1, "loss": output.steps[2]["loss"]}.items()
    torch.testing.assert_close(output.adapter, Output(output.path / "checkpoint-3").adapter, atol=0, rtol=0)
    assert f"line {row_of_step(4, 8) + 1}\nThe step is skipped" in capsys.readouterr().err
    assert "Steps skipped as not finite" in (output.path / "report.html").read_text()


def test_skipping_does_not_hide_a_run_that_has_diverged(job, data):
    data([*PAIRS[:4], *[BAD] * 60])
    with failing("nan"), pytest.raises(TrainingError, match="20 steps before it were skipped as well"):
        sft(**job, skip_bad_rows=True, shuffle=False)


def test_dpo_keeps_the_reference_of_unchanged_rows_and_can_skip(job, data_for, poisoned, tmp_path, capsys):
    job |= (
        data_for("dpo") | RUN | {"model_name_or_path": poisoned, "dataset": tmp_path / "pairs.jsonl", "save_steps": 1}
    )
    row = row_of_step(3, 7)
    write_jsonl(job["dataset"], replaced(PREFERENCES, row, PREFERENCES[row] | {"prompt": "~"}))
    output = run(**job, skip_bad_rows=True)
    assert [line.get("skipped") for line in output.steps] == [None, None, True, None]
    write_jsonl(job["dataset"], PREFERENCES)
    run(**job | {"resume_from_checkpoint": output.path / "checkpoint-2"})
    assert "Computed the reference for 1 rows" in capsys.readouterr().out
    assert_same_run(output, run(**job | {"output_dir": tmp_path / "whole"}))


def test_an_unread_row_may_change_its_label_but_not_the_classes(job, saved, data_for, tmp_path):
    job |= data_for("classify") | RUN | {"dataset": tmp_path / "labelled.jsonl", "save_steps": 1, "shuffle": False}
    write_jsonl(job["dataset"], LABELLED)
    job["resume_from_checkpoint"], job["output_dir"] = run(**job).path / "checkpoint-2", tmp_path / "resumed"
    for row, label, refusal in ((5, "new", "head was made for"), (1, "sum", "rows that were trained"), (5, "sum", "")):
        write_jsonl(job["dataset"], replaced(LABELLED, row, LABELLED[row] | {"label": label}))
        if refusal:
            with pytest.raises(UserError, match=refusal):
                run(**job)
    assert run(**job).summary["data_changes"]


def test_format_1_tells_a_trained_row_from_the_evaluation_data(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/format_1", tmp_path / "fixture"))
    paths = {"model_name_or_path": "model", "dataset": "train.jsonl", "eval_dataset": "eval.jsonl", "output_dir": "out"}
    options = {"config": "out/checkpoint-7/state/run.yaml", **paths, "zero_stage": 0, "resume_from_checkpoint": "auto"}
    lines = Path("train.jsonl").read_text().splitlines(keepends=True)
    Path("train.jsonl").write_text("".join([*lines[:2], lines[0], *lines[3:]]))
    with pytest.raises(UserError, match=r"first difference is at .*line 3"):
        sft(**options)
    Path("train.jsonl").write_text("".join(lines))
    Path("eval.jsonl").write_text(lines[0])
    assert "the evaluation data had 3 rows" in sft(**options).summary["data_changes"][0]


def test_a_checkpoint_by_time_lasts_until_there_is_a_newer_one(job, data, monkeypatch):
    data(PAIRS[:16])
    output, seen, step = Output(job["output_dir"]), [], shardtune.Trainer._step
    monkeypatch.setattr(checkpoints, "time", mock.Mock(monotonic=lambda: 16 * 60 * len(seen)))
    monkeypatch.setattr(shardtune.Trainer, "_step", lambda *own: (seen.append(output.checkpoints), step(*own))[1])
    sft(**job, save_steps=5)
    assert [*seen, output.checkpoints] == [[], [], [2], [2], [4], [5], [5], [5, 7], [5, 8]]
    assert not sft(**job | {"output_dir": output.path / "never"}, save_steps=0).checkpoints


def test_a_stop_file_from_before_the_run_does_not_stop_it(job, data, capsys):
    data(PAIRS[:8])
    stop, step = Path(job["output_dir"], "STOP"), shardtune.Trainer._step
    asking = mock.patch.object(shardtune.Trainer, "_step", lambda *own: (stop.touch(), step(*own))[1])
    with asking, pytest.raises(Stopped, match="after step 1"):
        sft(**job)
    stop.touch()
    assert sft(**job).summary["steps"] == 4 and "Removed" in capsys.readouterr().out and not stop.exists()


@given(st.lists(st.integers(0, 4)), st.lists(st.integers(0, 4)))
def test_first_copies(digests, wanted):
    expected = [digests[:number].count(digest) < wanted.count(digest) for number, digest in enumerate(digests)]
    assert first_copies(np.array(digests, np.uint64), np.array(wanted, np.uint64)).tolist() == expected


@pytest.mark.parametrize("recipe", ["sft", "classify", "pretrain", "dpo"])
def test_rows_have_one_digest_exactly_if_they_train_alike(recipe, load_rows, data_for):
    rows = [json.loads(line) for line in Path(data_for(recipe)["dataset"]).read_text().splitlines()]
    rows += [rows[0], *([rows[0] | {"label": "long"}] if recipe == "classify" else [])]
    loaded = [load_rows(recipe, rows, cutoff_len=cutoff).train for cutoff in (2048, 50)]
    loaded += [load_rows(recipe, rows, train_on_prompt=True).train] if recipe == "sft" else []
    contents = [(row.ids.tobytes(), row.trained.tobytes(), row.label, row.split) for part in loaded for row in part]
    digests = np.concatenate([part.digests for part in loaded]).tolist()
    assert len({*digests}) == len({*contents}) == len({*zip(digests, contents, strict=True)}) < len(digests)
