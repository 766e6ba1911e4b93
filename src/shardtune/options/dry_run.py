"""The options of a dry run."""

from typing import ClassVar, Self

from pydantic import model_validator

from shardtune.options.fields import Language, Options, option


class DryRunOptions(Options):
    title: ClassVar[dict[Language, str]] = {"en": "Dry run", "zh": "试运行"}

    dry_run: bool = option(
        False,
        "Print the run's plan and its memory, and train nothing. Needs no GPU, and downloads no weights.",
        "只打印训练计划和显存估计，不训练。无需 GPU，也不下载权重。",
    )
    nodes: int = option(1, "With dry_run: the machines to plan for.", "配合 dry_run：按多少个节点估计。", ge=1)
    gpus_per_node: int | None = option(
        None,
        "With dry_run: the GPUs of each machine. 0 is one rank on its CPU. Unset: the launch's ranks, or 1.",
        "配合 dry_run：每个节点的 GPU 数；0 表示在 CPU 上运行一个进程。默认为启动时的进程数或 1。",
        ge=0,
    )
    gpu_memory: float = option(
        80, "The memory of one device in GiB, which a dry run plans for.", "单个设备的显存（GiB），供试运行估计。", gt=0
    )

    @model_validator(mode="after")
    def _plans_need_a_dry_run(self) -> Self:
        if not self.dry_run and (idle := [name for name in DryRunOptions.model_fields if self.changed(name)]):
            raise ValueError(f"{idle[0]} has no effect without dry_run. A run's ranks come from its launcher.")
        return self
