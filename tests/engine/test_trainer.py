"""The loop through the Python API, on models small enough to check by hand."""

import json

import pytest
import torch
import transformers
from one_weight import train
from rank_cases import by_hand
from runs import ROOT
from torch import nn

import shardtune
from shardtune import Objective, Trainer, TrainingError, TrainOptions, UserError, parameter_groups


def test_public_names():
    assert [getattr(shardtune, name).__name__ for name in shardtune.__all__] == shardtune.__all__


def test_the_manuals_example_learns():
    names = {}
    exec((ROOT / "docs" / "python-api.md").read_text().split("```python")[1].split("```")[0], names)
    assert names["lines"][-1]["eval_loss"] < names["lines"][0]["eval_loss"] / 5
    torch.testing.assert_close(names["weights"], dict(names["model"].named_parameters()))


@pytest.mark.parametrize("micro_batch_tokens", [1, 3])
def test_by_hand(micro_batch_tokens):
    result = by_hand(micro_batch_tokens=micro_batch_tokens)
    assert result["outputs"] == [(15, 42)]
    assert [line["loss"] for line in result["lines"]] == [171] * 4
    # Each of the two outputs has the gradient 3 x [0.5, 1, 2].
    assert result["lines"][0]["grad_norm"] == pytest.approx(3 * (2 * 5.25) ** 0.5)
    assert result["weights"] == [[[4, 3, 5], [10, 11, 13]]]


def test_fp16_scales_what_reaches_backward_and_not_what_is_logged():
    result = by_hand(dtype="fp16")
    assert len(result["reached_backward"]) == 4
    assert min(result["reached_backward"]) > 171_000
    assert [line["loss"] for line in result["lines"]] == [171] * 4


def test_no_logged_value_is_a_tensor():
    lines = train([1.0, 2.0], eval_rows=[1.0])[0]
    assert json.loads(json.dumps(lines)) == lines


def test_fp16_overflow_skips_the_step_and_holds_the_schedule():
    lines, weight = train([0.5] * 4, dtype="fp16", lr_scheduler_type="linear")
    # 2**16 itself is beyond fp16's largest number.
    assert [(line["loss_scale"], line["grad_norm"]) for line in lines] == [(2**16, None), *[(2**15, 0.5)] * 3]
    assert [line["lr"]["decay"] for line in lines] == [1, 1, 0.75, 0.5]
    assert weight == -0.5 * (1 + 0.75 + 0.5)


def test_loss_scale_follows_the_deepspeed_file(tmp_path):
    fp16 = {"enabled": True, "initial_scale_power": 3, "loss_scale_window": 2}
    (tmp_path / "ds.json").write_text(json.dumps({"fp16": fp16, "zero_optimization": {"stage": 0}}))
    lines = train([1.0] * 5, deepspeed=str(tmp_path / "ds.json"))[0]
    assert [line["loss_scale"] for line in lines] == [8, 8, 16, 16, 32]


def test_short_last_step_logging_and_evaluation():
    lines, weight = train(
        [1.0, 3, 5, 7, 10], eval_rows=[1.0, 2, 6], global_batch_size=2, num_train_epochs=1.5, logging_steps=2
    )
    assert weight == -(2 + 6 + 10 + 2 + 6)
    assert [(line["step"], line["tokens"]) for line in lines if "loss" in line] == [(2, 4), (4, 3), (5, 2)]
    evaluations = [(line["step"], line["eval_loss"]) for line in lines if "eval_loss" in line]
    assert evaluations == [(0, 0), (3, -18 * 3), (5, -26 * 3)]


def test_grad_norm_is_before_clipping():
    (line,), weight = train([4.0], max_grad_norm=0.5)
    assert (line["grad_norm"], weight) == (4, pytest.approx(-0.5))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("cosine", {}),
        ("linear", {}),
        ("constant_with_warmup", {}),
        ("inverse_sqrt", {}),
        ("polynomial", {"lr_end": 0.1, "power": 2}),
        ("cosine_with_restarts", {"num_cycles": 2}),
        ("cosine_with_min_lr", {"min_lr": 0.05}),
        ("cosine_warmup_with_min_lr", {"min_lr_rate": 0.1}),
        ("warmup_stable_decay", {"num_decay_steps": 3, "decay_type": "linear"}),
    ],
)
def test_schedules_are_transformers(name, arguments):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    schedule, expected = transformers.get_scheduler(name, optimizer, 2, 10, arguments), []
    for _ in range(10):
        expected.append(3 * schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()
    text = ",".join(f"{key}={value}" for key, value in arguments.items())
    settings = {"lr_scheduler_type": name, "lr_scheduler_kwargs": text, "warmup_ratio": 0.15, "learning_rate": 0.5}
    lines, weight = train(
        [1.0] * 10, lambda model: parameter_groups(model, None, 0, lr_multipliers={"weight": 3}), **settings
    )
    assert [line["lr"]["weight/decay"] for line in lines] == pytest.approx(expected)
    assert weight == pytest.approx(-sum(expected))


def test_refusals():
    with pytest.raises(UserError, match="min_lr"):
        train([1.0], lr_scheduler_type="cosine_with_min_lr")
    with pytest.raises(UserError, match="exactly once"):
        train([1.0], lambda model: [{"params": model.parameters()}, {"params": model.parameters()}])
    with pytest.raises(UserError, match="Did you mean learning_rate"):
        TrainOptions(learning_rat=1)


def test_non_finite_loss_names_the_row():
    with pytest.raises(TrainingError, match=r"at step 2, from these rows:\n  rows\[3\]$"):
        train([1.0, 2.0, 3.0, torch.inf], global_batch_size=2)


def test_running_out_of_memory_names_the_remedies():
    class Greedy(Objective):
        def loss(self, model, rows):
            raise torch.OutOfMemoryError

    with pytest.raises(TrainingError, match=r"at step 1, on 2 rows .* Lower micro_batch_tokens"):
        Trainer(nn.Linear(1, 1), Greedy(), [0, 1], TrainOptions()).fit()


def test_a_warm_up_as_long_as_the_run_is_pointed_out(capsys):
    train([1.0], lr_scheduler_type="linear", warmup_steps=1)
    assert "warmup" in capsys.readouterr().err


def test_non_finite_gradient_stops_before_the_update():
    class Root(Objective):
        def loss(self, model, rows):
            return (model.weight - model.weight.detach()).sqrt().sum()

    model = nn.Linear(1, 1)
    with pytest.raises(TrainingError, match="gradient is not finite at step 1"):
        Trainer(model, Root(), [0], TrainOptions()).fit()
    assert model.weight.isfinite().all()
