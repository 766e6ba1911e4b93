"""A user's callbacks, and a `Trainer` that saves and resumes in a user's script."""

import json
import math
from collections import Counter, deque

import mlp
import numpy as np
import pytest
import torch
from one_weight import Linear
from torch import nn
from torch.optim import lr_scheduler

from shardtune import Callback, Objective, Stopped, Trainer, TrainOptions, UserError

SGD = {"optim": "sgd", "learning_rate": 1, "weight_decay": 0, "max_grad_norm": 0, "lr_scheduler_type": "constant"}


def one_weight(*callbacks, rows=(1, 2, 3, 4, 5, 6), objective=None, eval_rows=(1,), kind=Trainer, **options):
    """After n steps the weight is minus the sum of the first n rows, and so is the evaluation loss."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    settings = TrainOptions(**SGD | {"global_batch_size": 1, "shuffle": False} | options)
    return kind(model, objective or Linear(), [*rows], settings, eval_rows=[*eval_rows], callbacks=callbacks)


class Recorder(Callback):
    def __init__(self, stop_at=None):
        self.seen, self.stop_at = [], stop_at

    def note(self, trainer, event):
        self.seen.append((event, trainer.step, trainer.model.weight.item()))
        if (event, trainer.step) == self.stop_at:
            trainer.stop()

    def on_step(self, trainer, line):
        self.note(trainer, "step")
        line["weight"] = trainer.model.weight.sum()

    def on_evaluation(self, trainer, line):
        self.note(trainer, "evaluation")

    def on_end(self, trainer):
        self.note(trainer, "end")

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def test_each_event_comes_in_order_and_may_add_metrics():
    lines = one_weight(recorder := Recorder(), max_steps=3, eval_steps=2, logging_steps=2, swa_start=2).fit()
    assert recorder.seen == [
        ("evaluation", 0, 0),
        ("step", 1, -1),
        ("step", 2, -3),
        ("evaluation", 2, -3),
        ("step", 3, -6),
        ("evaluation", 3, -4.5),
        ("end", 3, -4.5),
    ]
    assert [(line["step"], line["weight"]) for line in lines if "loss" in line] == [(2, -3), (3, -6)]


@pytest.mark.parametrize("stop_at", [("step", 3), ("step", 4), ("evaluation", 4)])
def test_stop_ends_the_run_as_a_last_step_does(stop_at, tmp_path):
    step, recorder = stop_at[1], Recorder(stop_at)
    lines = one_weight(recorder, eval_steps=2, logging_steps=5, swa_start=2, output_dir=tmp_path).fit()
    last, average = {3: (-6, -4.5), 4: (-10, -19 / 3)}[step]
    assert recorder.seen[-1] == ("end", step, pytest.approx(average))
    assert [line["eval_loss"] for line in lines if line["step"] == step and "eval_loss" in line] == [last]
    assert lines[-1]["eval_swa_loss"] == pytest.approx(average)
    assert [(line["step"], line["tokens"]) for line in lines if "loss" in line] == [(step, step)]
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == [f"checkpoint-{step}"]


@pytest.mark.parametrize("step", [2, 3, 6])
def test_a_callback_resumes_as_if_nothing_had_happened(step, tmp_path):
    options = {"eval_steps": 2, "swa_start": 2, "save_steps": 1}
    whole = one_weight(first := Recorder(), **options, output_dir=tmp_path / "whole").fit()
    checkpoint = tmp_path / f"whole/checkpoint-{step}"
    again = one_weight(
        second := Recorder(), **options, output_dir=tmp_path / "again", resume_from_checkpoint=checkpoint
    )
    lines = again.fit()
    assert second.seen == first.seen and without_times(lines) == without_times(whole)
    assert [*map(json.loads, (tmp_path / "again/metrics.jsonl").read_text().splitlines())] == lines


def test_a_subclass_may_override_evaluate():
    class Mine(Trainer):
        def evaluate(self):
            return super().evaluate() | {"eval_mine": 7}

    lines = one_weight(kind=Mine, eval_steps=3, swa_start=2).fit()
    assert [line["step"] for line in lines if line.get("eval_mine") == line.get("eval_swa_mine") == 7] == [3, 6]


@pytest.mark.parametrize("event", ["on_step", "on_evaluation_batch", "on_evaluation", "on_log", "on_last_step"])
@pytest.mark.parametrize("step", [2, 6])
def test_after_a_callbacks_error_the_others_see_each_event_once(event, step, tmp_path):
    def fail(trainer, *_):
        if trainer.step >= step:
            raise ConnectionError

    setattr(failing := Callback(), event, fail)
    options = {"eval_steps": 2, "save_steps": 0, "output_dir": tmp_path, "resume_from_checkpoint": "auto"}
    with pytest.raises(ConnectionError):
        one_weight(Recorder(), failing, Recorder(), **options).fit()
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == [f"checkpoint-{6 if 'last' in event else step}"]
    lines = one_weight(before := Recorder(), after := Recorder(), **options).fit()
    assert without_times(lines) == without_times(one_weight(whole := Recorder(), eval_steps=2).fit())
    assert before.seen == after.seen == whole.seen


@pytest.mark.parametrize("stop_at", [("step", 3), ("step", 4), ("evaluation", 4)])
def test_a_stopped_run_resumes_as_stopped_until_it_is_made_longer(stop_at, tmp_path):
    options = {"eval_steps": 2, "output_dir": tmp_path, "resume_from_checkpoint": "auto"}
    lines = one_weight(first := Recorder(stop_at), **options).fit()
    assert without_times(one_weight(second := Recorder(), **options).fit()) == without_times(lines)
    assert second.seen == first.seen
    assert one_weight(Recorder(), **options, max_steps=7).fit()[-1]["step"] == 7


def without_times(lines):
    return [{name: value for name, value in line.items() if "seconds" not in name} for line in lines]


class Holder(Callback):
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_a_state_comes_back_with_its_types(tmp_path):
    plain = {"best": math.inf, 1: (2, [3.0, None]), "set": {"a"}, "count": Counter("aab"), "dict": {"tensor": "0"}}
    plain["window"] = deque([1, 2], maxlen=2)
    tensors = {"tensor": torch.tensor([[1.0, 2]]).bfloat16().T, "array": np.arange(3)}
    one_weight(Holder(plain), Holder(tensors), output_dir=tmp_path).fit()
    (tmp_path / "model.safetensors").write_text("the user's own")
    one_weight(first := Holder({}), second := Holder({}), output_dir=tmp_path, resume_from_checkpoint="auto").fit()
    assert repr(first.state) == repr(plain) and repr(second.state) == repr(tensors)
    assert (tmp_path / "model.safetensors").exists()


def test_a_state_that_cannot_be_saved_is_refused_before_any_step(tmp_path):
    trainer = one_weight(Holder({"file": object()}), output_dir=tmp_path / "out")
    with pytest.raises(UserError, match=r"The state of Holder .*\(object\)"):
        trainer.fit()
    assert not trainer.step and not (tmp_path / "out").exists()


def test_a_failing_callback_and_a_stop_file_lose_no_step(tmp_path):
    class Failing(Callback):
        def on_step(self, trainer, line):
            if trainer.step == 2:
                raise KeyError("a bug")
            if trainer.step == 4:
                (tmp_path / "STOP").touch()

    options = {"output_dir": tmp_path, "resume_from_checkpoint": "auto"}
    for error, step in ((KeyError, 2), (Stopped, 4)):
        with pytest.raises(error):
            one_weight(Failing(), **options).fit()
        assert (tmp_path / f"checkpoint-{step}").is_dir()
    assert one_weight(**options).fit()[-1]["eval_loss"] == -21


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"learning_rate": 2}, "learning_rate was 1, and is 2"),
        ({"rows": (1, 2, 3, 4, 5, 6, 7)}, "the number of rows was 6, and is 7"),
        ({"rows": (9, 2, 3, 4, 5, 6)}, "the first step's rows"),
        ({"max_steps": 5}, "it may only grow"),
        ({"resume_from_checkpoint": None}, "is not empty"),
        ({"output_dir": None}, "no effect without output_dir"),
    ],
)
def test_a_change_that_would_alter_the_result_is_refused(change, message, tmp_path):
    one_weight(output_dir=tmp_path).fit()
    with pytest.raises(UserError, match=message):
        one_weight(**{"output_dir": tmp_path, "resume_from_checkpoint": "auto"} | change).fit()
    assert one_weight(output_dir=tmp_path, resume_from_checkpoint="auto", max_steps=7).fit()[-1]["eval_loss"] == -22


@pytest.mark.parametrize(
    ("kind", "schedule", "interval"),
    [
        (torch.optim.SGD, lambda own: lr_scheduler.OneCycleLR(own, 0.1, total_steps=16), "step"),
        (torch.optim.Adam, lambda own: lr_scheduler.MultiStepLR(own, [1, 3]), "epoch"),
        (torch.optim.NAdam, lambda own: lr_scheduler.ReduceLROnPlateau(own, patience=0, threshold=0.3), "epoch"),
        (torch.optim.Adafactor, lambda own: lr_scheduler.LambdaLR(own, lambda step: 0.9**step), "step"),
    ],
)
def test_an_own_optimizer_scheduler_and_loader_resume_bit_for_bit(kind, schedule, interval, tmp_path):
    def train(**options):
        model = mlp.build(batch_norm=True)[0]
        optimizer = kind(model.parameters(), lr=0.05)
        settings = TrainOptions(global_batch_size=2, num_train_epochs=5, swa_epoch_start=3, **options)
        own = {"optimizer": optimizer, "scheduler": schedule(optimizer), "scheduler_interval": interval}
        data = mlp.loader(iterable=True)
        lines = Trainer(model, mlp.squared_error, data, settings, eval_rows=mlp.loader(mlp.HELD_OUT), **own).fit()
        return model.state_dict(), without_times(lines)

    weights, lines = train()
    train(output_dir=tmp_path / "saved", save_steps=1)
    for step in (3, 10):
        again = train(output_dir=tmp_path / str(step), resume_from_checkpoint=tmp_path / f"saved/checkpoint-{step}")
        torch.testing.assert_close(again[0], weights, atol=0, rtol=0)
        assert again[1] == lines


def test_buffers_resume_bit_for_bit_and_a_new_one_keeps_its_value(tmp_path):
    def train(added=None, **options):
        torch.manual_seed(0)
        model = nn.Sequential(nn.utils.spectral_norm(nn.Linear(1, 8)), nn.utils.spectral_norm(nn.Linear(8, 8)))
        constants = {"mask": torch.tensor([-math.inf]), "flag": torch.tensor(True), "phase": torch.tensor([1j])}
        for name, buffer in (constants | {"added": added}).items():
            model.register_buffer(name, buffer)
        settings = TrainOptions(learning_rate=0.1, save_steps=2, output_dir=tmp_path, **options)
        Trainer(model, lambda model, batch: model(batch).square().mean(), [*torch.randn(4, 2, 1)], settings).fit()
        return model.state_dict()

    whole = train() | {"added": torch.ones(1)}
    again = train(torch.ones(1), resume_from_checkpoint=tmp_path / "checkpoint-2")
    torch.testing.assert_close(again, whole, atol=0, rtol=0)


class WithStatistics(Linear):
    row_statistics, needs_reference = ("output", "gain"), True

    def prepare_row(self, row, epoch, reference):
        return row, reference["output"]

    def loss(self, model, rows):
        rows, before = zip(*(row if isinstance(row, tuple) else (row, 0) for row in rows), strict=True)
        outputs = model(torch.tensor(rows, dtype=torch.float32)[:, None])[:, 0] + torch.tensor(rows)
        return outputs.sum(), {"gain": outputs - torch.tensor(before), "output": outputs}


def test_statistics_are_averaged_over_the_step_and_the_reference_is_of_the_starting_weights(tmp_path):
    options = {"objective": WithStatistics(), "global_batch_size": 2, "micro_batch_tokens": 1, "save_steps": 1}
    whole = one_weight(**options, output_dir=tmp_path).fit()
    # The weight is -1.5 in the second step, whose rows are 3 and 4.
    assert (whole[2]["output"], whole[2]["gain"]) == (-0.5 * 3.5, -1.5 * 3.5)
    again = one_weight(**options, output_dir=tmp_path, resume_from_checkpoint=tmp_path / "checkpoint-1").fit()
    assert without_times(again) == without_times(whole)


@pytest.mark.parametrize(
    ("names", "returned", "message"),
    [
        ((), {"a": [1]}, "row_statistics"),
        (("a",), {"a": 1}, "one number for each"),
        (("loss",), {"loss": [1]}, "Rename"),
    ],
)
def test_wrong_statistics_are_explained(names, returned, message):
    class Wrong(Objective):
        row_statistics = names

        def loss(self, model, rows):
            return model.weight.sum(), returned

    with pytest.raises(UserError, match=message):
        one_weight(objective=Wrong()).fit()
