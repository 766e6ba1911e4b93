"""Averaging for any module, in one process, against `torch.optim.swa_utils` and numbers worked out by hand."""

import mlp
import pytest
import torch
from one_weight import train
from torch import nn
from torch.optim import swa_utils

from shardtune import Objective, Trainer, TrainOptions, UserError, parameter_groups
from shardtune.distributed.backend import PlainBackend


@pytest.mark.parametrize("batch_norm", [False, True])
@pytest.mark.parametrize("iterable", [False, True])
@pytest.mark.parametrize("interval", ["step", "epoch"])
@pytest.mark.parametrize("when", [{"start": 2}, {"start": 6, "every": 4}])
def test_same_as_torch(batch_norm, iterable, interval, when, monkeypatch):
    writes = []
    monkeypatch.setattr(PlainBackend, "publish", lambda _: writes.append(1))
    ours = mlp.by_shardtune(batch_norm, interval, iterable=iterable, **when)
    mlp.assert_same(ours, mlp.by_torch(batch_norm, interval, **when))
    assert (ours["snapshots"], ours["backward_passes"], ours["moves"], len(writes)) == (4, 25, 1, 1)
    assert ours["momentum"] == (0.3 if batch_norm else None)


@pytest.mark.parametrize(
    "settings",
    [
        {"strategy": "linear"},
        {"anneal": 0},
        {"anneal": None},
        {"anneal": 10, "start": 1},
        {"start": 5},
        {"decay": 0.7, "start": 3, "every": 1},
        {"interval": "plateau", "start": 5},
        {"interval": "plateau", "anneal": None},
    ],
)
def test_variants_and_evaluation(settings):
    ours = mlp.by_shardtune(batch_norm=True, evaluate=True, **settings)
    mlp.assert_same(ours, mlp.by_torch(batch_norm=True, **settings))
    assert ours["rates"][-1] != ours["rates"][0]


def snapshot_steps(lines):
    counts = [0] + [line["swa_snapshots"] for line in lines if "loss" in line]
    return [step for step in range(1, len(counts)) if counts[step] > counts[step - 1]]


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"swa_epoch_start": 2}, [4, 6, 8, 10]),
        ({"swa_epoch_start": "1"}, [2, 4, 6, 8, 10]),
        ({"swa_epoch_start": "1.0"}, [10]),
        ({"swa_epoch_start": 0.0}, [2, 4, 6, 8, 10]),
        ({"swa_epoch_start": 0.8}, [8, 10]),
        ({"swa_epoch_start": 2, "num_train_epochs": 2.5}, [4, 5]),
        ({"swa_epoch_start": 0.5, "max_steps": 7}, [4, 6, 7]),
        ({"swa_start": 8}, [8, 9, 10]),
        ({"swa_start": 0.3, "swa_every": 3}, [3, 6, 9, 10]),
        ({"swa_start": 0.29, "swa_every": 71, "max_steps": 100}, [29, 100]),
    ],
)
def test_which_steps_are_averaged(options, steps):
    lines, weight = train([1.0, 1.0], **{"num_train_epochs": 5} | options)  # the weight after step n is -n
    assert snapshot_steps(lines) == steps
    assert weight == pytest.approx(-sum(steps) / len(steps))


def test_an_overflowing_step_adds_no_snapshot(capsys):
    lines, weight = train([0.5] * 3, dtype="fp16", swa_start=1)
    assert [line.get("skipped", False) for line in lines if "loss" in line] == [True, False, False]
    assert (lines[-1]["swa_snapshots"], weight) == (2, -0.75)

    lines, weight = train([0.5, 0.5, 4.0], dtype="fp16", swa_start=3)
    assert (lines[-1]["swa_snapshots"], weight) == (0, -0.5)
    assert "the result is the last iterate" in capsys.readouterr().err


def test_both_losses_are_reported():
    lines = train([1.0] * 4, eval_rows=[1.0], eval_steps=1, swa_start=2)[0]
    evaluations = [(line["eval_loss"], line.get("eval_swa_loss")) for line in lines if "eval_loss" in line]
    assert evaluations == [(0, None), (-1, None), (-2, -2), (-3, -2.5), (-4, -3)]


def two_groups(**options):
    model = nn.Linear(3, 1)
    groups = parameter_groups(model, lr_multipliers={"bias": 4})
    settings = TrainOptions(**{"num_train_epochs": 3, "swa_epoch_start": 2, "swa_anneal": 1} | options)
    return Trainer(model, mlp.squared_error, mlp.loader(), settings, groups=groups).fit()


def test_one_rate_is_scaled_by_each_multiplier_and_a_list_is_not():
    assert two_groups(swa_lrs=0.01)[-2]["lr"] == {"decay": 0.01, "bias/no_decay": 0.04}
    assert two_groups(swa_lrs="0.01,0.02")[-2]["lr"] == {"decay": 0.01, "bias/no_decay": 0.02}
    for rates in ([0.1], "0.1,0.1,0.1"):
        with pytest.raises(UserError, match="groups: decay, bias/no_decay"):
            two_groups(swa_lrs=rates)


@pytest.mark.parametrize(
    ("options", "warns"),
    [({}, True), ({"swa_epoch_start": None, "swa_start": 6}, False), ({"lr_scheduler_type": "constant"}, False)],
)
def test_the_swap_is_announced_once(options, warns, capsys):
    two_groups(swa_lrs=0.01, **options)
    printed = capsys.readouterr()
    schedule = options.get("lr_scheduler_type", "cosine")
    assert printed.out.count(f"At step 6, the {schedule} schedule is swapped for SWALR (cos, to 0.01, 0.04") == 1
    assert ("only once an epoch" in printed.err) == warns


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *[({"swa_epoch_start": start}, "whole number from 1") for start in (0, -1, 1.5, "0", "2.0", "nan", "x", True)],
        ({"swa_start": "-0.5"}, "whole number from 1"),
        ({"swa_epoch_start": 2}, "ends with epoch 1"),
        ({"swa_start": 3}, "ends with step 2"),
        ({"swa_start": 1, "swa_epoch_start": 1}, "only one"),
        *[({"swa_start": 1, "swa_lrs": rates}, "positive.*group") for rates in (0, "-1e-3", "0.1,0", [])],
        *[({"swa_start": 1, "swa_lrs": rates}, "swa_lrs") for rates in ("nan", "0.1,inf", "fast")],
        ({"swa_start": 1, "swa_decay": 1}, "less than 1"),
        *[({name: 1}, "without a start") for name in ("swa_lrs", "swa_every", "swa_anneal", "swa_max_rank")],
        ({"swa_space": "factors"}, "without a start"),
        ({"swa_epoch_start": 1, "swa_every": 2}, "without swa_start"),
        ({"swa_start": 1, "swa_anneal": 2}, "without swa_lrs"),
        ({"swa_start": 1, "swa_max_rank": 2}, "without swa_space weights"),
        ({"swa_start": 1, "swa_space": "weights", "swa_max_rank": 2}, "trains none"),
        ({"swa_start": 1, "swa_lrs": 1, "lr_scheduler_type": "linear", "warmup_steps": 1}, "warmup"),
        ({"swa_start": 1, "swa_lrs": 1, "learning_rate": 0}, "The learning rate is 0"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(UserError, match=message):
        train([1.0, 1.0], **options)


class SquaredErrors(Objective):
    def loss(self, model, rows):
        return mlp.squared_error(model, torch.utils.data.default_collate(rows)) * len(rows)


def test_trying_the_average_recomputes_its_statistics_and_leaves_no_trace():
    def run(**extra):
        model = nn.Sequential(mlp.build(batch_norm=True)[0], nn.Dropout(0.1))
        options = TrainOptions(global_batch_size=4, learning_rate=0.05, swa_start=2, shuffle=False, **extra)
        trainer = Trainer(model, SquaredErrors(), mlp.TRAIN, options, eval_rows=mlp.HELD_OUT)
        states = {}
        lines = trainer.fit(
            lambda line: states.setdefault(line["step"], {k: v.clone() for k, v in model.state_dict().items()})
        )
        return {line["step"]: line for line in lines}, states, model

    lines, states, model = run(eval_steps=1)
    torch.testing.assert_close(states, run()[1], atol=0, rtol=0)
    model.load_state_dict({name: (states[2][name] + states[3][name]) / 2 for name in states[2]})
    swa_utils.update_bn(mlp.loader(), model)
    assert lines[3]["eval_swa_loss"] == pytest.approx(mlp.held_out_loss(model), rel=1e-5)


def test_a_frozen_batch_norm_keeps_its_statistics():
    class Frozen(nn.BatchNorm1d):
        def train(self, mode=True):
            return super().train(False)

    model = nn.Sequential(Frozen(3), nn.Linear(3, 1))
    model[0].running_mean.fill_(5)
    Trainer(model, mlp.squared_error, mlp.loader(), TrainOptions(swa_start=1)).fit()
    assert model[0].running_mean.tolist() == [5] * 3
