"""The options of the data."""

import io
import os
from dataclasses import dataclass
from datetime import date
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, PositiveFloat, field_validator, model_validator

from shardtune.errors import UserError, suggestion
from shardtune.options.datasets import locate, read_registry
from shardtune.options.fields import Alternatives, Language, Names, Options, Pairs, Paths, Place, option, split_names
from shardtune.options.templates import SETTING_OPTIONS, TemplateName, Variables, family_of

_USUAL_DATASET_DIR = "data"  # LLaMA-Factory's
TEMPLATE_OPTIONS = ("template", "template_date", "system", *SETTING_OPTIONS)
TOKEN_OPTIONS = ("add_tokens", "add_special_tokens")
TURN_OPTIONS = ("train_on_prompt", "mask_history", "train_per_turn")
IMAGE_OPTIONS = ("image_max_pixels", "media_dir", "fetch_images")
IMAGE_ROLES = ("images", "image")
STREAMING_OPTIONS = ("streaming", "buffer_size")


@dataclass(frozen=True)
class DataRules:
    """What a task's row format can be told."""

    roles: tuple[str, ...]  # that `columns` may name
    unused: tuple[str, ...] = ()  # the data options that it cannot honour


CONVERSATIONS = DataRules(
    ("prompt", "query", "response", "system", "history", "messages", "tools", "text", *IMAGE_ROLES)
)


class DataOptions(Options):
    title: ClassVar[dict[Language, str]] = {"en": "Data", "zh": "数据"}
    alternatives: ClassVar[Alternatives] = ((("eval_dataset",), ("val_size",)),)

    recipe: str = "sft"  # the name of the task, as run.yaml and checkpoints record it
    dataset: Paths = option(
        ...,
        "The training data: files, folders, globs, Hub names (org/name:subset:split) or names in dataset_dir, "
        "separated by commas.",
        "文件、文件夹、通配符、Hub 名称（org/name:subset:split）或 dataset_dir 中登记的名称，用逗号分隔。",
        min_length=1,
    )
    dataset_dir: Place | None = option(
        None,
        "The folder of LLaMA-Factory's dataset_info.json. Unset: data, if that lists a name in dataset.",
        "LLaMA-Factory 的 dataset_info.json 所在的文件夹。未设置时，若 data 中登记了所给名称则使用 data。",
        min_length=1,
    )
    columns: Annotated[dict[str, str], Pairs] = option(
        {},
        "Which field holds what, where the layout is not detected: prompt=q,response=a, or text=body,label=class.",
        "无法自动识别格式时，指定各字段的含义，如 prompt=q,response=a 或 text=body,label=class。",
    )
    encoding: str | None = option(
        None,
        "The encoding of the data's text files, such as utf-8, cp1252 or gb18030. Unset, it is detected for each file.",
        "数据文本文件的编码，如 utf-8、cp1252 或 gb18030。未设置时逐个文件自动识别。",
    )
    mix_strategy: Literal["concat", "interleave_under", "interleave_over"] = option(
        "concat",
        "concat takes every row once. The others mix the sets by interleave_probs: an epoch ends with the first set "
        "that runs out (under), or with the last (over).",
        "concat 把每条样本各取一次；其余两种按 interleave_probs 混合，"
        "每轮在最先（under）或最后（over）用完的数据集处结束。",
    )
    interleave_probs: Annotated[tuple[PositiveFloat, ...], BeforeValidator(split_names)] = option(
        (),
        "Each set's share of the rows, in the order of dataset: 0.75,0.25 or 3,1. Unset, the shares are equal.",
        "各数据集所占的样本比例，顺序同 dataset，如 0.75,0.25 或 3,1。默认比例相同。",
    )
    template: TemplateName = option(
        "auto",
        "The chat template: auto (the tokenizer's own), default (LLaMA-Factory's plain one), a Jinja file, or "
        "LLaMA-Factory's name for the model's family.",
        "auto（分词器自带的对话模板）、default、一个 Jinja 文件，或 LLaMA-Factory 中该模型系列的模板名称。",
        min_length=1,
    )
    enable_thinking: bool | None = option(
        None,
        "The template's switch for reasoning. Unset: on for rows that have reasoning, else the template's default.",
        "模板的思考开关。未设置时，含思考过程的样本会开启，其余沿用模板的默认值。",
    )
    reasoning_effort: str | None = option(
        None,
        "For a template that takes one, such as low, medium or high in gpt-oss.",
        "模板支持时的推理强度，如 gpt-oss 的 low、medium 或 high。",
        min_length=1,
    )
    chat_template_kwargs: Variables = option(
        {},
        "Other variables of the template, such as preserve_thinking=true. A row's own take precedence.",
        "模板的其他变量，如 preserve_thinking=true。样本自带的变量优先。",
    )
    add_tokens: Names = option(
        (),
        "New tokens, separated by commas. Under LoRA, only their rows of the embeddings and the head are trained.",
        "新增的 token，用逗号分隔。使用 LoRA 时，嵌入层和输出层只训练这些 token 对应的行。",
    )
    add_special_tokens: Names = option(
        (),
        "As add_tokens, for tokens that are left out of decoded text.",
        "同 add_tokens，用于解码时会被略去的特殊 token。",
    )
    template_date: str | None = option(
        None,
        "The day for a template that prints one, as 2026-01-31. Unset: today, or that of the run that is resumed.",
        "模板中打印的日期，如 2026-01-31。默认为今天；恢复训练时沿用原来的日期。",
    )
    system: str | None = option(
        None, "A system message for the rows that have none.", "为没有系统消息的样本添加的系统消息。"
    )
    cutoff_len: int = option(
        2048,
        "The maximum sequence length: cut each row to this many tokens. Pre-training splits a longer document instead.",
        "每条样本最多保留的 token 数；预训练时改为把更长的文档切分。",
        ge=2,
    )
    image_max_pixels: int | None = option(
        None,
        "Scale larger images down to about so many pixels, which bounds their tokens. Unset: the processor's limit.",
        "把更大的图片缩小到约这么多像素，从而限制其 token 数。默认沿用处理器自身的上限。",
        ge=1,
    )
    media_dir: Place | None = option(
        None,
        "The folder that the paths of images start from. Unset: that of the data file, and then dataset_dir.",
        "图片相对路径的起始文件夹。默认先找数据文件所在的文件夹，再找 dataset_dir。",
        min_length=1,
    )
    fetch_images: bool = option(
        False,
        "Download the images that rows give as web addresses, once, before training.",
        "训练前把样本中以网址给出的图片下载一次。",
    )
    max_samples: int | None = option(
        None, "Read at most this many rows of each training set.", "每个训练集只读取前若干条样本。", ge=1
    )
    eval_dataset: Paths = option(
        (), "The evaluation data, given in the same way as dataset.", "用于评估的数据，写法同 dataset。"
    )
    val_size: float = option(
        0.0,
        "Hold out training rows as a validation set: a fraction below 1, or a count.",
        "留作评估的样本：小于 1 时为比例，否则为条数。",
        ge=0,
    )
    train_on_prompt: bool = option(
        False, "Train on every token, not only the assistant's.", "训练所有 token，而不只是助手的回复。"
    )
    mask_history: bool = option(False, "Train on the assistant's last turn only.", "只训练助手的最后一轮回复。")
    train_per_turn: bool = option(
        False,
        "Train each assistant turn, with its reasoning, in the context that it has at inference. For templates that "
        "drop the reasoning of earlier turns.",
        "在推理时的上下文中逐轮训练助手的回复及其思考过程。适用于会丢弃此前各轮思考过程的模板。",
    )
    skip_bad_rows: bool = option(
        False,
        "Count and skip malformed rows, and steps whose loss is not finite, instead of stopping.",
        "跳过格式有误的样本和损失不是有限值的训练步并计数，而不是报错退出。",
    )
    streaming: bool = option(
        False,
        "Read and tokenise the training data as it is needed, and store none.",
        "边训练边读取和分词，不存储训练数据。",
    )
    buffer_size: int = option(
        16384, "With streaming, shuffle so many rows at a time.", "配合 streaming：每次打乱的样本数。", ge=1
    )
    data_cache_dir: str | None = option(
        None,
        "Where tokens are cached. Unset: $SHARDTUNE_CACHE, or shardtune in $HF_HOME.",
        "分词结果的缓存位置。默认为 $SHARDTUNE_CACHE，或 $HF_HOME 下的 shardtune。",
        min_length=1,
    )
    preprocessing_num_workers: int | None = option(
        None,
        "Processes that tokenise. Unset: one for each core, up to 16.",
        "分词的进程数。默认每核一个，至多 16。",
        ge=1,
    )

    def rules(self) -> DataRules:
        return CONVERSATIONS

    @model_validator(mode="before")
    @classmethod
    def _usual_registry(cls, values: dict[str, Any]) -> dict[str, Any]:
        given = [split_names(values.get(key) or ()) for key in ("dataset", "eval_dataset")]
        names = [name for part in given if isinstance(part, list | tuple) for name in part if isinstance(name, str)]
        unfound = [name for name in names if not os.path.exists(name)]
        if "dataset_dir" not in values and unfound and read_registry(_USUAL_DATASET_DIR).keys() & unfound:
            return {**values, "dataset_dir": _USUAL_DATASET_DIR}
        return values

    @field_validator("template_date")
    @classmethod
    def _is_a_day(cls, day: str | None) -> str | None:
        return day and date.fromisoformat(day).isoformat()

    @field_validator("encoding")
    @classmethod
    def _is_an_encoding(cls, name: str | None) -> str | None:
        try:
            return None if name is None else io.TextIOWrapper(io.BytesIO(), name).encoding
        except LookupError:
            raise ValueError("should be one of Python's text encodings, such as utf-8, cp1252 or gb18030") from None

    @field_validator("val_size")
    @classmethod
    def _fraction_or_count(cls, size: float) -> float:
        if size > 1 and size != int(size):
            raise ValueError("should be a fraction below 1 or a whole number of rows")
        return size

    @model_validator(mode="after")
    def _data_choices_agree(self) -> Self:
        roles = self.rules().roles
        if unused := [name for name in self.rules().unused if self.changed(name) and not self._is_moot(name)]:
            raise ValueError(f"The recipe {self.recipe} cannot honour {', '.join(unused)}.")
        for role in self.columns:
            if role not in roles:
                raise ValueError(f"--columns: {role} is not one of {', '.join(roles)}.{suggestion(role, roles)}")
        self.refuse_together("eval_dataset", "val_size")
        if self.train_on_prompt and self.mask_history:
            raise ValueError("train_on_prompt trains every token and mask_history only the last turn. Give only one.")
        if self.train_per_turn and (self.train_on_prompt or self.mask_history):
            raise ValueError("train_per_turn trains every answer, so it excludes train_on_prompt and mask_history.")
        if self.changed("buffer_size") and not self.streaming:
            raise ValueError("buffer_size has no effect without streaming.")
        if self.streaming and 0 < self.val_size < 1:
            raise ValueError("A stream's size is not known, so with streaming val_size is a number of rows.")
        if self.streaming and self.fetch_images:
            raise ValueError("fetch_images downloads all images before training, so it cannot go with streaming.")
        for name in ("dataset_dir", "media_dir"):
            if (folder := getattr(self, name)) and not os.path.isdir(folder):
                raise ValueError(f"--{name}: there is no folder {os.path.abspath(folder)}.")
        for key in ("dataset", "eval_dataset"):
            for name in getattr(self, key):
                try:
                    if (entry := locate(name, self.dataset_dir)).is_ranking and "chosen" not in roles:
                        raise UserError(f"{name} holds preferences (ranking), which are for the recipe dpo.")
                    if entry.is_feedback and not {"response", "label"} <= {*roles}:
                        raise UserError(f"{name} holds good and bad answers (kto_tag), which are for the recipe kto.")
                except UserError as error:
                    raise ValueError(f"--{key}: {error}") from None
        return self

    def _is_moot(self, name: str) -> bool:
        """LLaMA-Factory's files have these in every stage, also where no template is applied."""
        return name in ("enable_thinking", "image_max_pixels") or (
            name == "template" and bool(self.template == "default" or family_of(self.template))
        )

    @model_validator(mode="after")
    def _mixture_fits(self) -> Self:
        if self.interleave_probs and self.mix_strategy == "concat":
            raise ValueError("interleave_probs has no effect without mix_strategy interleave_under or interleave_over.")
        if self.interleave_probs and len(self.interleave_probs) != len(self.dataset):
            raise ValueError(
                f"interleave_probs has {len(self.interleave_probs)} shares, and dataset names {len(self.dataset)}. "
                "Give one share for each."
            )
        return self

    @model_validator(mode="after")
    def _each_token_once(self) -> Self:
        tokens = [*self.add_tokens, *self.add_special_tokens]
        if twice := [token for number, token in enumerate(tokens) if token in tokens[:number] or not token]:
            raise ValueError(f"add_tokens and add_special_tokens: {twice[0]!r} is empty, or is given twice.")
        return self
