"""The options of the data tools. A run's own YAML serves as their --config."""

import os
import warnings
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, model_validator

from shardtune.options.data import DataOptions, DataRules
from shardtune.options.fields import Language, Options, Place, option
from shardtune.options.losses import LabelOptions
from shardtune.options.model import PretrainedOptions
from shardtune.options.scripts import shipped_recipes


def _file_or_switch(usual: str) -> BeforeValidator:
    def read(value: Any) -> str | None:
        name = {"true": usual, "false": None}.get(str(value).lower(), value)
        name = name and os.path.expanduser(str(name))
        if name and not os.path.isdir(os.path.dirname(name) or "."):
            raise ValueError(f"there is no folder {os.path.dirname(name)}")
        return name

    return BeforeValidator(read)


class RecipeChoice(DataOptions, LabelOptions):
    """The data of one of the shipped recipes."""

    recipe: Literal[*shipped_recipes()] = option(  # type: ignore[valid-type]
        "sft",
        "The task: sft (conversations), pretrain (plain documents), classify, dpo (preference pairs), kto (good and "
        "bad answers), reward (a reward model) or distill (from a teacher).",
        "任务类型：sft（对话）、pretrain（纯文本）、classify（分类）、dpo（偏好对）、kto（好坏反馈）、"
        "reward（奖励模型）或 distill（蒸馏）。",
    )

    @property
    def task(self) -> Any:
        return shipped_recipes()[self.recipe].task

    def rules(self) -> DataRules:
        rules: DataRules = self.task.options.data_rules
        return rules

    @model_validator(mode="after")
    def _has_labels(self) -> Self:
        if "problem_type" not in self.task.options.model_fields:
            self.refuse_idle(LabelOptions, ["problem_type"], "recipe classify")
        return self


class ToolOptions(PretrainedOptions):
    title: ClassVar[dict[Language, str]] = {"en": "Tokenizer", "zh": "分词器"}
    shares_config_with: ClassVar[tuple[type[Options], ...]] = (
        *(script.options for script in shipped_recipes().values()),
    )

    adapter_name_or_path: Place | None = option(
        None,
        "An adapter that is to be continued. Its template applies, as in training.",
        "要继续训练的适配器；与训练时一样，沿用它的模板。",
        min_length=1,
    )
    seed: int = option(
        42, "Decides the held-out rows, as in training.", "决定验证集划分，与训练时一致。", ge=0, lt=2**32
    )


with warnings.catch_warnings(action="ignore"):  # `json` is also a retired method of pydantic's models

    class LengthReport(Options):
        title: ClassVar[dict[Language, str]] = {"en": "Report", "zh": "报告"}
        may_stand_alone: ClassVar[tuple[str, ...]] = ("plot", "json")

        interval: int = option(1000, "The width of a bucket, in tokens.", "每个区间的宽度（token 数）。", ge=1)
        plot: Annotated[str | None, _file_or_switch("length_cdf.png")] = option(
            None,
            "Draw the distribution into this PNG, SVG or PDF file. Without a value: length_cdf.png.",
            "把分布图画到该 PNG、SVG 或 PDF 文件；不带值时为 length_cdf.png。",
        )
        json: Annotated[str | None, _file_or_switch("length_cdf.json")] = option(  # type: ignore[assignment]
            None,
            "Save the statistics in this file. Without a value: length_cdf.json.",
            "把统计结果保存到该文件；不带值时为 length_cdf.json。",
        )

    class LengthCdfOptions(ToolOptions, RecipeChoice, LengthReport):
        @model_validator(mode="after")
        def _outputs_are_safe(self) -> Self:
            if self.plot and not self.plot.lower().endswith((".png", ".svg", ".pdf")):
                raise ValueError(f"--plot {self.plot!r} should end in .png, .svg or .pdf.")
            return self


class CheckReport(Options):
    title: ClassVar[dict[Language, str]] = {"en": "Report", "zh": "报告"}
    may_stand_alone: ClassVar[tuple[str, ...]] = ("save_images",)

    samples: int = option(3, "Rows to show, spread over the data.", "展示的样本数，均匀取自数据。", ge=0)
    save_images: Annotated[str | None, _file_or_switch("images.png")] = option(
        None,
        "Draw those rows' images, as they are decoded, into this new PNG file. Without a value: images.png.",
        "把这些样本的图片按解码后的样子画到这个新的 PNG 文件；不带值时为 images.png。",
    )


class CheckDataOptions(ToolOptions, RecipeChoice, CheckReport):
    pass
