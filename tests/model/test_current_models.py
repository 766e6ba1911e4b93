"""Hybrids, attention variants and multimodal checkpoints through the real recipe, against a plain PEFT loop.

A long system message makes every row longer than the windows and than a recurrent chunk, and gives them a prefix.
"""

import json
from functools import cache

import pytest
import stock
import torch
from like_stock import make_rows, on_our_path, rows_with_prefixes
from runs import LIKE_STOCK, Output, launch_cases, sft, thinned
from tiny import CURRENT, EVAL_ROWS, make_model

from shardtune.model.experts import has_stacked_experts

SYSTEM = "Answer as briefly as you can, in plain words, and say no more than was asked."
CASES = [(family, adapter) for family in CURRENT for adapter in ("lora", "dora")]
# Every family is sharded with one adapter: LoRA where it has experts, which DoRA leaves out. One of those has both.
DENSE = ("qwen3_5", "qwen3_vl", "lfm2", "gemma4", "mistral3", "glm4")
SECOND = [(family, "lora" if family in DENSE else "dora") for family in CURRENT if family != "lfm2_moe"]
SHARDED = thinned(CASES, *SECOND)
# A tiny model is then gathered and released layer by layer, as a large one is.
RELEASING = {"stage3_max_live_parameters": 1, "stage3_max_reuse_distance": 0, "param_persistence_threshold": 0}


@pytest.fixture(scope="module")
def options_of(inputs, saved):
    def options_of(family, adapter):
        own = {"model_name_or_path": saved(family), "use_dora": adapter == "dora", "system": SYSTEM, "save_steps": 0}
        return inputs | LIKE_STOCK | own | {"optim": "sgd", "learning_rate": 0.05, "micro_batch_tokens": 400}

    return options_of


@pytest.fixture(scope="module")
def sharded(options_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("current")
    (folder / "releasing.json").write_text(json.dumps({"zero_optimization": RELEASING | {"stage": 3}}))
    cases = {}
    for family, adapter in SHARDED:
        own = {"deepspeed": str(folder / "releasing.json"), "output_dir": str(folder / f"{family}-{adapter}")}
        cases[f"{family}-{adapter}"] = "recipe", options_of(family, adapter) | own
    results = launch_cases(folder, cases)
    return lambda name: (results[name], Output(folder / name))


@cache
def plain_loop(base, config):
    """The layers are those that the saved config names to stock PEFT. `test_in_one_process` checks that choice."""
    settings = json.loads(config)
    names = ("target_modules", "target_parameters", "exclude_modules", "rank_pattern", "alpha_pattern", "use_dora")
    return stock.train(base, optim="sgd", rate=0.05, lora={name: settings[name] for name in names}, system=SYSTEM)


def assert_like_the_plain_loop(output, base):
    config = {name: sorted(one) if isinstance(one, list) else one for name, one in output.adapter_config.items()}
    weights, losses, norms = plain_loop(base, json.dumps(config))
    torch.testing.assert_close(output.adapter, weights, atol=1e-5, rtol=0)
    assert [line["loss"] for line in output.steps] == pytest.approx(losses, rel=1e-5)
    assert [line["grad_norm"] for line in output.steps] == pytest.approx(norms, rel=1e-4)

    first, *_, last = output.evaluations
    reloaded = stock.mean_loss(stock.load(base, output.path), EVAL_ROWS, system=SYSTEM).item()
    assert last["eval_loss"] == pytest.approx(reloaded, rel=1e-5) and reloaded < first["eval_loss"] - 1e-3
    assert {"packing", "chunked_loss", "shared_prefixes"} <= {*output.summary["fast_path"]}
    assert output.summary["computed_tokens"] <= output.summary["tokens"] - 4 * len(SYSTEM)


@pytest.mark.parametrize(("family", "adapter"), CASES)
def test_in_one_process(family, adapter, options_of, saved, tmp_path):
    output = sft(**options_of(family, adapter), output_dir=tmp_path)
    assert_like_the_plain_loop(output, saved(family))

    base = stock.load(saved(family))
    is_text = [name for name, _ in base.named_modules() if not any(word in name for word in ("vis", "multi_modal"))]
    linear = {name for name in is_text if type(base.get_submodule(name)) is torch.nn.Linear and "lm_head" not in name}
    adapted = {name.removeprefix("base_model.model.").partition(".lora_")[0] for name in output.adapter}
    assert linear - adapted == {name for name in linear if family == "nemotron_h" and name.endswith("out_proj")}
    assert adapted <= linear or (has_stacked_experts(base) and adapter == "lora")


@pytest.mark.parametrize(("family", "adapter"), SHARDED)
def test_on_two_zero3_ranks(family, adapter, sharded, saved):
    results, output = sharded(f"{family}-{adapter}")
    assert results == [None, None] and (output.summary["world_size"], output.summary["zero_stage"]) == (2, 3)
    assert_like_the_plain_loop(output, saved(family))


@pytest.mark.parametrize("family", CURRENT)
def test_changing_a_row_changes_no_other_rows_loss(family):
    model, objective = on_our_path(make_model(family))
    rows, losses = [*rows_with_prefixes()[:6], *make_rows((70, 3))], []

    def keep(token_losses):
        losses.append([own.detach() for own in token_losses])
        return torch.cat(token_losses).sum()

    for _ in range(2):
        objective.reduce_token_losses(model, rows, keep)
        rows[1].ids[-60:] = rows[6].ids[-60:] = 7  # one that shares a prefix, and one that does not
    for number, (before, after) in enumerate(zip(*losses, strict=True)):
        assert torch.allclose(before, after, atol=2e-6, rtol=0) == (number not in (1, 6))
