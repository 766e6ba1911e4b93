"""One step of SGD at a rate of 1, from a saved start, moves each weight by exactly its gradient."""

import pytest
import torch
from runs import run
from stock import stock_model

SGD = {"optim": "sgd", "learning_rate": 1, "weight_decay": 0, "max_grad_norm": 0, "lr_scheduler_type": "constant"}
ONE_STEP = SGD | {"max_steps": 1, "global_batch_size": 64, "micro_batch_tokens": 150, "save_steps": 0}
LORA, DORA, FULL = {"init_weights": "false"}, {"init_weights": "false", "use_dora": True}, {"finetuning_type": "full"}


def trained_weights(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def assert_one_step(kind, loss_of, tmp_path, stepped=None, **options):
    """Returns the run, and the model that it started from. The step may have been taken already, by a launch."""
    start = run(**ONE_STEP | options | {"learning_rate": 0}, output_dir=tmp_path / "start")
    stepped = stepped or run(**ONE_STEP | options, output_dir=tmp_path / "stepped")
    before, after = (stock_model(kind, options["model_name_or_path"], out.path) for out in (start, stepped))
    loss = loss_of(before.train())
    loss.backward()
    assert stepped.steps[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    gradients = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in trained_weights(before).items()}
    moves = {name: (p - trained_weights(after)[name]).detach() for name, p in trained_weights(before).items()}
    assert max(gradient.abs().max() for gradient in gradients.values()) > 1e-3
    torch.testing.assert_close(moves, gradients, atol=1e-5, rtol=1e-4)
    return stepped, before
