"""The options of `shardtune webui`, and those that only its form has."""

from typing import ClassVar, Literal

from shardtune.options.fields import Language, Options, option


class WebuiOptions(Options):
    title: ClassVar[dict[Language, str]] = {"en": "Web form", "zh": "网页界面"}

    port: int | None = option(
        None,
        "The port on 127.0.0.1. Unset: 7860, or a free one.",
        "127.0.0.1 上的端口。默认 7860，被占用时另选。",
        ge=0,
        le=65535,
    )
    language: Language = option("en", "The language that the page opens in.", "页面打开时使用的语言。")
    state_dir: str | None = option(
        None,
        "Where the page keeps its runs' settings and logs. SLURM's nodes must see it. Unset: ~/.local/state/shardtune.",
        "保存各次运行的设置和日志的位置，SLURM 节点须能访问。默认为 ~/.local/state/shardtune。",
        min_length=1,
    )


class LaunchOptions(Options):
    title: ClassVar[dict[Language, str]] = {"en": "Launch", "zh": "启动方式"}

    launcher: Literal["local", "slurm"] = option(
        "local", "Train on this machine, or queue the run with SLURM.", "在本机训练，或通过 SLURM 排队。"
    )
    num_processes: int = option(
        1, "Ranks on this machine: one for each GPU to use.", "本机的进程数：每个要使用的 GPU 一个。", ge=1
    )
