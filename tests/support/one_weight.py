"""A model of one weight, whose training can be followed by hand."""

import torch
from torch import nn

from shardtune import Objective, Trainer, TrainOptions


class Linear(Objective):
    """The loss is weight x row, so the gradient is the mean of the step's rows."""

    def loss(self, model, rows):
        return model(torch.tensor(rows, dtype=torch.float32)[:, None]).float().sum()


def train(rows, groups=None, eval_rows=(), **options):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    defaults = {"optim": "sgd", "learning_rate": 1, "weight_decay": 0, "max_grad_norm": 0, "shuffle": False}
    settings = TrainOptions(**defaults | {"lr_scheduler_type": "constant", "global_batch_size": 1} | options)
    trainer = Trainer(model, Linear(), rows, settings, groups=groups and groups(model), eval_rows=eval_rows)
    return trainer.fit(), model.weight.item()
