"""Models whose rows choose their modules, a plain loop for them, and the cases that each rank runs."""

import json
import os
import tempfile
from unittest import mock

import libraries  # noqa: F401
import signatures
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardtune
from shardtune.distributed.gradient_order import GradientOrder


class Chosen(shardtune.Objective):
    def loss(self, model, rows):
        return sum(model[expert](torch.tensor(inputs)).sum() for expert, inputs in rows)


def two_experts(zero_stage, order=(0, 1)):
    model = nn.ModuleList(nn.Linear(2, 1, bias=False) for _ in range(2))
    for expert in model:
        nn.init.zeros_(expert.weight)
    rows = [[(0, [1.0, 2.0]), (1, [10.0, 20.0])][number] for number in order]
    settings = {"optim": "sgd", "learning_rate": 1, "max_grad_norm": 0, "weight_decay": 0, "shuffle": False}
    options = shardtune.TrainOptions(**settings, lr_scheduler_type="constant", zero_stage=zero_stage)
    with signatures.in_step() as compared:
        trainer = shardtune.Trainer(model, Chosen(), rows, options)
        trainer.fit()
    return {"weights": [trainer._backend.whole(expert.weight).tolist() for expert in model], "compared": compared()}


class Layer(nn.Module):
    """Experts of different sizes. The last is frozen, and the one before it is never chosen."""

    def __init__(self):
        super().__init__()
        self.norm, self.gate = nn.LayerNorm(6), nn.Linear(6, 1)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(6, width), nn.Tanh(), nn.Linear(width, 6)) for width in (3, 5, 5, 7, 2)
        )
        self.experts[-1].requires_grad_(False)
        self.activations = nn.ModuleList([nn.Tanh(), nn.Sigmoid()])

    def forward(self, hidden, route):
        for expert in route:
            hidden = hidden + self.experts[expert](self.norm(hidden)) * self.gate(hidden).sigmoid()
        return self.activations[len(route) % 2](hidden)


class Routed(nn.Module):
    def __init__(self, checkpoints=None):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.layers, self.heads = nn.Linear(4, 6), nn.ModuleList([Layer(), Layer()]), nn.ModuleDict()
        self.heads.update({"called": nn.Linear(6, 1), "read": nn.Linear(6, 3)})
        self.checkpoints = checkpoints

    def forward(self, inputs, routes, head):
        if head is None:  # no weight at all
            return inputs.sum()
        hidden = self.first(inputs)
        for layer, route in zip(self.layers, routes, strict=False):
            if self.checkpoints is None:
                hidden = layer(hidden, route)
            else:
                hidden = checkpoint(layer, hidden, route, use_reentrant=self.checkpoints)
        # Reading a child's weight, without calling the child, makes ZeRO-3 gather it in another way.
        return (self.heads[head](hidden) if head == "called" else hidden @ self.heads[head].weight.T).square().sum()


# At first all rows go alike, so that ZeRO-3 has a trace to prefetch by when they part.
_ALIKE = [([[0], [1]], "called")] * 18
_APART = [
    ([[0], [1]], "called"),
    ([[1], [2]], "read"),
    ([[2, 0, 1], []], "called"),
    ([[0, 1, 2], [4]], "called"),
    ([], None),
    ([[4, 4]], "read"),
    ([[], [1, 1, 0]], "called"),
    ([[2], [2]], "read"),
    ([], None),
    ([[1], [0]], "called"),
]


def routed_rows():
    inputs = torch.randn(len(_ALIKE) + 2 * len(_APART) - 1, 1, 4, generator=torch.Generator().manual_seed(1))
    return [(own, *way) for own, way in zip(inputs, [*_ALIKE, *_APART, *_APART[::-1]], strict=False)]


class Routes(shardtune.Objective):
    def loss(self, model, rows):
        return sum(model(*row) for row in rows)


def plain_loop():
    model, rows = Routed(), routed_rows()
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    optimizer = torch.optim.SGD(trained.values(), lr=0.05)
    for start in range(0, len(rows), 6):
        batch = rows[start : start + 6]
        optimizer.zero_grad()
        (sum(model(*row) for row in batch) / len(batch)).backward()
        nn.utils.clip_grad_norm_(trained.values(), 2.0)
        optimizer.step()
    with torch.no_grad():
        loss = sum(model(*row) for row in rows[-7:]).item() / 7
    return {name: weight.detach() for name, weight in trained.items()}, loss


def assert_like_the_plain_loop(ranks):
    weights, loss = plain_loop()
    found = {key: torch.tensor(value) for key, value in ranks[0]["weights"].items()}
    torch.testing.assert_close(found, weights, atol=1e-6, rtol=0)
    torch.testing.assert_close([rank["loss"] for rank in ranks], [loss] * len(ranks), atol=0, rtol=1e-5)


def routed(zero, checkpoints=None, micro_batch_tokens=1):
    rows = routed_rows()
    with tempfile.NamedTemporaryFile("w") as config:
        json.dump({"zero_optimization": zero}, config)
        config.flush()
        settings = {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 2, "weight_decay": 0, "shuffle": False}
        settings |= {"global_batch_size": 6, "micro_batch_tokens": micro_batch_tokens, "eval_steps": 5}
        options = shardtune.TrainOptions(**settings, lr_scheduler_type="constant", deepspeed=config.name)
        trainer = shardtune.Trainer(Routed(checkpoints), Routes(), rows, options, eval_rows=rows[-7:])
    loss = trainer.fit()[-1]["eval_loss"]
    return {"weights": {name: weight.tolist() for name, weight in trainer.weights().items()}, "loss": loss}


def most_waiting(zero_stage):
    """The most whole gradients that exist at once, while the last of ten layers is skipped."""
    model, most = nn.ModuleList(nn.Linear(8, 8, bias=False) for _ in range(10)), [0]

    class AllButTheLast(shardtune.Objective):
        def loss(self, model, rows):
            hidden = torch.ones(8)
            for layer in model[:-1]:
                hidden = layer(hidden)
            return hidden.sum()

    def count(parameter):
        most.append(trainer._backend._gradients._positions[parameter] + 1 - trainer._backend._gradients._reduced)

    trainer = shardtune.Trainer(model, AllButTheLast(), [0, 1], shardtune.TrainOptions(zero_stage=zero_stage))
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(count)
    trainer.fit()
    return max(most)


def detached(zero_stage):
    class Detached(shardtune.Objective):
        def loss(self, model, rows):
            return model(torch.ones(1)).detach().sum()

    shardtune.Trainer(nn.Linear(1, 1), Detached(), [0], shardtune.TrainOptions(zero_stage=zero_stage)).fit()


def twice():
    class Twice(shardtune.Objective):
        def loss(self, model, rows):
            hidden = checkpoint(model, torch.ones(1, requires_grad=True), use_reentrant=True)
            return checkpoint(model, hidden, use_reentrant=True).sum()

    shardtune.Trainer(nn.Linear(1, 1), Twice(), [0], shardtune.TrainOptions(zero_stage=2)).fit()


def without_the_fix(zero_stage):
    """Gradients are reduced as they arrive, and ZeRO-3 gathers as modules are called."""

    def arrive(order, parameter):
        order._reduce(parameter)

    with (
        signatures.in_step(),
        mock.patch.object(GradientOrder, "_arrive", arrive),
        mock.patch.object(GradientOrder, "reduce_up_to", lambda *_: None),
        mock.patch.object(Routes, "runs_same_modules", lambda _: True),
    ):
        row = torch.ones(1, 4), [[3 * (os.environ["RANK"] == "1")]], "called"
        options = shardtune.TrainOptions(zero_stage=zero_stage)
        try:
            shardtune.Trainer(Routed(), Routes(), [row, row], options).fit()
        except signatures.CollectivesDiffer as error:
            return str(error)


if __name__ == "__main__":
    from rank_cases import main

    main(globals())
