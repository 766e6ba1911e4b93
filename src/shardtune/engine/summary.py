"""The content of `summary.json`."""

import platform
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from shardtune.data.examples import Examples
from shardtune.engine.cluster import Cluster
from shardtune.engine.folder import FORMAT_VERSION
from shardtune.engine.trainer import Line

_PACKAGES = ("shardtune", "torch", "accelerate", "deepspeed", "transformers", "peft", "bitsandbytes")


def summarise(lines: Sequence[Line], data: Examples, cluster: Cluster, facts: dict[str, Any]) -> dict[str, Any]:
    """`lines` are the whole run's metrics. Every rank must call this."""
    steps = [line for line in lines if "loss" in line]
    losses = (
        {"initial_eval_loss": lines[0]["eval_loss"], "eval_loss": lines[-1]["eval_loss"]} if data.evaluation else {}
    )
    if "eval_swa_loss" in lines[-1]:  # eval_loss is always that of the result
        losses |= {"last_eval_loss": losses["eval_loss"], "eval_loss": lines[-1]["eval_swa_loss"]}
    tokens = sum(line["tokens"] for line in steps)
    return {
        "format_version": FORMAT_VERSION,
        "world_size": cluster.world_size,
        "zero_stage": cluster.sharding.stage,
        "device": cluster.device.type,
        "dtype": cluster.dtype,
        **facts,
        "loss": steps[-1]["loss"],
        **losses,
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
