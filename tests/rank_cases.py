"""What each rank runs in `runs.launch_cases`."""

import gc
import json
import os
import sys
from pathlib import Path

import torch
from runs import sft
from torch import nn

import shardtune


def recipe(**options):
    sft(**options)


class SummedOutputs(shardtune.Objective):
    """The sum of a step's outputs, counted as one term."""

    def __init__(self):
        self.reached_backward = []

    def loss(self, model, rows):
        loss = model(torch.stack(list(rows))).float().sum()
        value = loss.item()
        if loss.requires_grad:
            loss.register_hook(lambda gradient: self.reached_backward.append(value * gradient.item()))
        return loss

    def count(self, rows):
        return 1


def by_hand(**options):
    model = nn.Linear(3, 2, bias=False)
    model.weight.data = torch.tensor([[4.0, 3, 5], [10, 11, 13]])
    outputs = set()
    model.register_forward_hook(lambda _, __, output: outputs.update(map(tuple, output.tolist())))
    objective = SummedOutputs()
    settings = shardtune.TrainOptions(**{"global_batch_size": 3, "learning_rate": 0, "optim": "sgd"} | options)
    trainer = shardtune.Trainer(model, objective, [torch.tensor([0.5, 1, 2])] * 12, settings)
    lines = trainer.fit()
    return {
        "lines": lines,
        "outputs": sorted(outputs),
        "reached_backward": objective.reached_backward,
        "weights": [weight.tolist() for weight in trainer.weights().values()],
    }


def held(**options):
    """How many elements this rank really holds, read from the tensors as the recipe trains."""
    found = {}

    def stored(parameters):
        tensors = [tensor for p in parameters for tensor in (p.data, getattr(p, "ds_tensor", p.data))]
        return sum({tensor.data_ptr(): tensor.numel() for tensor in tensors}.values())

    def watch(frame, event, result):
        name = frame.f_code.co_name
        if name == "load_model" and event == "return":
            found["base_as_loaded"] = stored(result.parameters())
        if name == "step" and event == "call" and "shardtune" in frame.f_code.co_filename:
            trainer = frame.f_back.f_locals["self"]
            trained = [p for group in trainer.groups for p in group["params"]]
            found["whole_gradients"] = sum(p.grad.numel() for p in trained if p.grad is not None)
        if name == "weights" and event == "call" and "shardtune" in frame.f_code.co_filename:
            trainer = frame.f_locals["self"]
            found["base"] = stored(p for p in trainer._model.parameters() if not p.requires_grad)
            found["adapter"] = stored(p for p in trainer._model.parameters() if p.requires_grad)
            found["moments"] = sum(state["exp_avg"].numel() for state in trainer._optimizer.state.values())

    sys.setprofile(watch)
    try:
        sft(**options)
    finally:
        sys.setprofile(None)
    return found


if __name__ == "__main__":
    folder, results = Path(sys.argv[1]), {}
    for case, (function, arguments) in json.loads((folder / "cases.json").read_text()).items():
        print(f"== {case}", flush=True)
        try:
            results[case] = globals()[function](**arguments)
        except (shardtune.UserError, shardtune.TrainingError) as error:
            results[case] = {"error": str(error)}
        gc.collect()
    (folder / f"rank{os.environ['RANK']}.json").write_text(json.dumps(results))
