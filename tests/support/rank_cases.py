"""What each rank runs in `runs.launch_cases`."""

import gc
import json
import os
import sys
import time
import weakref
from functools import partial
from pathlib import Path
from unittest import mock

import libraries  # noqa: F401
import mlp
import signatures
import torch
import vision  # noqa: F401
from branching import routed  # noqa: F401
from failing import recipe as failing_recipe  # noqa: F401
from own_losses import with_a_hook, with_a_term  # noqa: F401
from runs import sft
from safetensors.torch import save_file
from saving_cases import largest_load, out_of_memory_in_an_answer, sharded, sharded_and_crashing, stopped  # noqa: F401
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, DistributedSampler

import shardtune
from shardtune.averaging.weight_average import WeightAverage
from shardtune.model.fast import tiled_mlp
from shardtune.model.fast.fused_projections import Call
from shardtune.model.hf_compat import is_loaded
from shardtune.run.context import Run


def recipe(tile=tiled_mlp.TILE, **options):
    with mock.patch.object(tiled_mlp, "TILE", tile):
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
        if frame.f_code.co_qualname.endswith("Backend.step") and event == "call":
            trainer = frame.f_back.f_locals["self"]
            trained = [p for group in trainer.groups for p in group["params"]]
            found["whole_gradients"] = sum(p.grad.numel() for p in trained if p.grad is not None)
        if frame.f_code.co_qualname == "RecipeOutput.on_end" and event == "call":
            trainer = frame.f_locals["trainer"]
            found["base"] = stored(p for p in trainer.model.parameters() if not p.requires_grad)
            found["adapter"] = stored(p for p in trainer.model.parameters() if p.requires_grad)
            found["moments"] = sum(state["exp_avg"].numel() for state in trainer.state.optimizer.state.values())

    sys.setprofile(watch)
    try:
        sft(**options)
    finally:
        sys.setprofile(None)
    return found


def held_while_loading(**options):
    """The most elements of the base's layers that are ever whole at once, and those that stay so, until `wrap`."""
    seen, most, found = weakref.WeakSet(), [0], []

    def whole():
        weights = {weight for module in seen for weight in module.parameters(recurse=False) if weight.ndim > 1}
        tensors = weights | {getattr(weight, "CB", None) for weight in weights} - {None}
        return sum(tensor.numel() for tensor in tensors if not tensor.is_meta)

    def note(module, name, parameter):
        if is_loaded(parameter) and len(parameter) != 261:
            seen.add(module)
            most.append(whole() + parameter.numel())

    def wrap(*arguments, stock=Run.wrap):
        found.extend([max(most), whole()])
        return stock(*arguments)

    with register_module_parameter_registration_hook(note), mock.patch.object(Run, "wrap", wrap):
        sft(**options)
    return found


def bytes_held(**options):
    """This rank's bytes, by kind, at their most after any backward pass. `others` is the rest that Python sees."""
    found, step = {}, shardtune.Trainer._step
    gc.collect()

    def alive():
        return [item for item in gc.get_objects() if issubclass(type(item), torch.Tensor)]

    def storages(tensors):
        every = (t.untyped_storage() for t in tree_leaves([*tensors]) if torch.is_tensor(t) and not t.is_meta)
        return {storage.data_ptr(): storage.nbytes() for storage in every}

    def measure(trainer):
        parameters, backend = [*trainer.model.parameters()], trainer._backend
        zero, states = getattr(backend, "_zero", None), [getattr(p, "quant_state", None) for p in parameters]
        kinds = {
            "weights": [
                [[getattr(p, "ds_tensor", p.data), getattr(p, "SCB", None)] for p in parameters],
                [getattr(p, "ds_secondary_tensor", None) for p in parameters],
                [[state.absmax, state.state2.absmax] for state in states if state],
            ],
            "gradients": [
                [p.grad for p in parameters],
                *(
                    getattr(zero, name, None)
                    for name in ("averaged_gradients", "all_grad_tensors", "grad_partitions_flat_buffer")
                ),
            ],
            "optimizer": [backend.masters(), backend.optimizer_states()],
            "average": [part._running.tensors for part in trainer.state.parts.values()],
            "others": alive(),
        }
        seen = set(storages(earlier))
        for kind, parts in kinds.items():
            own = {place: size for place, size in storages(parts).items() if place not in seen}
            found[kind] = max(found.get(kind, 0), sum(own.values()))
            seen |= own.keys()

    def watched(trainer, *arguments):
        accumulate = partial(type(trainer._backend).accumulate, trainer._backend)
        trainer._backend.accumulate = lambda *batch: (accumulate(*batch), measure(trainer))[0]
        return step(trainer, *arguments)

    earlier = alive()
    with mock.patch.object(shardtune.Trainer, "_step", watched):
        sft(**options)
    return found


class Collectives(TorchDispatchMode):
    """Each one that reaches torch: its name, and the bytes of each argument that holds tensors."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.namespace == "c10d":
            sizes = [sum(leaf.nbytes for leaf in tree_leaves(arg) if torch.is_tensor(leaf)) for arg in args]
            self.seen.append([str(operation), *filter(None, sizes)])
        return operation(*args, **(kwargs or {}))


def communicating(node=None, late=0, large=2**20, **options):
    """Each step's collectives, and the most frozen elements that were whole at once. Rank 1 starts each one `late`."""
    step, backward, steps, whole, frozen = shardtune.Trainer._step, Call.input_gradient, [], [0], []

    def watched(trainer, *arguments):
        frozen[:] = [parameter for parameter in trainer.model.parameters() if not parameter.requires_grad]
        time.sleep(late * (os.environ["RANK"] == "1"))
        with Collectives() as collectives:
            line = step(trainer, *arguments)
        steps.append(collectives.seen)
        return line

    def counting(*arguments):
        whole.append(sum(parameter.numel() for parameter in frozen))
        return backward(*arguments)

    with (
        mock.patch.dict(os.environ, {"LOCAL_WORLD_SIZE": str(node)} if node else {}),
        mock.patch.object(shardtune.Trainer, "_step", watched),
        mock.patch("shardtune.distributed.buffers.LARGE", large),
        mock.patch.object(Call, "input_gradient", counting),
    ):
        sft(**options)
    return {"steps": steps, "whole": max(whole)}


def averaged(**options):
    """Runs the recipe, and saves what this rank saw: the whole weights after every step, and in the end."""
    fit, seen = shardtune.Trainer.fit, {}

    def watched(trainer):
        def look(label):
            for name, parameter in trainer.model.named_parameters():
                if parameter.requires_grad:
                    seen[f"{label}/{name}"] = trainer._backend.whole(parameter)

        lines = fit(trainer, on_step=lambda line: look(line["step"]))
        look("end")
        return lines

    with mock.patch.object(shardtune.Trainer, "fit", watched):
        sft(**options)
    save_file(seen, Path(options["output_dir"], f"rank{os.environ['RANK']}.safetensors"))


def collectives_of_a_snapshot(**options):
    found, snapshot = [], WeightAverage.snapshot

    def watched(average):
        with torch.profiler.profile() as profile:
            snapshot(average)
        found.append([event.name for event in profile.events() if event.name.startswith(("c10d", "gloo"))])

    with mock.patch.object(WeightAverage, "snapshot", watched):
        sft(**options)
    return found


def own_mlp(**settings):
    return mlp.by_shardtune(**settings)


def own_mlp_gone_wrong(fault):
    model, optimizer, _ = mlp.build()
    data, options, rank = (
        mlp.loader(),
        {"zero_stage": 0, "global_batch_size": 2, "swa_start": 1},
        int(os.environ["RANK"]),
    )
    if fault == "sampler":
        data = DataLoader(mlp.TRAIN, batch_size=4, sampler=DistributedSampler(mlp.TRAIN, 2, rank))
    if fault == "optimizer":
        optimizer, options["zero_stage"] = torch.optim.Adafactor(model.parameters()), 2
    trainer = shardtune.Trainer(model, mlp.squared_error, data, shardtune.TrainOptions(**options), optimizer=optimizer)
    trainer.fit(on_step=lambda _: model[3].bias.data.add_(rank))


def own_statistics(**options):
    """At rate 0 the weights stay, so the statistics must be those of one process."""
    model = mlp.build(batch_norm=True)[0]
    settings = shardtune.TrainOptions(learning_rate=0, global_batch_size=3, swa_start=1, **options)
    shardtune.Trainer(model, mlp.squared_error, mlp.loader(iterable=True), settings).fit()
    return {name: buffer.tolist() for name, buffer in model.named_buffers()} | {"momentum": model[1].momentum}


def own_plateau():
    """The metric rises on one rank and falls on the other."""
    model, optimizer, scheduler = mlp.build(interval="plateau")
    values = iter([[4, 4, 4, 4, 4], [8, 1, 9, 9, 9]][int(os.environ["RANK"])])
    settings = shardtune.TrainOptions(global_batch_size=5, num_train_epochs=5)
    parts = {"scheduler": scheduler, "scheduler_interval": "epoch", "monitor": lambda _: next(values)}
    lines = shardtune.Trainer(model, mlp.squared_error, mlp.loader(), settings, optimizer=optimizer, **parts).fit()
    return [line["lr"]["group_0"] for line in lines]


def main(functions):
    folder, results = Path(sys.argv[1]), {}
    signatures.compare_every_collective(folder)
    for case, (function, arguments) in json.loads((folder / "cases.json").read_text()).items():
        gc.freeze()  # or every collection, of which DeepSpeed asks for several, goes through all the libraries
        print(f"== {case}", flush=True)
        try:
            results[case] = functions[function](**arguments)
        except (shardtune.UserError, shardtune.TrainingError) as error:
            results[case] = {"error": str(error)}
        gc.collect()
    (folder / f"rank{os.environ['RANK']}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(globals())
