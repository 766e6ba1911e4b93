"""Comparing an objective with stock Transformers and PEFT under eager attention: the loss and every gradient."""

import copy

import numpy as np
import torch
from peft import LoraConfig, get_peft_model

from shardtune.data.records import Place
from shardtune.data.table import Example
from shardtune.model.fast.chunked_loss import CHUNK
from shardtune.model.lora.layers import use_fused_layers
from shardtune.objectives.causal_lm import causal_lm
from shardtune.packing.plan import plan_step

CPU = torch.device("cpu")


def make_rows(lengths=(23, 2, 9, 4, 2 * CHUNK)):
    random = np.random.RandomState(0)
    rows = []
    for number, length in enumerate(lengths, 1):
        trained = random.rand(length) < 0.6
        trained[0], trained[-1] = False, True
        rows.append(Example(random.randint(0, 256, length).astype(np.int32), trained, Place("rows", number, number)))
    return rows


def with_adapter(model, **settings):
    torch.manual_seed(1)
    conv = model.config.model_type == "gpt2"
    settings = {"target_modules": "all-linear", "init_lora_weights": False, "fan_in_fan_out": conv} | settings
    model = get_peft_model(model, LoraConfig(r=4, lora_alpha=6, **settings))
    for name, parameter in model.named_parameters():
        if "magnitude" in name:
            parameter.data *= 1 + 0.2 * torch.rand_like(parameter)
    return model


def on_our_path(model, device=CPU, fast_path=True):
    ours = copy.deepcopy(model.train()).to(device)
    use_fused_layers(ours, None)
    return ours, causal_lm(ours, device, fast_path)


def stock_loss(model, rows):
    """The mean over trained tokens, with its gradient left in the model."""
    total, count = 0, sum(row.trained.sum() for row in rows)
    for row in rows:
        ids = torch.from_numpy(row.ids).long()[None].to(model.device)
        labels = ids.masked_fill(~torch.from_numpy(row.trained).to(model.device), -100)
        total += model(input_ids=ids, labels=labels, use_cache=False).loss * row.trained.sum() / count
    total.backward()
    return total


def assert_like_stock(model, rows, fast_path=True, budget=10_000, device=CPU):
    ours, objective = on_our_path(model, device, fast_path)
    batches = plan_step(
        [len(row.ids) for row in rows], 1, budget, objective.footprint, objective.shared_prefixes(rows)
    )[0]
    loss = sum(objective.loss(ours, [rows[index] for index in batch]) for batch in batches) / objective.count(rows)
    loss.backward()
    expected = stock_loss(model.to(device), rows)

    torch.testing.assert_close(loss, expected, rtol=1e-6, atol=0)
    gradients = [{name: p.grad for name, p in m.named_parameters() if p.grad is not None} for m in (ours, model)]
    assert max(gradient.abs().max() for gradient in gradients[1].values()) > 1e-3
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-6)
    return objective


def rows_with_prefixes():
    """Two trees with trained tokens in their prefixes, a copy, rows that others extend, and a lone row."""
    first, second, *rows = make_rows((40, 17, 45, 130, 140, 41, 30, 25, 9))
    for row, start in zip(rows, [first] * 4 + [second] * 2, strict=False):
        row.ids[: len(start.ids)] = start.ids
    return [*rows, first, rows[0], Example(rows[1].ids[:90], rows[2].trained[:90], first.place)]


def tree_size(rows):
    """How many different histories their tokens have."""
    return len({row.ids[:end].tobytes() for row in rows for end in range(1, len(row.ids) + 1)})
