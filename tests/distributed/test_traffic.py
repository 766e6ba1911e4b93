"""What four ranks send each other, seen from below DeepSpeed."""

import json
from collections import Counter

import pytest
import torch
from branching import assert_like_the_plain_loop
from runs import LIKE_STOCK, Output, assert_same_run, launch_cases, sft
from safetensors.torch import load_file
from tiny import make_model

from shardtune.distributed.buffers import LARGE, Buffers
from shardtune.distributed.memory import memory_of

LAYERS = 4
# Nothing is kept or fetched ahead, as with a model that is much larger than DeepSpeed's limits for those.
RELEASING = {"stage": 3, "stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 0}
CONFIGS = {
    "ddp": {"stage": 0},
    "zero2": {"stage": 2},
    "zero3": RELEASING,
    "ahead": {"stage": 3, "stage3_max_reuse_distance": 0},
    "node": RELEASING | {"zero_hpz_partition_size": "auto"},
    "checkpointing": RELEASING | {"zero_hpz_partition_size": 2},
}
SETTINGS = {
    "ddp": {"late": 0.5},
    "zero2": {"late": 0.5},
    "checkpointing": {"gradient_checkpointing": True},
    "node": {"node": 2, "swa_start": 1, "swa_space": "weights", "eval_steps": 2, "save_steps": 2},
}
# The cases of test_branching_ranks.py that need four ranks share this launch.
BY_NODE = {"stage": 3, "param_persistence_threshold": 0, "stage3_max_reuse_distance": 0, "zero_hpz_partition_size": 2}
ROUTED = {
    "buckets2": {"zero": {"stage": 2, "reduce_bucket_size": 40}, "micro_batch_tokens": 2},
    "node3": {"zero": BY_NODE | {"reduce_bucket_size": 40}},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("traffic")


@pytest.fixture(scope="module")
def common(inputs, saved):
    """Two micro-batches on a rank. Rank 12 makes most adapter tensors larger than DeepSpeed would keep by itself."""
    model = {"model_name_or_path": saved("llama", num_hidden_layers=LAYERS), "use_dora": True, "lora_rank": 12}
    steps = {"global_batch_size": 7, "micro_batch_tokens": 1, "num_train_epochs": 3, "optim": "sgd"}
    return (
        inputs | LIKE_STOCK | model | steps | {"learning_rate": 0.05, "eval_steps": 100, "measure_communication": True}
    )


@pytest.fixture(scope="module")
def results(folder, common):
    cases = {name: ("routed", settings) for name, settings in ROUTED.items()}
    for name, zero in CONFIGS.items():
        (config := folder / f"{name}.json").write_text(json.dumps({"zero_optimization": zero}))
        places = {"deepspeed": str(config), "output_dir": str(folder / name)}
        cases[name] = "communicating", common | places | SETTINGS.get(name, {})
    cases["in place"] = "communicating", cases["node"][1] | {"large": 64, "output_dir": str(folder / "in place")}
    cases["held"] = "bytes_held", common | {"deepspeed": str(folder / "checkpointing.json"), "max_steps": 1}
    cases["held"][1]["output_dir"] = str(folder / "held")
    cases["held"][1]["measure_communication"] = False
    return launch_cases(folder, cases, ranks=4)


def gathers(results, name):
    """Of the first rank's second step: the bytes of each result, and the number of ranks that it came from."""
    seen = results[name][0]["steps"][1]
    return [(sizes[0], sizes[0] // sizes[1]) for operation, *sizes in seen if "allgather" in operation]


@pytest.mark.parametrize("name", CONFIGS)
def test_the_summary_has_the_bytes_that_torch_was_given(results, folder, name):
    seen = sum(max(sizes) for step in results[name][0]["steps"] for _, *sizes in step if sizes)
    assert Output(folder / name).summary["communicated_bytes_per_step"] == pytest.approx(seen / 3, rel=0.01)


def test_nothing_is_measured_without_the_option(results, folder):
    assert not {"communicated_bytes_per_step", "idle_seconds_per_step"} & {*Output(folder / "held").summary}


def test_ddp_sends_the_gradient_the_loss_and_the_count_of_shared_tokens(results, folder):
    summary = Output(folder / "ddp").summary
    assert summary["communicated_bytes_per_step"] == 4 * summary["trainable_parameters"] + 8 + 8


@pytest.mark.parametrize("name", ["ddp", "zero2"])
def test_the_others_idle_while_a_rank_is_late(results, folder, name):
    idle = Output(folder / name).summary["idle_seconds_per_step"]
    assert len(idle) == 4
    assert idle.index(min(idle)) == 1


@pytest.mark.parametrize("name", ["zero3", "ahead"])
def test_each_pass_gathers_a_layer_at_a_time_and_only_the_first_its_adapter(results, folder, name):
    model = make_model("llama")
    layer = sum(4 * weight.numel() for weight in model.model.layers[0].parameters() if weight.ndim == 2)
    embeddings, norm = 4 * model.lm_head.weight.numel(), 4 * model.model.norm.weight.numel()
    sizes = Counter(size for size, _ in gathers(results, name))
    with_adapter = max(sizes)
    assert with_adapter - layer == pytest.approx(
        4 * Output(folder / "zero3").summary["trainable_parameters"] / LAYERS, rel=0.01
    )
    assert sizes == {with_adapter: LAYERS, layer: 3 * LAYERS, embeddings: 6, norm: 2 * LAYERS + 1}


@pytest.mark.parametrize("name", ["zero3", "checkpointing"])
def test_the_backward_pass_releases_each_layer(results, name):
    model = make_model("llama", num_hidden_layers=LAYERS).model
    layer, embeddings = (sum(p.numel() for p in part.parameters()) for part in (model.layers[0], model.embed_tokens))
    assert layer <= results[name][0]["whole"] < 2 * layer + embeddings


def test_the_frozen_base_is_gathered_inside_a_node(results, folder):
    across = {name: sum(size for size, ranks in gathers(results, name) if ranks == 4) for name in ("zero3", "node")}
    adapter = 4 * Output(folder / "node").summary["trainable_parameters"]
    assert across["node"] < 1.1 * adapter < across["zero3"] / 4


def test_large_gathers_on_a_cpu_reuse_their_buffers_and_change_nothing(results, folder):
    assert max(gathers(results, "in place"))[0] < 1000 < max(gathers(results, "node"))[0]
    assert_same_run(Output(folder / "in place"), Output(folder / "node"))


def test_a_buffer_is_not_reused_while_autograd_holds_a_view_of_it():
    buffers = Buffers(torch.device("cpu"))
    weight = buffers.take(LARGE).view(torch.float32)
    place, product = weight.data_ptr(), torch.ones(1, requires_grad=True) * weight[:4]
    del weight
    assert (other := buffers.take(LARGE)).data_ptr() != place
    del product
    assert buffers.take(LARGE).data_ptr() == place != other.data_ptr()


def test_the_result_is_that_of_one_process(results, folder, common):
    settings = {key: value for key, value in SETTINGS["node"].items() if key != "node"}
    alone = sft(**common | settings, output_dir=folder / "alone")
    last = load_file(alone.path / "last/adapter_model.safetensors")
    for name in CONFIGS:
        found = load_file(folder / name / ("last" if name == "node" else "") / "adapter_model.safetensors")
        torch.testing.assert_close(found, last, atol=1e-5, rtol=0)
    for key in ("eval_loss", "eval_swa_loss"):
        lines = [[line.get(key, 0) for line in run.evaluations] for run in (Output(folder / "node"), alone)]
        assert lines[0] == pytest.approx(lines[1], rel=1e-5)


@pytest.mark.parametrize("name", ROUTED)
def test_rows_that_choose_their_modules_give_a_plain_loops_weights(results, name):
    assert_like_the_plain_loop(results[name])


def test_a_dry_run_counts_the_copy_that_a_node_shares(results, common, plan):
    _, work = plan(**common, deepspeed="zero3_node", nodes=2, gpus_per_node=2, dtype="fp32")
    assert [rank["weights"] for rank in results["held"]] == pytest.approx([memory_of(work, 3, 4, 1).weights] * 4, 0.01)
