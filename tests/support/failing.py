"""The real recipe, with a fault put into the forward or backward pass of the rows that hold a `~`."""

import os
from contextlib import contextmanager
from unittest import mock

import libraries  # noqa: F401
import torch
from runs import run
from tiny import ROWS, make_tokenizer

from shardtune.averaging.weight_average import WeightAverage
from shardtune.objectives.causal_lm import CausalLM

(MARK,) = make_tokenizer().encode("~")
PAIRS = [(f"{question} {number}", answer) for number, (question, answer) in enumerate(ROWS * 12)][:80]


def out_of_memory(*_):
    torch.empty(2**50)


def crash(*_):
    raise KeyError("a bug")


@contextmanager
def failing(how, where="forward"):
    """`how` is called between the model's two layers, so that the other ranks are in the middle of their pass."""
    loss, put_in, on_trial = CausalLM.loss, WeightAverage._put_in, []

    def between_layers(_, arguments, output):
        hidden = output[0] if isinstance(output, tuple) else output
        if where == "forward":
            how()
        elif where == "average":
            if on_trial:
                how()
        elif hidden.requires_grad:
            hidden.register_hook(how)

    def faulty(objective, model, rows):
        if not any(MARK in row.ids for row in rows):
            return loss(objective, model, rows)
        if how == "nan":
            return loss(objective, model, rows) * torch.nan
        if how == "inf":  # its gradient is finite
            return loss(objective, model, rows) + torch.inf
        first = next(module for name, module in model.named_modules() if name.endswith("layers.0"))
        with first.register_forward_hook(between_layers):
            return loss(objective, model, rows)

    trying = mock.patch.object(WeightAverage, "_put_in", lambda average: (on_trial.append(1), put_in(average))[1])
    with mock.patch.object(CausalLM, "loss", faulty), trying:
        yield


def recipe(fault="nan", where="forward", rank=None, **options):
    how = globals().get(fault, fault) if rank in (None, int(os.environ.get("RANK", 0))) else lambda *_: None
    with failing(how, where):
        try:
            run(**options)
        except KeyError as error:
            return {"crash": [str(error), *error.__notes__]}


if __name__ == "__main__":
    from rank_cases import main

    main(globals())
