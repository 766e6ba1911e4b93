"""The options of `train/predict.py` and `train/chat.py`."""

import copy
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import model_validator

from shardtune.errors import UserError
from shardtune.options.data import DataOptions
from shardtune.options.fields import Alternatives, Bits, Dtype, Language, Options, Pairs, Paths, Place, option
from shardtune.options.generation import GenerationOptions, ScoringOptions
from shardtune.options.llama_factory import CHAT_RULES, Rule
from shardtune.options.model import PretrainedOptions
from shardtune.options.output import Folder
from shardtune.options.recipes import DistillOptions, DpoOptions, KtoOptions, SftOptions
from shardtune.options.templates import TemplateName, Variables
from shardtune.options.training import ShardingOptions


def _as_in(section: type[Options], name: str) -> Any:
    return copy.copy(section.model_fields[name])


class AnsweringModel(Options):
    title: ClassVar[dict[Language, str]] = {"en": "Model", "zh": "模型"}

    adapter_name_or_path: Place | None = option(
        None,
        "The adapter: a run's folder, a checkpoint, or a name on the Hub.",
        "适配器：运行结果文件夹、检查点，或 Hub 上的名称。",
        min_length=1,
    )
    model_name_or_path: Place | None = option(
        None,
        "A whole model, such as an export. With an adapter it is the base, and unset means the one it was trained on.",
        "完整模型，如导出的模型。与适配器同用时为基座模型，默认为训练该适配器时所用的模型。",
        min_length=1,
    )
    model_revision: str | None = _as_in(PretrainedOptions, "model_revision")
    trust_remote_code: bool = _as_in(PretrainedOptions, "trust_remote_code")
    cache_dir: Place | None = _as_in(PretrainedOptions, "cache_dir")
    quantization_bit: Bits | None = option(
        None,
        "Quantise the base to this many bits. Unset: as in training. none: the unquantised base.",
        "把基座模型量化到该位数。默认与训练时一致；none 表示不量化。",
    )
    dtype: Dtype = _as_in(ShardingOptions, "dtype")
    template: TemplateName = option(
        "auto",
        "The chat template: auto (the one that was trained), default (LLaMA-Factory's plain one), or a Jinja file.",
        "auto（训练时所用的对话模板）、default，或一个 Jinja 文件。",
        min_length=1,
    )
    enable_thinking: bool | None = option(
        None, "The template's switch for reasoning. Unset: as in training.", "模板的思考开关。默认与训练时一致。"
    )
    reasoning_effort: str | None = option(
        None,
        "For a template that takes one. Unset: as in training.",
        "模板的推理强度。默认与训练时一致。",
        min_length=1,
    )
    chat_template_kwargs: Variables = option(
        {}, "Other variables of the template, beside those of the training.", "在训练时的基础上追加的模板变量。"
    )
    system: str | None = option(
        None,
        "A system message for conversations that have none. Unset: that of the training. An empty one: none.",
        "为没有系统消息的对话添加的系统消息。默认与训练时一致；空字符串表示不添加。",
    )
    image_max_pixels: int | None = option(
        None,
        "Scale larger images down to about so many pixels. Unset: as in training.",
        "图片的像素上限。默认与训练时一致。",
        ge=1,
    )
    fetch_images: bool = option(False, "Download the images that are given as web addresses.", "下载以网址给出的图片。")
    seed: int = option(42, "The random seed, for do_sample.", "配合 do_sample 的随机种子。", ge=0, lt=2**32)

    @model_validator(mode="after")
    def _names_a_model(self) -> Self:
        if not (self.adapter_name_or_path or self.model_name_or_path):
            raise ValueError("Give adapter_name_or_path, such as a run's folder, or model_name_or_path.")
        return self


class PredictData(Options):
    title: ClassVar[dict[Language, str]] = {"en": "Data", "zh": "数据"}
    alternatives: ClassVar[Alternatives] = ((("dataset",), ("eval_dataset",), ("val_size",)),)

    dataset: Paths = option(
        (),
        "The prompts, in any layout that sft reads. A row's last answer, if it has one, is the label to score against.",
        "提示数据，格式同 sft。样本的最后一轮回复（如果有）作为评分用的参考答案。",
    )
    eval_dataset: Paths = option(
        (),
        "In place of dataset. Of a Hub data set, it takes the split for evaluation.",
        "取代 dataset；对 Hub 数据集，取其用于评估的部分。",
    )
    val_size: float = 0  # only a recipe's config has it
    dataset_dir: Place | None = _as_in(DataOptions, "dataset_dir")
    media_dir: Place | None = _as_in(DataOptions, "media_dir")
    columns: Annotated[dict[str, str], Pairs] = option(
        {},
        "Which field holds what, where the layout is not detected: prompt=q,response=a.",
        "无法自动识别格式时，指定各字段的含义，如 prompt=q,response=a。",
    )
    encoding: str | None = _as_in(DataOptions, "encoding")
    max_samples: int | None = option(
        None, "Read at most this many rows of each set.", "每个数据集只读取前若干条样本。", ge=1
    )
    skip_bad_rows: bool = option(
        False, "Count and skip malformed rows, instead of stopping.", "跳过格式有误的样本并计数，而不是报错退出。"
    )
    eval_on_each_dataset: bool = option(False, "Also report each set's own metrics.", "同时报告每个数据集各自的指标。")

    @classmethod
    def hidden(cls) -> tuple[str, ...]:
        return ("val_size",)

    def data_options(self, system: str | None = None) -> DataOptions:
        values: Any = self.model_dump(
            include={*PredictData.model_fields} & {*DataOptions.model_fields}, exclude_unset=True
        )
        return DataOptions(**values | {"dataset": self.eval_dataset or self.dataset, "system": system})

    @model_validator(mode="after")
    def _has_data(self) -> Self:
        if not (self.dataset or self.eval_dataset):
            raise ValueError("--dataset is required. It holds the prompts to answer.")
        if self.val_size:
            raise ValueError(
                "predict holds out no rows, so with val_size it would score the trained ones too. Give --dataset, or "
                "score the held-out rows with the recipe and --do_train false --predict_with_generate true."
            )
        try:
            self.data_options()
        except UserError as error:
            raise ValueError(str(error)) from None
        return self


class PredictSharding(Options):
    title: ClassVar[dict[Language, str]] = {"en": "Sharding", "zh": "分片"}
    alternatives: ClassVar[Alternatives] = ShardingOptions.alternatives

    zero_stage: int | None = option(
        None,
        "With 3, the ranks share the model's weights. Otherwise each holds all of them, which is faster.",
        "为 3 时各进程分片保存模型权重；否则每个进程保存完整权重，速度更快。",
        ge=0,
        le=3,
    )
    deepspeed: Place | None = _as_in(ShardingOptions, "deepspeed")
    ddp_timeout: int = _as_in(ShardingOptions, "ddp_timeout")


class PredictOutput(Options):
    title: ClassVar[dict[Language, str]] = {"en": "Output", "zh": "输出"}

    output_dir: Folder = option(
        ...,
        "The folder for predictions.jsonl and predict_results.json. It may be the run's own.",
        "保存 predictions.jsonl 和 predict_results.json 的文件夹，可以是训练结果所在的文件夹。",
        min_length=1,
    )
    overwrite_output_dir: bool = option(
        False,
        "Replace predictions of another model, other prompts or other settings.",
        "覆盖由其他模型、其他提示或其他设置生成的预测结果。",
    )
    resume_from_checkpoint: Literal["auto"] | None = option(
        None,
        "Not needed: the same command always goes on from the answers that it has saved.",
        "无需设置：同一条命令总会从已保存的回答处继续。",
    )


class PredictOptions(AnsweringModel, PredictData, GenerationOptions, ScoringOptions, PredictSharding, PredictOutput):
    shares_config_with: ClassVar[tuple[type[Options], ...]] = (SftOptions, DpoOptions, KtoOptions, DistillOptions)


class ChatDisplay(Options):
    title: ClassVar[dict[Language, str]] = {"en": "Chat", "zh": "对话"}

    show_base: bool = option(
        False,
        "Also show what the base model answers to the same conversation.",
        "同时显示基座模型对同一段对话的回答。",
    )
    json_lines: bool = option(
        False,
        "For programs: read whole conversations and write the answers' pieces, as one JSON object on each line.",
        "供程序调用：按每行一个 JSON 对象读取整段对话、输出回答片段。",
    )


class ChatOptions(AnsweringModel, GenerationOptions, ChatDisplay):
    llama_factory_rules: ClassVar[Mapping[str, Rule]] = CHAT_RULES
