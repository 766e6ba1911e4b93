"""What only a CUDA device runs."""

import sys

import pytest
import stock
import torch
from runs import LIKE_STOCK, RECIPE, Output, assert_same_run, command, flags

from shardtune.model.attention import attend_in_one_kernel, attend_row_by_row

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("window", [None, 7])
def test_variable_length_kernel(window):
    torch.manual_seed(0)
    inputs = [torch.randn(1, heads, 300, 64, device="cuda").half() for heads in (8, 2, 2)]
    results = []
    for attend, dtype in ((attend_in_one_kernel, torch.float16), (attend_row_by_row, torch.float32)):
        q, k, v = (tensor.to(dtype, copy=True).requires_grad_() for tensor in inputs)
        output = attend(q, k, v, (200, 2, 98), window, 0.125)
        results.append([tensor.float() for tensor in (output, *torch.autograd.grad(output.sum(), (q, k, v)))])
    torch.testing.assert_close(*results, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-4), ("bf16", 2**-6), ("fp16", 2**-6)])
@pytest.mark.parametrize("sharding", [{"zero_stage": 0}, {"zero_stage": 2}, {"deepspeed": "zero3_offload"}])
def test_recipe(job, dtype, tolerance, sharding):
    settings = flags(**job, **LIKE_STOCK, **sharding, optim="sgd", learning_rate=0.05, use_dora=True, dtype=dtype)
    done = command(sys.executable, RECIPE, *settings, gpus=True)
    assert done.returncode == 0, done.stderr
    output = Output(job["output_dir"])
    assert output.summary["device"] == "cuda"
    losses = stock.train(job["model_name_or_path"], optim="sgd", rate=0.05, lora={"use_dora": True})[1]
    assert [line["loss"] for line in output.steps] == pytest.approx(losses, rel=tolerance)


@pytest.mark.gpu
def test_a_checkpoint_moves_between_stages(job, tmp_path):
    options = job | {"dtype": "fp32", "use_dora": True, "global_batch_size": 2, "save_steps": 2, "swa_start": 2}
    resuming = {"resume_from_checkpoint": tmp_path / "out/checkpoint-2", "output_dir": tmp_path / "resumed"}
    for settings in ({"zero_stage": 3}, {"zero_stage": 0, **resuming}):
        done = command(sys.executable, RECIPE, *flags(**options | settings), gpus=True)
        assert done.returncode == 0, done.stderr
    assert_same_run(Output(tmp_path / "resumed"), Output(tmp_path / "out"), atol=1e-5)
