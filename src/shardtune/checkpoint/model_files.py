"""Writing the trained model in its stock form: by the first rank, or a large whole model by all ranks."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from shardtune.checkpoint.staging import Staging
from shardtune.distributed.cluster import Cluster
from shardtune.errors import TrainingError
from shardtune.model.hf_compat import as_stored, stored_together
from shardtune.model.results import AdaptedModel, FullModel
from shardtune.model.rounding import sample
from shardtune.output.atomic import writing
from shardtune.shapes import count_elements

Weights = Iterable[tuple[str, Tensor]]  # each trained one whole, on every rank


def write_model(tuned: FullModel | AdaptedModel, weights: Weights, staged: Staging, cluster: Cluster) -> None:
    """Every rank must call this."""
    if staged.is_sharded and isinstance(tuned, FullModel):
        _write_shards(tuned, _finite(weights), staged, cluster)
        return
    own = {name: weight.to("cpu", copy=True) for name, weight in _finite(weights) if cluster.is_first}
    with cluster.together(), writing(staged.path.parent):
        if cluster.is_first:
            tuned.save(own, staged.path)


def _finite(weights: Weights) -> Iterator[tuple[str, Tensor]]:
    for name, weight in weights:
        if not weight.isfinite().all():
            raise TrainingError("The last update made the weights non-finite, so they were not saved.")
        yield name, weight


def _writers(model: Any, ranks: int) -> dict[str, int]:
    """The rank that writes each trained weight. Those that get any are the first ones."""
    groups: dict[str, dict[str, Tensor]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            groups.setdefault(stored_together(name), {})[name] = parameter
    loads, writers = [0] * ranks, dict[str, int]()
    for group in sorted(groups.values(), key=lambda group: -count_elements(group.values())):
        rank = loads.index(min(loads))
        loads[rank] += count_elements(group.values())
        writers |= dict.fromkeys(group, rank)
    return writers


def _write_shards(tuned: FullModel, weights: Weights, staged: Staging, cluster: Cluster) -> None:
    """As the shards and the index that `save_pretrained` makes of a large model."""
    writers, own, samples = _writers(tuned.model, cluster.world_size), {}, {}
    for name, weight in weights:
        samples[name] = sample(weight), weight.numel()
        if writers[name] == cluster.rank:
            own[name] = weight.to("cpu", copy=True)
    dtype, sizes = tuned.saved_dtype(samples), {}
    with cluster.together(), writing(staged.path.parent):
        if cluster.is_first:  # first of all, since Transformers deletes the shards that it finds
            tuned.write({}, dtype, staged.path)
    file = f"model-{cluster.rank + 1:05}-of-{max(writers.values()) + 1:05}.safetensors"
    with cluster.together(), writing(staged.path.parent):
        if own:
            stored = as_stored(tuned.model, tuned.state_dict(own, dtype, has_the_rest=cluster.is_first))
            save_file(stored, staged.path / file, {"format": "pt"})
            staged.own.append(staged.path / file)
            sizes = {name: tensor.nbytes for name, tensor in stored.items()}
    written = cluster.gather((file, sizes))
    with cluster.together(), writing(staged.path.parent):
        if cluster.is_first:
            _write_index(written, staged.path)


def _write_index(written: list[tuple[str, dict[str, int]]], folder: Path) -> None:
    index = {
        "metadata": {"total_size": sum(sum(sizes.values()) for _, sizes in written)},
        "weight_map": {name: file for file, sizes in written for name in sizes},
    }
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2, sort_keys=True) + "\n", "utf-8")
