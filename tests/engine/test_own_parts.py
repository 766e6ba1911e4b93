"""The loop with the user's own loader, optimizer and scheduler."""

import itertools
import random
import runpy

import mlp
import peft
import pytest
import torch
from one_weight import Linear, train
from runs import ROOT
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from shardtune import Trainer, TrainOptions, UserError


def own(data=None, options=(), optimizer=None, scheduler=None, loss=lambda model, batch: model(batch).mean(), **parts):
    """The gradient is the mean of the step's numbers."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = (optimizer or torch.optim.SGD)(model.parameters(), lr=1)
    settings = TrainOptions(max_grad_norm=0, **dict(options))
    data = [torch.ones(1, 1)] * 2 if data is None else data
    trainer = Trainer(
        model, loss, data, settings, optimizer=optimizer, scheduler=scheduler and scheduler(optimizer), **parts
    )
    return [line["lr"]["group_0"] for line in trainer.fit() if "lr" in line], model.weight.item()


def test_a_short_batch_counts_for_less_and_an_optimizer_keeps_its_rate():
    batches = DataLoader(torch.tensor([[1.0], [2], [3], [10], [5]]), batch_size=3)
    assert own(batches) == ([1, 1], -(2 + 7.5))
    assert own(batches, {"gradient_accumulation_steps": 2}) == ([1], pytest.approx(-21 / 5))


def test_a_named_schedule_drives_an_own_optimizer():
    assert own(options={"lr_scheduler_type": "linear", "num_train_epochs": 2})[0] == [1, 0.75, 0.5, 0.25]


def test_a_shuffled_loader_depends_on_the_seed_alone():
    class Shuffled:
        def __iter__(self):
            return iter(DataLoader(random.sample(range(12), 12), batch_size=2, shuffle=True))

    def order(seed):
        seen = []
        own(
            Shuffled(),
            {"seed": seed, "num_train_epochs": 2},
            loss=lambda m, b: seen.extend(b.tolist()) or m.weight.sum(),
        )
        return seen

    first = order(1)
    assert sorted(first[:12]) == sorted(first[12:]) == list(range(12)) and first[:12] != first[12:]
    assert first == order(1) != order(2)


def test_a_stream_of_rows_may_have_no_end():
    class Endless:
        def __iter__(self):
            return itertools.count(1.0)

    lines, weight = train(Endless(), global_batch_size=2, max_steps=3, swa_start=2)
    assert weight == -((1.5 + 3.5) + (1.5 + 3.5 + 5.5)) / 2
    assert lines[-2]["epoch"] == 0


def plateau(optimizer):
    return lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)


def test_plateau_on_each_kind_of_metric():
    three = {"num_train_epochs": 3}
    rising = [-torch.ones(1, 1)]  # training lowers the weight, which raises this loss
    assert own(None, three, None, plateau, scheduler_interval="epoch", eval_rows=rising)[0] == [1, 1, 1, 1, 0.5, 0.5]
    often = three | {"eval_steps": 1}
    assert own(None, often, None, plateau, scheduler_interval="step", eval_rows=rising)[0][:4] == [1, 1, 0.5, 0.25]
    rarely = three | {"eval_steps": 100}
    assert own(None, rarely, None, plateau, scheduler_interval="epoch", eval_rows=rising)[0][-1] == 0.5
    assert own(None, three, None, plateau, scheduler_interval="step", monitor="loss")[0] == [1] * 6
    level = own(
        None, three, None, plateau, scheduler_interval="step", monitor="loss", loss=lambda m, _: m.weight.sum() * 0 + 1
    )
    assert level[0][:4] == [1, 1, 0.5, 0.25]
    by_function = own(None, three, None, plateau, scheduler_interval="epoch", monitor=lambda model: -model.weight)
    assert by_function[0] == [1, 1, 1, 1, 0.5, 0.5]


def test_the_named_plateau_schedule():
    settings = {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": "factor=0.5,patience=1,min_lr=0.3"}
    lines = train([1.0] * 7, eval_rows=[-1.0], eval_steps=1, **settings)[0]
    assert [line["lr"]["decay"] for line in lines if "lr" in line] == [1, 1, 1, 0.5, 0.5, 0.3, 0.3]
    with pytest.raises(UserError, match="no eval_rows"):
        train([1.0], **settings)


def step_lr(optimizer):
    return lr_scheduler.StepLR(optimizer, 1)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"data": iter([torch.ones(1, 1)])}, "read only once"),
        ({"data": mlp.TRAIN}, "Wrap it in a DataLoader"),
        ({"data": []}, "no rows"),
        ({"data": DataLoader(mlp.Stream([]))}, "gave nothing"),
        ({"data": [["text"]]}, "holds no tensor"),
        ({"loss": lambda model, batch: model(batch)}, "mean loss"),
        ({"loss": Linear(), "data": [1.0], "eval_rows": mlp.loader()}, "in one form"),
        ({"options": {"shuffle": True}}, "its own order"),
        ({"options": {"micro_batch_tokens": 5}}, "micro_batch_tokens"),
        ({"options": {"per_device_train_batch_size": 5}}, "The loader decides"),
        ({"options": {"learning_rate": 5}}, "learning_rate cannot be honoured"),
        ({"groups": []}, "not both"),
        ({"scheduler": step_lr}, "Say when StepLR is stepped"),
        ({"scheduler_interval": "step"}, "none is given"),
        ({"scheduler": step_lr, "scheduler_interval": "step", "monitor": "loss"}, "reads no metric"),
        ({"scheduler": step_lr, "scheduler_interval": "step", "options": {"warmup_steps": 1}}, "warmup_steps"),
        ({"scheduler": plateau, "scheduler_interval": "step"}, "no eval_rows"),
        ({"scheduler": plateau, "scheduler_interval": "step", "monitor": "accuracy"}, "a function of the model"),
        ({"scheduler": lambda _: step_lr(mlp.build()[1]), "scheduler_interval": "step"}, "its own optimizer"),
    ],
)
def test_refusals(parts, message):
    with pytest.raises(UserError, match=message):
        own(**parts)


def test_the_example_that_is_no_language_model():
    lines, accuracy = runpy.run_path(str(ROOT / "examples" / "spirals.py"))["main"]()
    assert lines[-1]["swa_snapshots"] == 6
    assert lines[-1]["eval_swa_loss"] < lines[0]["eval_loss"] / 4
    assert accuracy > 0.9


def fit_mlp(model=None, data=None, loss=mlp.squared_error, **options):
    settings = TrainOptions(**{"num_train_epochs": 5, "swa_epoch_start": 2} | options)
    return Trainer(model or mlp.build()[0], loss, data or mlp.loader(), settings).fit()


class Sharded(mlp.Stream):
    def __len__(self):
        return 10

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return (self._rows[index] for index in (range(worker.id, 10, 2) if worker else range(20)))


def test_a_loaders_length_is_not_trusted():
    lines = fit_mlp(data=torch.utils.data.DataLoader(Sharded(mlp.TRAIN), batch_size=4, num_workers=2))
    assert (lines[-1]["step"], lines[-1]["swa_snapshots"]) == (20, 4)
    with pytest.raises(UserError, match="should give 3 in each epoch, and gives more"):
        fit_mlp(data=torch.utils.data.DataLoader(Sharded(mlp.TRAIN), batch_size=4))


def test_batch_norm_frozen_the_usual_way_keeps_its_statistics():
    model = mlp.build(batch_norm=True)[0]
    model[1].requires_grad_(False).eval().running_mean.fill_(3)
    fit_mlp(model)
    assert model[1].running_mean.tolist() == [3] * 7


@pytest.mark.parametrize(
    ("start", "warning"), [(5, "swa_lrs has no effect"), (2, "snapshot 4, so the learning rate never reaches")]
)
def test_an_anneal_that_cannot_arrive_is_pointed_out(start, warning, capsys):
    fit_mlp(swa_epoch_start=start, swa_lrs=1e-5)
    assert warning in capsys.readouterr().err


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (peft.LoraConfig(r=1, target_modules=["0"], init_lora_weights="pissa"), "repeats the pissa initialisation"),
        (peft.LoHaConfig(r=1, target_modules=["0"]), "not for LOHA"),
        (peft.AdaLoraConfig(target_modules=["0"], total_step=25), "not for ADALORA"),
    ],
)
def test_adapters_without_an_exact_average_are_refused(config, cause):
    with pytest.raises(UserError, match=cause):
        fit_mlp(peft.get_peft_model(mlp.build()[0], config), swa_space="weights")


def test_complex_and_sparse_weights_are_refused():
    with pytest.raises(UserError, match="weight is complex"):
        fit_mlp(torch.nn.Linear(3, 1, dtype=torch.cfloat))
    with pytest.raises(UserError, match="sparse gradients"):
        fit_mlp(torch.nn.Embedding(3, 1, sparse=True))
