"""Building an adapted model as a recipe does. As a script, it does so on each rank for every case in a folder."""

import json
import os
import sys
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from unittest import mock

import libraries  # noqa: F401
import torch
from peft.utils.integrations import gather_params_ctx
from runs import RECIPES, ROOT, flags
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from shardtune.distributed.cluster import join_cluster
from shardtune.distributed.wrapping import partitioning
from shardtune.errors import UserError
from shardtune.model import tuned as adapters
from shardtune.model.base_model import load_model, partitioned_on_arrival
from shardtune.model.lora import decompositions
from shardtune.model.spec import ModelSpec
from shardtune.options.command_line import parse_options
from shardtune.options.sharding import resolve_sharding

UNREAD = {"dataset": ROOT / "examples" / "tickets_train.jsonl", "output_dir": "unused"}


def build(before_each=lambda: None, recipe="sft", resumed=None, **settings):
    """The adapted layers' tensors, and what this process did for them."""
    options = parse_options(RECIPES[recipe], flags(**UNREAD, **settings))
    options, cluster = join_cluster(*resolve_sharding(options))
    spec = ModelSpec.of(options, AutoModelForCausalLM)
    facts = {"decomposed": [], "devices": []}

    def watching(function):
        def watched(matrix, *arguments):
            before_each()
            facts["decomposed"].append(matrix.double().sum().item())
            facts["devices"].append(matrix.device.type)
            return function(matrix, *arguments)

        return watched

    with ExitStack() as stack:
        for name in ("principal", "sketched_principal", "orthonormal"):
            stack.enter_context(mock.patch.object(decompositions, name, watching(getattr(decompositions, name))))
        loads = stack.enter_context(mock.patch.object(adapters, "load_pretrained", wraps=adapters.load_pretrained))
        stack.enter_context(partitioning(cluster, spec.loading_dtype, partitioned_on_arrival(spec)))
        tuned = adapters.make_trainable(load_model(spec, cluster.device), spec, resumed)
        tensors = {}
        for name, parameter in tuned.model.named_parameters():
            if "lora_" in name or ("base_layer" in name and parameter.is_floating_point()):
                facts["is_partitioned"] = facts.get("is_partitioned") or not parameter.numel()
                with gather_params_ctx(parameter, modifier_rank=None):
                    tensors[name] = parameter.detach().to("cpu", copy=True)
    return tensors, facts | {"unquantised_copies": loads.call_count}


def main(folder):
    rank, results, meeting = os.environ.get("RANK", "0"), {}, []

    def meet():
        """Passes only if the other rank is about to decompose a layer too."""
        meeting[:] = meeting or [torch.distributed.new_group(backend="gloo", timeout=timedelta(seconds=60))]
        torch.distributed.barrier(meeting[0])

    for case, settings in json.loads((folder / "cases.json").read_text()).items():
        try:
            tensors, results[case] = build(*[meet] * settings.pop("meet", False), **settings)
            save_file(tensors, folder / f"{case}-{rank}.safetensors")
        except UserError as error:
            results[case] = {"error": str(error)}
    (folder / f"rank{rank}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
