"""The options of the data."""

from typing import Annotated, ClassVar, Self

from pydantic import field_validator, model_validator

from shardtune.errors import suggestion
from shardtune.options.fields import Alternatives, Language, Options, Pairs, Paths, option

COLUMN_ROLES = ("prompt", "query", "response", "system", "history", "messages", "tools")


class DataOptions(Options):
    title: ClassVar[dict[Language, str]] = {"en": "Data", "zh": "数据"}
    alternatives: ClassVar[Alternatives] = ((("eval_dataset",), ("val_size",)),)

    dataset: Paths = option(
        ..., "JSON or JSON Lines files, separated by commas.", "JSON 或 JSON Lines 文件，用逗号分隔。", min_length=1
    )
    columns: Annotated[dict[str, str], Pairs] = option(
        {},
        "Which field holds what, where the layout is not detected: prompt=question,response=answer.",
        "无法自动识别格式时，指定各字段的含义，如 prompt=question,response=answer。",
    )
    template: str = option(
        "auto",
        "auto (the tokenizer's chat template), default, or a Jinja file.",
        "auto（分词器自带的对话模板）、default，或一个 Jinja 文件。",
        min_length=1,
    )
    system: str | None = option(
        None, "A system message for the rows that have none.", "为没有系统消息的样本添加的系统消息。"
    )
    cutoff_len: int = option(2048, "Cut each row to this many tokens.", "每条样本最多保留的 token 数。", ge=2)
    max_samples: int | None = option(
        None, "Read only the first rows of each training file.", "每个训练文件只读取前若干条样本。", ge=1
    )
    eval_dataset: Paths = option((), "Files to evaluate on, separated by commas.", "用于评估的文件，用逗号分隔。")
    val_size: float = option(
        0.0,
        "Hold out rows for evaluation: a fraction below 1, or a count.",
        "留作评估的样本：小于 1 时为比例，否则为条数。",
        ge=0,
    )
    train_on_prompt: bool = option(
        False, "Train on every token, not only the assistant's.", "训练所有 token，而不只是助手的回复。"
    )
    mask_history: bool = option(False, "Train on the assistant's last turn only.", "只训练助手的最后一轮回复。")
    skip_bad_rows: bool = option(
        False, "Count and skip malformed rows instead of stopping.", "跳过格式有误的样本并计数，而不是报错退出。"
    )

    @field_validator("columns")
    @classmethod
    def _known_roles(cls, columns: dict[str, str]) -> dict[str, str]:
        for role in columns:
            if role not in COLUMN_ROLES:
                raise ValueError(f"{role} is not one of {', '.join(COLUMN_ROLES)}.{suggestion(role, COLUMN_ROLES)}")
        return columns

    @field_validator("val_size")
    @classmethod
    def _fraction_or_count(cls, size: float) -> float:
        if size > 1 and size != int(size):
            raise ValueError("should be a fraction below 1 or a whole number of rows")
        return size

    @model_validator(mode="after")
    def _data_choices_agree(self) -> Self:
        self.refuse_together("eval_dataset", "val_size")
        if self.train_on_prompt and self.mask_history:
            raise ValueError("train_on_prompt trains every token and mask_history only the last turn. Give only one.")
        return self
