"""What only a CUDA device runs."""

import copy
import json
import sys
import time
from contextlib import nullcontext

import pytest
import stock
import torch
import vision
from like_stock import CPU, assert_like_stock, make_rows, on_our_path, rows_with_prefixes, stock_loss, with_adapter
from runs import LIKE_STOCK, RECIPE, ROOT, Output, assert_same_run, command, flags, run
from tiny import CURRENT, EVAL_ROWS, FAMILIES, make_model

from shardtune.distributed.traffic import Traffic
from shardtune.model.experts import has_stacked_experts
from shardtune.model.fast.fused_blocks import compiling
from shardtune.model.lora.dropout import KeyedDropout
from shardtune.model.lora.layers import use_fused_layers
from shardtune.objectives.causal_lm import causal_lm

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda")


@pytest.mark.parametrize("family", FAMILIES | CURRENT)
def test_fast_path_in_fp32(family):
    dora = not has_stacked_experts(model := make_model(family))
    assert_like_stock(with_adapter(model, use_dora=dora), rows_with_prefixes(), device=CUDA)


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text", "phi3", "qwen3_5", "lfm2", "gemma4"])
def test_bf16_is_as_near_to_fp32_as_stock_bf16_is(family, use_dora):
    exact = with_adapter(make_model(family).bfloat16().float(), use_dora=use_dora).to(CUDA)
    theirs, rows = copy.deepcopy(exact), [*rows_with_prefixes(), *make_rows((1500, 700))]
    for parameter in theirs.parameters():
        parameter.data = parameter.data if parameter.requires_grad else parameter.data.bfloat16()
    ours, objective = on_our_path(theirs, CUDA)
    expected = stock_loss(exact, rows)
    with torch.autocast("cuda", torch.bfloat16):
        loss = objective.loss(ours, rows) / objective.count(rows)
        stock_loss(theirs, rows)
    loss.backward()
    gradients = [
        torch.cat([p.grad.flatten() for p in m.parameters() if p.grad is not None]) for m in (ours, theirs, exact)
    ]
    assert loss.item() == pytest.approx(expected.item(), rel=2**-9)
    assert (gradients[0] - gradients[2]).norm() < 1.25 * (gradients[1] - gradients[2]).norm()


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text"])
def test_the_estimate_covers_the_peak_memory(family, checkpointing):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "head_dim": 128, "num_hidden_layers": 8}
    sizes |= {"layer_types": None, "attn_logit_softcapping": None} if family == "gemma3_text" else {}
    model = with_adapter(make_model(family, **sizes).bfloat16(), use_dora=True)
    if checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": False})
    ours, objective = on_our_path(model, CUDA)
    for _ in range(2):  # the first allocates cuBLAS's workspaces
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with torch.autocast("cuda", torch.bfloat16):
            loss = objective.loss(ours, make_rows([2048] * 8))
        loss.backward()
    assert 0.5 < (torch.cuda.max_memory_allocated() - before) / (16384 * objective.bytes_per_token()) < 1.05


def test_waiting_is_measured_on_the_stream():
    traffic, started = Traffic(CUDA), time.perf_counter()
    with traffic.step(), traffic.waiting(8):
        torch.cuda._sleep(10**9)  # returns at once, and keeps the device busy for about half a second
    assert (traffic.steps, traffic.bytes) == (1, 8)
    assert 0.1 < traffic.seconds <= time.perf_counter() - started


@pytest.mark.parametrize("settings", [{"quantization_bit": 4}, {"quantization_bit": 8, "zero_stage": 3}])
def test_quantised_as_on_the_plain_path(job, tmp_path, settings):
    options = job | LIKE_STOCK | settings | {"dtype": "fp32", "use_dora": True, "optim": "sgd", "learning_rate": 0.05}
    for more in ({}, {"fast_path": False, "output_dir": tmp_path / "plain"}):
        done = command(sys.executable, RECIPE, *flags(**options | more), gpus=True)
        assert done.returncode == 0, done.stderr
    assert_same_run(Output(tmp_path / "out"), Output(tmp_path / "plain"), atol=1e-5)


def test_a_long_row_in_tiles_with_offloaded_activations(job, saved, tmp_path):
    options = job | {"model_name_or_path": saved("llama", max_position_embeddings=8192), "cutoff_len": 8192}
    options |= {"system": "Answer briefly. " * 300, "dtype": "fp32", "optim": "sgd", "learning_rate": 0.05}
    lighter = {"gradient_checkpointing": True, "activation_offload": True}
    for more in (lighter, {"output_dir": tmp_path / "kept"}):
        done = command(sys.executable, RECIPE, *flags(**options | more), gpus=True)
        assert done.returncode == 0, done.stderr
    assert_same_run(Output(tmp_path / "out"), Output(tmp_path / "kept"), atol=1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-4), ("bf16", 2**-6), ("fp16", 2**-6)])
@pytest.mark.parametrize("sharding", ["none", "zero2", "zero3_offload"])
def test_recipe(job, tmp_path, dtype, tolerance, sharding):
    # At the usual starting scale fp16 would skip the first step, which the fp32 loop takes.
    shipped = ROOT / f"ds_configs/{sharding}.json"
    config = {"zero_optimization": {"stage": 0}} if sharding == "none" else json.loads(shipped.read_text())
    (tmp_path / "ds.json").write_text(json.dumps(config | {"fp16": {"initial_scale_power": 10}}))
    options = job | LIKE_STOCK | {"deepspeed": tmp_path / "ds.json", "micro_batch_tokens": None}
    settings = flags(**options, optim="sgd", learning_rate=0.05, use_dora=True, dtype=dtype)
    done = command(sys.executable, RECIPE, *settings, gpus=True)
    assert done.returncode == 0, done.stderr
    output = Output(job["output_dir"])
    assert (output.summary["device"], output.summary["micro_batch_tokens"]) == ("cuda", 32768)
    losses = stock.train(job["model_name_or_path"], optim="sgd", rate=0.05, lora={"use_dora": True})[1]
    assert [line["loss"] for line in output.steps] == pytest.approx(losses, rel=tolerance)


def test_a_checkpoint_moves_between_stages(job, tmp_path):
    options = job | {"dtype": "fp32", "use_dora": True, "global_batch_size": 2, "save_steps": 2, "swa_start": 2}
    resuming = {"resume_from_checkpoint": tmp_path / "out/checkpoint-2", "output_dir": tmp_path / "resumed"}
    for settings in ({"zero_stage": 3}, {"zero_stage": 0, **resuming}):
        done = command(sys.executable, RECIPE, *flags(**options | settings), gpus=True)
        assert done.returncode == 0, done.stderr
    assert_same_run(Output(tmp_path / "resumed"), Output(tmp_path / "out"), atol=1e-5)


@pytest.mark.parametrize(
    ("recipe", "family"),
    [
        ("classify", "bert"),
        ("pretrain", "roberta"),
        *((one, "llama") for one in ("classify", "dpo", "kto", "reward", "distill")),
    ],
)
def test_the_other_recipes_as_on_a_cpu(saved, data_for, tmp_path, recipe, family):
    options = data_for(recipe) | {"model_name_or_path": saved(family), "dtype": "fp32", "global_batch_size": 3}
    options |= {"optim": "sgd", "learning_rate": 2e-3, "use_dora": True}
    settings = flags(**options, zero_stage=3, output_dir=tmp_path / "gpu")
    done = command(sys.executable, "-m", "shardtune", recipe, *settings, gpus=True)
    assert done.returncode == 0, done.stderr
    assert_same_run(Output(tmp_path / "gpu"), run(**options, output_dir=tmp_path / "cpu"), atol=1e-4)


@pytest.mark.parametrize(
    "options", [{"finetuning_type": "full"}, *({"quantization_bit": 4, "zero_stage": stage} for stage in (0, 3))]
)
def test_a_mixture_that_loads_straight_to_the_device(job, saved, tmp_path, options):
    job |= {"model_name_or_path": saved("mixtral"), "dtype": "fp32", "optim": "sgd", "global_batch_size": 3} | options
    done = command(sys.executable, RECIPE, *flags(**job), gpus=True)
    assert done.returncode == 0, done.stderr
    on_a_cpu = run(**job | {"zero_stage": 0, "output_dir": tmp_path / "cpu"})
    assert_same_run(Output(job["output_dir"]), on_a_cpu, atol=1e-4)


@pytest.mark.parametrize("compiles", [False, True])
def test_dropout_draws_the_cpus_masks_and_compiled_kernels_agree(compiles):
    model, results = with_adapter(make_model("llama"), lora_dropout=0.3).train(), []
    for device in (CPU, CUDA):
        ours, rows = copy.deepcopy(model).to(device), rows_with_prefixes()
        use_fused_layers(ours, None)
        with compiling(ours.get_base_model(), torch.float32, device) if compiles and device == CUDA else nullcontext():
            objective = causal_lm(ours, device)
        with KeyedDropout(ours).in_step(1):
            (objective.loss(ours, rows) / objective.count(rows)).backward()
        results.append([parameter.grad.cpu() for parameter in ours.parameters() if parameter.requires_grad])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-6)


def test_fused_full_fine_tuning():
    assert_like_stock(make_model("llama"), rows_with_prefixes(), device=CUDA)


def test_the_host_waits_for_no_micro_batch():
    ours, objective = on_our_path(with_adapter(make_model("llama").bfloat16(), use_dora=True), CUDA)
    try:
        for mode in ("default", "error"):  # the first pass checks the kernels
            torch.cuda.set_sync_debug_mode(mode)
            with torch.autocast("cuda", torch.bfloat16):
                loss = objective.loss(ours, rows_with_prefixes())
            loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.parametrize("sharding", [{}, {"deepspeed": "zero3"}, {"deepspeed": "zero3_offload"}])
def test_generating_and_choosing(sharding, job, tmp_path):
    """The answers are stock PEFT's on the CPU, and the samples those of a CPU too."""
    job |= {"dtype": "fp32", "max_new_tokens": 6, **sharding}
    trains = {"learning_rate": 5e-2, "max_steps": 10, "modules_to_save": "lm_head", "predict_with_generate": True}
    done = command(
        sys.executable, RECIPE, *flags(**job, **trains, swa_start="auto", load_best_model_at_end=True), gpus=True
    )
    assert done.returncode == 0, done.stderr
    output = Output(job["output_dir"])
    model, records = stock.load(job["model_name_or_path"], output.path), output.records("eval_predictions.jsonl")
    assert output.summary["eval_loss"] == pytest.approx(stock.mean_loss(model, EVAL_ROWS).item(), abs=1e-4)
    assert [one["predict"] for one in records] == stock.answers(model, [question for question, _ in EVAL_ROWS], 6)
    job |= {"adapter_name_or_path": output.path, "do_sample": True}
    done = command(sys.executable, ROOT / "train/predict.py", *flags(**job), gpus=True)
    assert done.returncode == 0, done.stderr
    assert output.answers == run("predict", **job | {"deepspeed": "none", "output_dir": tmp_path / "cpu"}).answers


@pytest.mark.parametrize("sharding", [{}, {"deepspeed": "zero3"}])
def test_added_tokens_noise_and_a_paged_optimizer_across_a_resume(sharding, job, saved, tmp_path):
    """bitsandbytes pages only tensors of 100,000 elements or more, as this rank gives."""
    job |= {"model_name_or_path": saved("qwen2"), "dtype": "fp32", "lora_rank": 4096, "add_tokens": "word,one,Teal"}
    job |= {
        "optim": "paged_adamw_32bit",
        "adam_epsilon": 1e-3,
        "neftune_noise_alpha": 5,
        "max_steps": 4,
        "save_steps": 2,
    }
    on_the_cpu = run(**job | {"output_dir": tmp_path / "cpu"})
    words = flags(**job, **sharding, resume_from_checkpoint=on_the_cpu.path / "checkpoint-2")
    done = command(sys.executable, RECIPE, *words, gpus=True)
    assert done.returncode == 0, done.stderr
    assert_same_run(Output(job["output_dir"]), on_the_cpu, atol=1e-4)


@pytest.mark.parametrize("sharding", [{}, {"deepspeed": "zero3"}])
@pytest.mark.parametrize(("family", "tower"), [("qwen3_vl", {}), ("gemma3", vision.ADAPTED)])
def test_images(family, tower, sharding, saved, image_rows, tmp_path):
    job = {"model_name_or_path": saved(f"{family} with images"), "dataset": image_rows, "eval_dataset": image_rows}
    job |= tower | {"dtype": "fp32", "optim": "sgd", "learning_rate": 0.02, "max_steps": 3}
    job |= {"predict_with_generate": True, "max_new_tokens": 3}
    done = command(sys.executable, RECIPE, *flags(**job, **sharding, output_dir=tmp_path / "gpu"), gpus=True)
    assert done.returncode == 0, done.stderr
    assert_same_run(Output(tmp_path / "gpu"), run(**job, output_dir=tmp_path / "cpu"), atol=1e-4)
