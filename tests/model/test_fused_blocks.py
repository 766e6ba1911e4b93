"""That the fused blocks are exact in every arrangement of adapters, and that they really do less."""

import os
import sys
from collections import Counter
from unittest import mock

import pytest
import torch
import transformers
from like_stock import assert_like_stock, make_rows, on_our_path, rows_with_prefixes, stock_loss, with_adapter
from runs import assert_same_run, command, sft
from tiny import FAMILIES, make_model
from torch import nn

from shardtune.engine.budget import tokens_within
from shardtune.errors import UserError
from shardtune.model.base_model import load_model
from shardtune.model.fast import decoder, products
from shardtune.model.fast import fused_projections as projections
from shardtune.model.lora import layers as lora_layers
from shardtune.model.lora.dropout import KeyedDropout
from shardtune.model.spec import ModelSpec

DENSE_LLAMAS = ["gemma", "gemma3_text", "granite", "llama", "mistral", "qwen2", "qwen3", "smollm3"]


@pytest.mark.parametrize("family", FAMILIES)
def test_lora_with_prefixes_and_no_window_in_reach(family):
    wide = {"sliding_window": 500} if "sliding_window" in FAMILIES[family] else {}
    assert_like_stock(with_adapter(make_model(family, **wide)), rows_with_prefixes())


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj", "v_proj"]},
        {"target_modules": ["k_proj", "up_proj"], "layers_to_transform": [1]},
        {"target_modules": ["down_proj"], "layers_to_transform": [0]},
        {"rank_pattern": {"k_proj": 2, "gate_proj": 7}, "alpha_pattern": {"v_proj": 20}},
        {"bias": "all"},
        {"target_modules": ["q_proj"], "modules_to_save": ["mlp"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["input_layernorm", "o_proj"]},
    ],
    ids=["qv", "last layer", "first layer", "ranks", "trained biases", "saved mlp", "saved parts"],
)
def test_arrangements(settings, use_dora):
    model = make_model("llama", attention_bias=True, mlp_bias=True)
    assert_like_stock(with_adapter(model, use_dora=use_dora, **settings), make_rows((23, 2, 9)))


def test_an_unknown_activation_stays_with_the_models_own_code():
    assert_like_stock(with_adapter(make_model("llama", hidden_act="relu2")), make_rows((23, 2, 9)))


@pytest.mark.parametrize("family", [*DENSE_LLAMAS, "gemma2"])
def test_no_linear_layer_is_called_on_its_own(family):
    ours, objective = on_our_path(with_adapter(make_model(family), use_dora=True))
    called = []
    for name, module in ours.named_modules():
        if isinstance(module, nn.Linear):
            module.register_forward_hook(lambda *_, name=name: called.append(name))
    objective.loss(ours, make_rows((23, 9)))
    assert called == ["base_model.model.lm_head"]


def test_the_last_mlp_gets_only_what_the_head_reads():
    ours, objective = on_our_path(make_model("gpt2"))
    seen, rows = [], make_rows((40, 30))
    for layer in ours.transformer.h:
        layer.mlp.c_fc.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].shape[1]))
    objective.loss(ours, rows)
    assert seen == [70, objective.count(rows)]


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "phi3"])
def test_filling_up_to_a_multiple_as_on_a_gpu_changes_nothing(family, monkeypatch):
    monkeypatch.setitem(decoder._TOKEN_MULTIPLE, "cpu", 128)
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4, "rope_theta": 1e4}
    short = {"rope_parameters": rope, "original_max_position_embeddings": 64} if family == "phi3" else {}
    model, seen = make_model(family, **short), []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].numel()))
    assert_like_stock(model, make_rows((9, 5)) if short else rows_with_prefixes())
    assert seen[0] % 128 == 0


def held_bytes(model, rows):
    """What the forward pass leaves for the backward pass, apart from weights."""
    ours, objective = on_our_path(model)
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        objective.loss(ours, rows)
    weights = {parameter.untyped_storage().data_ptr() for parameter in ours.parameters()}
    return sum(storage.nbytes() for place, storage in storages.items() if place not in weights), objective


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("family", DENSE_LLAMAS)
def test_the_estimate_of_memory_covers_what_is_held(family, use_dora):
    sizes = {"num_hidden_layers": 12, "intermediate_size": 96, "sliding_window": 2000}
    sizes |= {"layer_types": None, "attn_logit_softcapping": None} if family == "gemma3_text" else {}
    model = with_adapter(make_model(family, **sizes), use_dora=use_dora)
    held, objective = held_bytes(model, make_rows((600, 400)))
    assert 0.7 < held / (1000 * objective.bytes_per_token()) <= 1


def test_the_budget_is_a_power_of_two_that_half_the_free_memory_holds():
    assert [tokens_within(free * 2**30, 3 * 2**20) for free in (-1, 1, 23, 24, 60, 1000)] == [
        *(512, 512, 2048, 4096, 8192, 32768)
    ]


@pytest.mark.parametrize("dropout", [0, 0.1])
def test_dora_norms_are_computed_once_in_a_step_and_dequantise_nothing_more(job, tmp_path, dropout):
    del job["eval_dataset"]
    counts = Counter()

    def counting(module, name):
        function = getattr(module, name)
        return mock.patch.object(module, name, lambda *given: counts.update([name]) or function(*given))

    options = {"use_dora": True, "quantization_bit": 4, "lora_dropout": dropout, "micro_batch_tokens": 1}
    sft(**job | {"output_dir": tmp_path / "first"}, **options, max_steps=1)  # a process proves a model only once
    with (
        counting(lora_layers, "_norms_of_all"),
        counting(lora_layers, "_squared_norms"),
        counting(projections, "dense_weight"),
    ):
        sft(**job, **options, global_batch_size=3, max_steps=2)
    layers = 14
    assert counts["_norms_of_all"] == 3 * layers  # for the magnitudes' start, and in each step
    assert counts["_squared_norms"] == 2 * layers  # for the magnitudes' start, and once for the whole run
    if not dropout:  # forward and backward, except that nothing needs the gradient of the first layer's input
        assert counts["dense_weight"] == 6 * (2 * layers - 3)


def test_no_kernel_is_fetched_from_the_hub(job):
    spec = ModelSpec(model_name_or_path=job["model_name_or_path"], model_class=transformers.AutoModelForCausalLM)
    assert not load_model(spec, torch.device("cpu")).use_kernels


def test_a_disabled_adapter_is_not_applied_in_silence():
    ours, objective = on_our_path(with_adapter(make_model("llama")))
    rows = make_rows((9,))
    with ours.disable_adapter():
        loss = objective.loss(ours, rows) / objective.count(rows)
    torch.testing.assert_close(loss, stock_loss(make_model("llama"), rows))


def test_layers_share_a_windows_mask():
    def held(depth):
        return held_bytes(with_adapter(make_model("mistral", num_hidden_layers=depth)), make_rows((2000,)))[0]

    assert held(3) - held(2) < 2000 * 2000


@pytest.mark.parametrize("family", ["llama", "phi", "gemma2"])
def test_a_frozen_head_in_pieces_of_the_vocabulary(family):
    rows = make_rows()
    for row in rows:
        row.ids[:] *= 4
    assert_like_stock(with_adapter(make_model(family, vocab_size=1201)), rows)


def test_freed_memory_is_not_faulted_in_again():
    script = """
import resource, sys
from shardtune.run.heap import keep_freed_memory
if sys.argv[1] == "keep":
    keep_freed_memory()
for _ in range(3):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    blocks = [b"x" * 2**22 for _ in range(40)]
    del blocks
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""
    untuned = [f"-u{name}" for name in os.environ if name.startswith(("MALLOC_", "GLIBC_"))]
    kept, returned = (
        int(command("env", *untuned, sys.executable, "-c", script, how).stdout) for how in ("keep", "return")
    )
    assert kept < returned / 4


@pytest.mark.parametrize("how", ["full", "qlora"])
def test_full_fine_tuning_and_qlora_are_fused_too(job, how):
    with mock.patch.object(projections.Call, "gradients", autospec=True, side_effect=projections.Call.gradients) as spy:
        options = {"finetuning_type": "full"} if how == "full" else {"quantization_bit": 4}
        sft(**job | {"output_dir": job["output_dir"] + "_proof"}, **options, max_steps=1)
        spy.reset_mock()
        calls = sft(**job, **options, max_steps=1).summary["fast_path"]
    assert spy.call_count == 2 * 4 and "fused_blocks" in calls  # two layers, of four joined projections each


@pytest.mark.parametrize("use_dora", [False, True])
def test_the_products_of_onednn_as_on_an_amd_processor(monkeypatch, use_dora):
    monkeypatch.setattr(products, "_prefers_onednn", lambda: True)
    monkeypatch.setattr(products, "_SMALLEST_FOR_ONEDNN", 1)
    assert_like_stock(with_adapter(make_model("qwen2", vocab_size=1201), use_dora=use_dora), rows_with_prefixes())


def test_a_magnitude_of_zero_gets_its_gradient():
    model = with_adapter(make_model("llama", mlp_bias=True), use_dora=True)
    for name, parameter in model.named_parameters():
        if "magnitude" in name:
            parameter.data[:2] = torch.tensor([0.0, -1e-3])
    assert_like_stock(model, make_rows((23, 9)))


def test_the_dora_norms_of_one_shape_are_computed_at_once():
    model, rows = with_adapter(make_model("llama", num_hidden_layers=5), use_dora=True), make_rows((23, 9))
    ours, objective = on_our_path(model)
    with (
        mock.patch.object(lora_layers, "_norms_of_all", wraps=lora_layers._norms_of_all) as spy,
        lora_layers.DoraNorms(ours).held(),
    ):
        losses = [objective.loss(ours, rows) / objective.count(rows) for _ in range(2)]
    assert spy.call_count == 4  # q and o, k and v, gate and up, and down
    torch.testing.assert_close(losses, [stock_loss(model, rows)] * 2, rtol=1e-6, atol=0)


def test_a_micro_batch_reads_no_value_on_the_host():
    """On a GPU, each of these would wait for all the work before it."""

    ours, objective = on_our_path(with_adapter(make_model("llama"), lora_dropout=0.1))
    with torch.profiler.profile() as recorded, KeyedDropout(ours).in_step(1):
        objective.loss(ours, rows_with_prefixes()).backward()
    names = {event.name for event in recorded.events()}
    assert "aten::mm" in names and not names & {"aten::item", "aten::nonzero"}


def test_torch_compile_gives_the_same_run_and_is_refused_where_it_has_nothing_to_compile(job, saved, tmp_path):
    options = job | {"max_steps": 2, "global_batch_size": 3, "optim": "sgd", "learning_rate": 0.1}
    compiled = sft(**options, torch_compile=True)
    assert "torch_compile" in compiled.summary["fast_path"]
    assert_same_run(compiled, sft(**options | {"output_dir": tmp_path / "eager"}), atol=1e-5)
    with pytest.raises(UserError, match="this run has none"):
        sft(**options | {"output_dir": tmp_path / "gpt2", "model_name_or_path": saved("gpt2")}, torch_compile=True)
    with pytest.raises(UserError, match="cannot go with fast_path false"):
        sft(**options, torch_compile=True, fast_path=False, dry_run=True)


def test_a_users_hook_is_called_and_tied_projections_get_their_summed_gradient():
    model = make_model("llama")
    first, second = model.model.layers
    first.mlp.up_proj.register_forward_hook(lambda _, __, output: output * 2)
    second.self_attn.v_proj.weight = second.self_attn.k_proj.weight
    assert_like_stock(model, make_rows((23, 9)))
