"""The content of `summary.json`."""

import platform
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from shardtune.distributed.cluster import Cluster
from shardtune.engine.trainer import Line, evaluated
from shardtune.output.folder import FORMAT_VERSION

_PACKAGES = ("shardtune", "torch", "accelerate", "deepspeed", "transformers", "peft", "bitsandbytes")


def summarise(lines: Sequence[Line], cluster: Cluster, facts: dict[str, Any]) -> dict[str, Any]:
    """`lines` are the whole run's metrics. Every rank must call this."""
    steps = [line for line in lines if "loss" in line]
    live, average = evaluated(lines[-1]), evaluated(lines[-1], "eval_swa_")
    # A bare eval_ is always of the result.
    parts = {"initial_eval_": evaluated(lines[0]), "eval_": average or live, "last_eval_": live if average else {}}
    evaluations = {prefix + name: value for prefix, figures in parts.items() for name, value in figures.items()}
    tokens = sum(line["tokens"] for line in steps)
    return {
        "format_version": FORMAT_VERSION,
        "world_size": cluster.world_size,
        "zero_stage": cluster.sharding.stage,
        "device": cluster.device.type,
        "dtype": cluster.dtype,
        **facts,
        "loss": next((line["loss"] for line in reversed(steps) if line["loss"] is not None), None),
        **evaluations,
        **{key: value for key, value in lines[-1].items() if key.startswith("swa_")},
        "tokens": tokens,
        "tokens_per_second": tokens / sum(line["seconds"] for line in steps),
        "peak_memory_bytes": cluster.peak_memory(),
        **_traffic(cluster),
        "versions": {"python": platform.python_version(), **{name: version(name) for name in _PACKAGES}},
    }


def _traffic(cluster: Cluster) -> dict[str, Any]:
    """Of the steps that this launch has run."""
    if cluster.world_size == 1 or not (steps := cluster.traffic.steps):
        return {}
    return {
        "communicated_bytes_per_step": round(cluster.traffic.bytes / steps),
        "idle_seconds_per_step": cluster.gather(cluster.traffic.seconds / steps),
    }
