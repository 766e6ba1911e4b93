"""The MLP in tiles of tokens, and checkpointed activations on the host."""

import pytest
from allocations import bytes_held
from like_stock import assert_like_stock, make_rows, on_our_path, rows_with_prefixes, with_adapter
from runs import assert_same_run, sft
from tiny import make_model

from shardtune.errors import UserError
from shardtune.model.fast import tiled_mlp
from shardtune.model.fast.costs import TokenCosts
from shardtune.model.fast.gated_mlp import GatedMlp


def checkpointed(model):
    model.activation_checkpointing_enable({"use_reentrant": False})
    return model


@pytest.fixture
def tiles(monkeypatch):
    """The tokens of each computation of an MLP, in tiles of 50."""
    seen, forward = [], GatedMlp.forward
    monkeypatch.setattr(tiled_mlp, "TILE", 50)
    monkeypatch.setattr(GatedMlp, "forward", lambda *own: (seen.append(len(own[3])), forward(*own))[1])
    return seen


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"use_dora": True}),
        ("llama", {"target_modules": ["q_proj", "down_proj"]}),
        ("llama", None),
        ("gemma3_text", {}),
        ("qwen3_5", {"target_modules": r".*language_model.*_proj\w*"}),
    ],
)
def test_tiles_give_stock_gradients(tiles, family, settings):
    model = make_model(family, **{"mlp_bias": True} if family == "llama" else {})
    assert_like_stock(
        checkpointed(model if settings is None else with_adapter(model, **settings)), rows_with_prefixes()
    )
    assert tiles.count(50) > 10


def test_checkpointing_computes_a_tile_twice_and_not_three_times(tiles):
    ours, objective = on_our_path(checkpointed(with_adapter(make_model("llama"))))
    (row,) = make_rows((120,))
    row.trained[1:] = True
    tiles.clear()
    objective.loss(ours, [row]).backward()
    assert sum(tiles) == 2 * 120 + 3 * 119  # after the last layer's MLP, its output is put back among the other tokens


@pytest.mark.parametrize("options", [{"lora_dropout": 0.3}, {"quantization_bit": 4, "use_dora": True}])
def test_a_run_in_tiles_with_offloaded_activations(job, tiles, tmp_path, options):
    options = job | options | {"optim": "sgd", "learning_rate": 0.1, "max_steps": 2, "global_batch_size": 4}
    usual = sft(**options | {"output_dir": tmp_path / "usual"})
    tiles.clear()
    assert_same_run(sft(**options, gradient_checkpointing=True, activation_offload=True), usual, atol=1e-5)
    assert tiles.count(50) > 10


def test_offloading_needs_checkpoints(job):
    with pytest.raises(UserError, match="Turn that on too"):
        sft(**job, activation_offload=True)


def test_a_token_of_a_long_row_costs_nothing_of_the_mlps_width_and_the_estimate_covers_it():
    model = make_model("llama", intermediate_size=512, max_position_embeddings=20_000)
    ours, objective = on_our_path(checkpointed(with_adapter(model)))

    def peak(tokens):
        with bytes_held() as totals:
            objective.loss(ours, make_rows((tokens,))).backward()
        return max(totals)

    few, many = peak(4096), peak(8192)
    assert (many - few) / 4096 < 4 * 512 * 2  # the gate and the other projection alone
    assert 0.6 < many / (8192 * TokenCosts.of(ours.get_base_model(), objective.fused, tokens=8192).held_bytes) <= 1
