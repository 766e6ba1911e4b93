"""The real recipe, with a user's own term in the loss."""

from unittest import mock

import libraries  # noqa: F401
import torch
from runs import sft

from shardtune.objectives.causal_lm import CausalLM


def with_a_term(**options):
    """The loss has a term for each row that depends on the weights directly."""

    def loss(objective, model, rows, stock=CausalLM.loss):
        tokens = torch.from_numpy(rows[0].ids[:3]).long()
        extra = model(input_ids=tokens[None]).logits.square().mean()
        return stock(objective, model, rows) + len(rows) * extra

    with mock.patch.object(CausalLM, "loss", loss):
        sft(**options)


def with_a_hook(**options):
    """The loss has a term on a layer's activations."""

    def loss(objective, model, rows, stock=CausalLM.loss):
        seen = []
        with model.get_input_embeddings().register_forward_hook(lambda *call: seen.append(call[-1])):
            return stock(objective, model, rows) + seen[0].square().sum()

    with mock.patch.object(CausalLM, "loss", loss):
        sft(**options)
