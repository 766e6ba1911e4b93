"""An adapter's dropout: the same masks however rows are packed, stock PEFT's arithmetic, and masks that are random."""

import copy
from functools import partial
from itertools import combinations

import numpy as np
import pytest
import torch
from like_stock import make_rows, on_our_path, rows_with_prefixes, stock_loss, tree_size, with_adapter
from runs import assert_same_run, run
from tiny import make_model
from torch import nn
from torch.utils.checkpoint import checkpoint

from shardtune.model.capabilities import capabilities_in_use
from shardtune.model.lora.dropout import KeyedDropout


def dropouts(model):
    return {name: module for name, module in model.named_modules() if name.endswith("lora_dropout.default")}


def masks_of(model, ids, seed):
    """Those of a row alone in stock PEFT's layers, seen from outside: by layer, 0 or 1 / (1 - p) [tokens, width]."""
    found = {}
    hooks = [
        module.register_forward_hook(
            lambda one, inputs, _, name=name: found.update({name: one.forward(torch.ones_like(inputs[0]))})
        )
        for name, module in dropouts(model).items()
    ]
    with KeyedDropout(model).in_step(seed), torch.no_grad():
        model(input_ids=torch.from_numpy(ids).long()[None])
    for hook in hooks:
        hook.remove()
    return found


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
@pytest.mark.parametrize("checkpoints", [False, True], ids=["kept", "recomputed"])
@pytest.mark.parametrize(
    ("family", "settings", "fast_path"),
    [
        ("llama", {}, True),
        ("llama", {}, False),
        ("llama", {"use_dora": True}, True),
        ("qwen3", {"target_modules": ["q_proj", "v_proj", "up_proj", "lm_head"], "rank_pattern": {"v_proj": 2}}, True),
        ("gpt2", {}, True),
        ("qwen3_5", {"target_modules": r".*language_model.*_proj\w*"}, True),
    ],
)
def test_stock_peft_agrees_when_it_is_given_the_same_masks(family, settings, fast_path, checkpoints):
    stock, rows = with_adapter(make_model(family), lora_dropout=0.3, **settings).train(), rows_with_prefixes()
    ours, objective = on_our_path(stock, fast_path=fast_path)
    if checkpoints:
        ours.activation_checkpointing_enable({"use_reentrant": False})
    with KeyedDropout(ours).in_step(7):
        loss = objective.loss(ours, rows) / objective.count(rows)
        loss.backward()

    expected, source = 0, copy.deepcopy(stock)
    for row in rows:
        for name, mask in masks_of(source, row.ids, 7).items():
            stock.get_submodule(name).forward = mask.mul
        before = {name: gradient.clone() for name, gradient in gradients(stock).items()}
        stock.zero_grad()
        share = row.trained.sum() / objective.count(rows)
        expected += share * stock_loss(stock, [row]).detach()
        for name, gradient in gradients(stock).items():
            gradient.mul_(share).add_(before.get(name, 0))
    torch.testing.assert_close(loss, expected, rtol=1e-6, atol=0)
    torch.testing.assert_close(gradients(ours), gradients(stock), rtol=1e-4, atol=1e-6)
    assert not fast_path or objective.computed_together(rows) < 1.1 * tree_size(rows)


def test_it_stays_in_the_fused_layers():
    ours, objective = on_our_path(with_adapter(make_model("llama"), lora_dropout=0.1))
    called = []
    for module in ours.modules():
        if isinstance(module, nn.Linear):
            module.register_forward_hook(lambda one, *_: called.append(one))
    objective.loss(ours, make_rows((23, 9)))
    assert called == [ours.get_output_embeddings()] and "shared_prefixes" in capabilities_in_use(ours)


@pytest.mark.parametrize("rate", [0.05, 0.5])
def test_masks_have_their_rate_and_are_independent_of_each_other(rate):
    model = with_adapter(make_model("llama", hidden_size=256), lora_dropout=rate, target_modules=["q_proj", "k_proj"])
    ids = np.full(400, 5, np.int32)  # the hardest case: only the position tells the tokens apart
    other = np.append(np.int32(6), ids[1:])
    drawn = [
        mask[0].eq(0).double().numpy()
        for row, seed in ((ids, 1), (ids, 2), (other, 1))
        for mask in masks_of(model.train(), row, seed).values()
    ]
    error = 4.5 / np.sqrt(drawn[0].size)  # standard deviations
    for mask in drawn:
        assert abs(mask.mean() - rate) < error * np.sqrt(rate * (1 - rate))
        for axis in (0, 1):  # each token and each channel drops a binomial number
            assert 0.7 < mask.sum(axis).var() / (mask.shape[axis] * rate * (1 - rate)) < 1.4
    shifted = [np.roll(drawn[0], 1, axis) for axis in (0, 1, (0, 1))]
    for first, second in combinations([*drawn, *shifted], 2):
        assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < error


def test_a_loss_that_repeats_a_pass_gets_two_draws_and_evaluation_none():
    ours, objective = on_our_path(with_adapter(make_model("llama"), lora_dropout=0.3))
    rows = make_rows((30, 9))
    with KeyedDropout(ours).in_step(1) as begin_micro_batch:
        first, second = objective.loss(ours, rows), objective.loss(ours, rows)
        begin_micro_batch()
        assert objective.loss(ours, rows) == first != second
    assert objective.loss(ours, rows) != objective.loss(ours, rows)  # outside a trainer, from torch's generator
    torch.testing.assert_close(objective.loss(ours.eval(), rows), objective.loss(ours, rows), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("recipe", "family"),
    [("sft", "llama"), ("dpo", "llama"), ("classify", "llama"), ("classify", "bert"), ("pretrain", "bert")],
)
def test_a_recipes_result_depends_on_neither_the_micro_batches_nor_the_path(
    saved, data_for, tmp_path, capsys, recipe, family
):
    def train(name, **options):
        common = {"optim": "sgd", "learning_rate": 0.3, "max_steps": 3, "global_batch_size": 4, "lora_dropout": 0.3}
        return run(**data_for(recipe), model_name_or_path=saved(family), output_dir=tmp_path / name, **common | options)

    usual = train("usual")
    assert_same_run(train("alone", micro_batch_tokens=1, gradient_checkpointing=True), usual, atol=1e-5)
    assert_same_run(train("plain", fast_path=False), usual, atol=1e-5)
    assert abs(train("none", lora_dropout=0).steps[-1]["grad_norm"] - usual.steps[-1]["grad_norm"]) > 1e-3
    assert "depends on the cluster" not in "".join(capsys.readouterr())


@pytest.mark.parametrize("around", ["the model", "each layer"])
def test_a_users_own_checkpointing_repeats_the_masks(around):
    def found(is_checkpointed):
        model, ids = with_adapter(make_model("llama"), lora_dropout=0.3).train(), torch.arange(60).view(2, 30)
        parts = [model] if around == "the model" else model.get_base_model().model.layers
        for part in parts if is_checkpointed else ():
            part.forward = partial(checkpoint, part.forward, use_reentrant=False)
        with KeyedDropout(model).in_step(3):
            sum(model(input_ids=ids, labels=ids, use_cache=False).loss for _ in range(2)).backward()
        return gradients(model)

    torch.testing.assert_close(found(True), found(False), atol=1e-7, rtol=0)


def test_a_loss_can_generate_from_padded_rows():
    model, ids = with_adapter(make_model("gpt2"), lora_dropout=0.1).eval(), torch.arange(24).view(2, 12)
    settings = {"attention_mask": (ids > 6).long(), "max_new_tokens": 3, "pad_token_id": 0}
    settings |= {"input_ids": ids, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(**settings).logits
    with KeyedDropout(model).in_step(3):
        torch.testing.assert_close(model.generate(**settings).logits, expected, atol=0, rtol=0)
