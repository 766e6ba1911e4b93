"""Random prefix trees against stock PEFT on each row alone: the loss and every gradient."""

import copy
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from like_stock import CPU, assert_like_stock, make_rows, on_our_path, rows_with_prefixes, tree_size, with_adapter
from tiny import make_model
from torch.nn import functional
from transformers import AutoModelForSequenceClassification

from shardtune.data.records import Place
from shardtune.data.table import Example
from shardtune.model.fast import attention
from shardtune.objectives.causal_lm import CausalLM
from shardtune.objectives.classification import Classification
from shardtune.objectives.preference import Preference

PLACE = Place("rows", 1, 1)


@st.composite
def trees(draw):
    """Each row continues any part of an earlier one, perhaps with nothing. Rows train different tokens."""
    random, rows = np.random.RandomState(draw(st.integers(0, 99))), [np.empty(0, np.int32)]
    for _ in range(draw(st.integers(3, 9))):
        start = rows[-1 - draw(st.integers(0, len(rows) - 1))]
        start = start[: len(start) - draw(st.sampled_from([5, 0, 1, 17, 40])) % (len(start) + 1)]
        own = max(draw(st.sampled_from([30, 0, 1, 9, 70])), 2 - len(start))
        rows.append(np.append(start, random.randint(256, size=own)).astype(np.int32))
    masks = [np.concatenate([[False], random.rand(len(row) - 2) < 0.6, [True]]) for row in rows[1:]]
    return [Example(row, mask, PLACE) for row, mask in zip(rows[1:], masks, strict=True)]


@cache
def adapted(family):
    return with_adapter(make_model(family), target_modules=r".*\.(q|v|in|up)_proj\w*")


def count_tokens(model):
    seen = []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].numel()))
    return seen


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "llama4", "qwen3_5", "lfm2", "nemotron_h"])
@settings(max_examples=8)
@given(rows=trees())
def test_any_tree(family, rows):
    model = copy.deepcopy(adapted(family))
    seen = count_tokens(model)
    objective = assert_like_stock(model, rows)
    assert tree_size(rows) <= seen[0] == objective.computed_together(rows) <= 1.1 * tree_size(rows)


@pytest.mark.parametrize("family", ["llama", "mistral"])
@settings(max_examples=6)
@given(rows=trees(), budget=st.sampled_from([10_000, 120]))
def test_any_tree_in_masked_calls_with_checkpointing_and_in_several_micro_batches(family, rows, budget):
    model = copy.deepcopy(adapted(family))
    model.activation_checkpointing_enable({"use_reentrant": False})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "can_flash", lambda *_: False)
        patch.setattr(attention, "_CPU_BLOCK", 50)
        assert_like_stock(model, rows, budget=budget)


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


def test_pairs_share_a_system_prompt_and_each_pair_its_own_prompt():
    system, *parts = (row.ids for row in make_rows((30, *[20] * 9)))
    sides = [np.concatenate([system, parts[3 * pair], parts[3 * pair + side]]) for pair in range(3) for side in (1, 2)]
    trained = np.tile(np.arange(70) >= 50, 2)
    pairs = [Example(np.concatenate(sides[n : n + 2]), trained, PLACE, split=70) for n in (0, 2, 4)]
    stock = copy.deepcopy(adapted("llama"))
    ours, _ = on_our_path(stock)
    objective, seen = Preference(ours, CPU, 0.1), count_tokens(ours)
    objective.loss(ours, pairs)[0].backward()

    ids = torch.from_numpy(np.stack(sides)).long()
    logps = -functional.cross_entropy(stock(ids).logits[:, 49:-1].mT, ids[:, 50:], reduction="none").sum(1)
    (-functional.logsigmoid(0.1 * (logps[::2] - logps[1::2])).sum()).backward()
    torch.testing.assert_close(gradients(ours), gradients(stock), rtol=1e-4, atol=1e-6)
    assert seen == [30 + 9 * 20] == [objective.computed_together(pairs)]


@settings(max_examples=4)
@given(rows=trees())
def test_a_classifier_reads_each_rows_end_in_the_tree(rows):
    stock = AutoModelForSequenceClassification.from_config(make_model("llama").config, attn_implementation="eager")
    ours = copy.deepcopy(stock)
    objective, seen = Classification(ours, CPU, {"None": 1}), count_tokens(ours)
    objective.loss(ours, rows)[0].backward()
    logits = torch.cat([stock(torch.from_numpy(row.ids).long()[None]).logits for row in rows])
    functional.cross_entropy(logits, torch.ones(len(rows), dtype=torch.long), reduction="sum").backward()
    torch.testing.assert_close(gradients(ours), gradients(stock), rtol=1e-4, atol=1e-5)
    assert seen[0] <= 1.1 * tree_size(rows)


@pytest.mark.parametrize("saved", [None, ["lm_head"]], ids=["frozen head", "trained head"])
def test_a_shared_prediction_is_computed_once_and_counts_for_each_row(saved):
    model, (row, other) = with_adapter(make_model("phi"), modules_to_save=saved), make_rows((30, 20))
    assert_like_stock(copy.deepcopy(model), [row, row, other, row])
    ours, objective = on_our_path(model)
    seen = []
    ours.get_output_embeddings().register_forward_hook(lambda _, inputs, __: seen.append(len(inputs[0])))
    objective.loss(ours, [row, row, other, row])
    assert seen == [objective.count([row, other])]


def test_a_subclass_decides_what_is_shared():
    class Alone(CausalLM):
        def shared_prefixes(self, rows):
            return []

    model, rows, computed = make_model("llama"), rows_with_prefixes(), []
    objective = Alone(model, CPU)
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: computed.append(inputs[0].numel()))
    objective.loss(model, rows)
    assert computed == [sum(len(row.ids) for row in rows)] == [objective.computed_together(rows)]
