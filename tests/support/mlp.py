"""A small MLP trained twice: through the Python API, and by a plain loop over `torch.optim.swa_utils`."""

import torch
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler, swa_utils
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import shardtune

_INPUTS = torch.randn(27, 3, generator=torch.Generator().manual_seed(1)) * 2 + 1
_TARGETS = _INPUTS.sin().sum(1, keepdim=True)
TRAIN, HELD_OUT = TensorDataset(_INPUTS[:20], _TARGETS[:20]), TensorDataset(_INPUTS[20:], _TARGETS[20:])
EPOCHS, SWA_LR, ANNEAL = 5, 0.01, 3


class Stream(IterableDataset):
    def __init__(self, rows):
        self._rows = rows

    def __iter__(self):
        return (self._rows[index] for index in range(len(self._rows)))


def loader(rows=TRAIN, iterable=False):
    """Five batches of TRAIN."""
    return DataLoader(Stream(rows) if iterable else rows, batch_size=4)


def squared_error(model, batch):
    return functional.mse_loss(model(batch[0]), batch[1])


def build(batch_norm=False, interval="epoch"):
    torch.manual_seed(0)
    norm = nn.BatchNorm1d(7, momentum=0.3) if batch_norm else nn.Identity()
    model = nn.Sequential(nn.Linear(3, 7), norm, nn.Tanh(), nn.Linear(7, 1))
    groups = [{"params": model[:2].parameters(), "lr": 0.1}, {"params": []}, {"params": model[3].parameters()}]
    optimizer = torch.optim.SGD(groups, lr=0.05, momentum=0.5)
    if interval == "plateau":  # only a fall of 30% counts as one
        return model, optimizer, lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.3)
    return model, optimizer, lr_scheduler.ExponentialLR(optimizer, 0.8 if interval == "epoch" else 0.95)


def held_out_loss(model):
    with torch.no_grad():
        return squared_error(model.eval(), HELD_OUT.tensors).item()


def by_torch(batch_norm=False, interval="epoch", start=2, every=None, strategy="cos", decay=None, anneal=ANNEAL):
    """Accumulates 2 of 5 batches. `start` is an epoch, or with `every` a step. Without `anneal` the schedule stays."""
    model, optimizer, scheduler = build(batch_norm, interval)
    average = swa_utils.AveragedModel(model, multi_avg_fn=decay and swa_utils.get_ema_multi_avg_fn(decay))
    batches, rates, step, swalr = list(loader()), [], 0, None
    for epoch in range(1, EPOCHS + 1):
        for together in (batches[:2], batches[2:4], batches[4:]):
            step, ends_epoch = step + 1, len(together) == 1
            averaging = (step if every else epoch) >= start
            if averaging and anneal is not None and not swalr:
                swalr = swa_utils.SWALR(optimizer, SWA_LR, anneal, strategy)
            rates.append([optimizer.param_groups[index]["lr"] for index in (0, 2)])
            for batch in together:
                (squared_error(model.train(), batch) / len(together)).backward()
            optimizer.step()
            optimizer.zero_grad()
            if not swalr and interval == "plateau" and ends_epoch:
                scheduler.step(held_out_loss(model))
            elif not swalr and (interval == "step" or (interval == "epoch" and ends_epoch)):
                scheduler.step()
            if averaging and ((step - start) % every == 0 or step == 3 * EPOCHS if every else ends_epoch):
                average.update_parameters(model)
                if swalr:
                    swalr.step()
    swa_utils.update_bn(loader(), average)
    return {
        "state": {name: tensor.tolist() for name, tensor in average.module.state_dict().items()},
        "rates": rates,
        "snapshots": int(average.n_averaged),
        "eval_swa_loss": held_out_loss(average),
    }


def by_shardtune(
    batch_norm=False,
    interval="epoch",
    start=2,
    every=None,
    strategy="cos",
    decay=None,
    anneal=ANNEAL,
    iterable=False,
    evaluate=False,
    **options,
):
    model, optimizer, scheduler = build(batch_norm, interval)
    options |= {"swa_start": start, "swa_every": every} if every else {"swa_epoch_start": start}
    if anneal is not None:
        options |= {"swa_lrs": SWA_LR, "swa_anneal": anneal, "swa_anneal_strategy": strategy}
    if "global_batch_size" not in options:
        options["gradient_accumulation_steps"] = 2
    backward_passes = []

    def loss(model, batch):
        value = squared_error(model, batch)
        if value.requires_grad:
            value.register_hook(lambda gradient: backward_passes.append(gradient.item()))
        return value

    trainer = shardtune.Trainer(
        model,
        loss,
        loader(iterable=iterable),
        shardtune.TrainOptions(num_train_epochs=EPOCHS, max_grad_norm=0, swa_decay=decay, **options),
        eval_rows=loader(HELD_OUT, iterable) if evaluate or interval == "plateau" else (),
        optimizer=optimizer,
        scheduler=scheduler,
        scheduler_interval="step" if interval == "step" else "epoch",
    )
    moves = []
    lines = trainer.fit(before_averaging=lambda: moves.append(trainer.weights()))
    state = trainer.weights() | dict(model.named_buffers())
    return {
        "state": {name: tensor.tolist() for name, tensor in state.items()},
        "rates": [list(line["lr"].values()) for line in lines if "lr" in line],
        "snapshots": lines[-1]["swa_snapshots"],
        "eval_swa_loss": lines[-1].get("eval_swa_loss"),
        "backward_passes": len(backward_passes),
        "moves": len(moves),
        "momentum": getattr(model[1], "momentum", None),
    }


def assert_same(ours, expected):
    for key in ("state", "rates", "snapshots"):
        torch.testing.assert_close(ours[key], expected[key], atol=1e-6, rtol=1e-6)
    if ours["eval_swa_loss"] is not None:
        torch.testing.assert_close(ours["eval_swa_loss"], expected["eval_swa_loss"], atol=0, rtol=1e-5)
