"""All ranks have the same software."""

import hashlib
import platform
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from shardtune.distributed.devices import driver_version
from shardtune.doctor.check import Result, Target

_PACKAGES = ("shardtune", "accelerate", "deepspeed", "transformers", "peft", "tokenizers", "safetensors", "datasets")
_SHOWN = ("shardtune", "torch", "deepspeed", "transformers", "peft", "CUDA", "NCCL", "driver")


def installed() -> dict[str, str | None]:
    """Needs no other rank."""
    has_nccl = torch.cuda.is_available() and torch.distributed.is_nccl_available()
    return {
        "Python": platform.python_version(),
        "torch": str(torch.__version__),
        **{name: _version(name) for name in (*_PACKAGES, "bitsandbytes")},
        "shardtune's source": _source_digest(),
        "CUDA": torch.version.cuda,
        "NCCL": ".".join(map(str, torch.cuda.nccl.version())) if has_nccl else None,
        "driver": driver_version(),
    }


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _source_digest() -> str:
    """Two checkouts may have one version number."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:12]


class Versions:
    name = "versions"
    needs: tuple[str, ...] = ()

    def run(self, target: Target) -> Result:
        return judge_versions(target.cluster.gather(installed()), target)


def judge_versions(found: list[dict[str, str | None]], target: Target) -> Result:
    first, differences = found[0], {}
    for name in first:
        if odd := [rank for rank, own in enumerate(found) if own.get(name) != first[name]]:
            alike = target.name(rank for rank in odd if found[rank].get(name) == found[odd[0]].get(name))
            differences[name] = (
                f"{name} is {first[name]} for {target.name([0])}, and {found[odd[0]].get(name)} for {alike}."
            )
    facts = {"rank_0": first, "unlike_rank_0": {rank: own for rank, own in enumerate(found) if own != first}}
    if differences:  # nodes often get a new driver one by one, and work together all the same
        return Result("warning" if [*differences] == ["driver"] else "failed", " ".join(differences.values()), facts)
    return Result("ok", ", ".join(f"{name} {first[name]}" for name in _SHOWN if first.get(name)), facts)
