"""The fast path against stock Transformers and PEFT with eager attention: the loss and every gradient."""

import copy

import numpy as np
import pytest
import torch
from like_stock import CPU, assert_like_stock, make_rows, on_our_path, rows_with_prefixes, tree_size, with_adapter
from tiny import CURRENT, FAMILIES, make_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shardtune.errors import UserError
from shardtune.model.fast.chunked_loss import CHUNK
from shardtune.model.lora.layers import use_fused_layers
from shardtune.objectives.causal_lm import causal_lm


@pytest.mark.parametrize(
    ("family", "saved"), [("llama", "self_attn"), ("phi3", "self_attn"), ("gpt2", "attn"), ("gemma3", "layers.1")]
)
def test_attention_that_is_trained_whole(family, saved):
    targets = r".*(language_model|transformer|^model)\.\w+\.0\.mlp\.(down_proj|c_fc)"
    model = with_adapter(make_model(family), target_modules=targets, modules_to_save=[saved])
    assert assert_like_stock(model, make_rows()).is_fast


@pytest.mark.parametrize("family", FAMILIES | CURRENT)
def test_all_weights(family):
    assert assert_like_stock(make_model(family), make_rows()).is_fast


@pytest.mark.parametrize("family", FAMILIES)
def test_adapter(family):
    dora = "moe" not in family and family != "mixtral"  # PEFT has no DoRA for stacked experts
    assert_like_stock(with_adapter(make_model(family), use_dora=dora), make_rows())


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
@pytest.mark.parametrize("family", ["llama", "phi", "gemma2"])
@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True},
        {"modules_to_save": ["lm_head", "embed_tokens"]},
        {"target_modules": ["q_proj", "lm_head", "embed_tokens"]},
        {"target_modules": ["q_proj", "lm_head", "embed_tokens"], "use_dora": True},
    ],
    ids=["rslora", "saved head", "lora head", "dora head"],
)
def test_heads(family, settings):
    assert_like_stock(with_adapter(make_model(family), **settings), make_rows())


@pytest.mark.parametrize("use_dora", [False, True])
def test_dropout_is_pefts(use_dora):
    theirs = with_adapter(make_model("qwen2"), lora_dropout=0.3, use_dora=use_dora).train()
    ours = copy.deepcopy(theirs)
    use_fused_layers(ours, None)
    ids = torch.arange(20)[None]
    logits = []
    for model, seed in ((ours, 0), (theirs, 0), (theirs, 1)):
        torch.manual_seed(seed)
        logits.append(model(ids).logits)
    torch.testing.assert_close(logits[0], logits[1])
    assert not torch.allclose(logits[1], logits[2], atol=1e-2)


def tokens_computed(model, rows):
    seen = []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].numel()))
    assert_like_stock(model, rows)
    return seen[0]


@pytest.mark.parametrize("family", FAMILIES | CURRENT)
def test_shared_prefixes(family):
    rows = rows_with_prefixes()
    # The second prefix ends 6 tokens before two of its rows part, which is too few for a branch.
    assert tokens_computed(make_model(family), rows) == tree_size(rows) + 6


@pytest.mark.parametrize("budget", [100, 10_000])
def test_shared_prefixes_with_dora_checkpointing_and_a_window_that_reaches_into_them(budget):
    model = with_adapter(make_model("gemma2", sliding_window=50), use_dora=True)
    model.activation_checkpointing_enable({"use_reentrant": False})
    assert_like_stock(model, rows_with_prefixes(), budget=budget)


def test_no_prefix_is_shared_under_a_models_dropout_or_beyond_longropes_context():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4, "rope_theta": 1e4}
    model = make_model("phi3", rope_parameters=rope, original_max_position_embeddings=64, max_position_embeddings=256)
    assert_like_stock(model, rows := rows_with_prefixes())
    assert causal_lm(make_model("llama", attention_dropout=0.1), CPU).shared_prefixes(rows) == []


def test_gradient_checkpointing():
    model = with_adapter(make_model("gemma2"), use_dora=True)
    model.activation_checkpointing_enable({"use_reentrant": False})
    assert_like_stock(model, make_rows())


@pytest.mark.parametrize("fast_path", [True, False])
def test_longrope_does_not_depend_on_neighbours(fast_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4, "rope_theta": 1e4}
    model = make_model("phi3", rope_parameters=rope, original_max_position_embeddings=16, max_position_embeddings=64)
    assert_like_stock(model, make_rows((30, 16, 9, 17)), fast_path)


def test_a_recurrent_model_is_padded_and_says_so(capsys):
    objective = assert_like_stock(make_model("mamba", state_size=4), make_rows((23, 2, 9)))
    assert not objective.is_fast
    assert capsys.readouterr().out.count("Fast path: chunked_loss. Off for this model: packing") == 1


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
def test_plain_path(family):
    assert_like_stock(make_model(family), make_rows((23, 2, 9, 4)), fast_path=False, budget=50)


class Shapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.seen.update(tuple(leaf.shape) for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
        return result


def test_no_whole_logits_and_no_attention_across_rows():
    model, rows = with_adapter(make_model("llama", vocab_size=1009)), make_rows((400, 300, 350))
    use_fused_layers(model, None)
    objective = causal_lm(model, CPU)
    with Shapes() as shapes:
        objective.loss(model, rows).backward()
    assert objective.count(rows) > 2 * CHUNK
    assert max(np.prod(shape) // 1009 for shape in shapes.seen if 1009 in shape) == CHUNK
    assert all(shape.count(1050) < 2 for shape in shapes.seen)


def test_a_penalty_on_the_weights_belongs_outside_reduce():
    model, objective = on_our_path(with_adapter(make_model("llama")))
    weight = next(parameter for parameter in model.parameters() if parameter.requires_grad)
    with pytest.raises(UserError, match="other than through the token losses"):
        objective.reduce_token_losses(model, make_rows(), lambda losses: torch.cat(losses).sum() + weight.norm())


def test_a_users_loss_is_not_taken_to_run_the_same_modules_for_any_rows():
    class Twice(causal_lm):
        def loss(self, model, rows):
            return sum(causal_lm.loss(self, model, [row]) for row in rows)

    model = make_model("llama")
    assert causal_lm(model, CPU).runs_same_modules() and not Twice(model, CPU).runs_same_modules()
