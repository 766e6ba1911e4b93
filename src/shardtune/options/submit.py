"""The options of `shardtune submit`."""

import re
import shlex
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, field_validator, model_validator

from shardtune.options.fields import Language, Options, option

_TIME = re.compile(r"(?:(?P<days>[0-9]+)-)?(?P<clock>[0-9]+(?::[0-9]+){0,2})")
_USUAL_WARNING = 300
# sbatch's flags that decide the ranks or the requeueing, with the option that stands for each.
_OWNED = {
    r"-N.*|--nodes": "nodes",
    r"-G.*|--gpus|--gpus-per-node|--gpus-per-task|--gres=.*gpu.*|-n.*|--ntasks|--ntasks-per-node": "gpus_per_node",
    r"-t.*|--time": "time",
    r"--signal": "warning_seconds",
}


def _words(value: Any) -> Any:
    return tuple(shlex.split(value)) if isinstance(value, str) else value


def seconds_in(time: str) -> int:
    """Of a SLURM time: minutes, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    if not (found := _TIME.fullmatch(time)):
        raise ValueError("should be minutes, hours:minutes:seconds or days-hours")
    parts = [int(part) for part in found["clock"].split(":")]
    units = (3600, 60, 1) if found["days"] or len(parts) == 3 else (60, 1)
    return int(found["days"] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


class SubmitOptions(Options):
    title: ClassVar[dict[Language, str]] = {"en": "SLURM", "zh": "SLURM"}

    nodes: int = option(1, "The number of machines.", "节点数。", ge=1)
    gpus_per_node: int = option(
        0,
        "GPUs on each machine, with one rank for each. With 0, no GPU is asked for, and each machine runs one rank.",
        "每个节点的 GPU 数，每个 GPU 一个进程。为 0 时不申请 GPU，每个节点一个进程。",
        ge=0,
    )
    gpu_type: str | None = option(None, "The kind of GPU, such as a100.", "GPU 型号，如 a100。", min_length=1)
    time: str | None = option(
        None,
        "The time limit, as sbatch takes it: 4:00:00. A run that needs longer saves and is requeued.",
        "时间上限，格式同 sbatch，如 4:00:00。未完成的运行会保存并重新排队。",
    )
    warning_seconds: int | None = option(
        None,
        "Stop and save this long before the time limit. Unset: 300, or half of a limit under 10 minutes.",
        "在到达时间上限前多少秒停止并保存。默认 300；上限不足 10 分钟时为其一半。",
        ge=1,
        le=65535,
    )
    partition: str | None = option(None, "The SLURM partition.", "分区。", min_length=1)
    account: str | None = option(None, "The account to charge.", "计费账户。", min_length=1)
    sbatch_args: Annotated[tuple[str, ...], BeforeValidator(_words)] = option(
        (),
        "More flags for sbatch, as one value: --sbatch_args='--qos=high --mem=0'.",
        "传给 sbatch 的其他参数，写成一个值，如 --sbatch_args='--qos=high --mem=0'。",
    )
    print: bool = option(
        False, "After the checks, print the sbatch command and submit nothing.", "检查后只打印 sbatch 命令，不提交。"
    )

    @property
    def warning(self) -> int:
        limit = seconds_in(self.time or "0")
        return self.warning_seconds or min(_USUAL_WARNING, limit // 2) or _USUAL_WARNING

    @field_validator("time")
    @classmethod
    def _is_a_time(cls, time: str | None) -> str | None:
        seconds_in(time or "0")
        return time

    @field_validator("sbatch_args")
    @classmethod
    def _leaves_the_ranks_alone(cls, words: tuple[str, ...]) -> tuple[str, ...]:
        for word in words:
            if word.lower() in ("--no-requeue", "--export=none"):
                raise ValueError(f"the job needs to be requeued and to have this environment, so {word} cannot be used")
            for pattern, name in _OWNED.items():
                if re.fullmatch(f"({pattern})(=.*)?", word):
                    raise ValueError(f"{word} is set by --{name}")
        return words

    @model_validator(mode="after")
    def _warned_within_the_limit(self) -> Self:
        if self.gpu_type and not self.gpus_per_node:
            raise ValueError("gpu_type has no effect without gpus_per_node.")
        if self.warning >= (seconds_in(self.time or "0") or 65536):
            raise ValueError(f"warning_seconds is {self.warning}, which leaves nothing of the time limit {self.time}.")
        return self
