"""The options of the output folder and the trackers."""

from typing import ClassVar

from pydantic import field_validator

from shardtune.options.fields import Language, Names, Options, option


class OutputOptions(Options):
    title: ClassVar[dict[Language, str]] = {"en": "Output", "zh": "输出"}

    output_dir: str = option(..., "The folder for the result and the logs.", "保存结果和日志的文件夹。", min_length=1)
    overwrite_output_dir: bool = option(
        False,
        "Replace an earlier run in output_dir. Only files that shardtune wrote are removed.",
        "覆盖 output_dir 中已有的运行结果；只删除 shardtune 写入的文件。",
    )
    report_to: Names = option(
        (),
        "Accelerate's trackers to log to, such as tensorboard,wandb.",
        "要上报到的 Accelerate 跟踪器，如 tensorboard,wandb。",
    )

    @field_validator("report_to")
    @classmethod
    def _none_is_no_tracker(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name.lower() for name in names if name.lower() != "none"))
