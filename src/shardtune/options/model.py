"""The options of the model and its adapter."""

import os
import re
import sys
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, field_validator, model_validator

from shardtune.options.fields import (
    Bits,
    Dtype,
    Language,
    Names,
    Options,
    Place,
    is_pattern,
    lower_case,
    option,
    split_names,
)

ALL_LINEAR = "all-linear"
TOWER, PROJECTOR = "vision_tower", "multi_modal_projector"  # the parts that images go through
FOUR_BIT_OPTIONS = ("quantization_type", "double_quantization")
# What an existing adapter has already decided for itself.
ADAPTER_SHAPE = (
    "target_modules",
    "target_parameters",
    "lora_rank",
    "lora_alpha",
    "lora_dropout",
    "use_rslora",
    "use_dora",
    "init_weights",
    "modules_to_save",
)


class PretrainedOptions(Options):
    """Where the model and its tokenizer are."""

    model_name_or_path: Place = option(
        ...,
        "A model's name on the Hugging Face Hub, or its folder.",
        "Hugging Face Hub 上的模型名称，或模型所在的文件夹。",
        min_length=1,
    )
    model_revision: str | None = option(
        None, "The branch, tag or commit of a Hub model.", "Hub 模型的分支、标签或提交。"
    )
    trust_remote_code: bool = option(
        False, "Allow the model's repository to run its own code.", "允许运行模型仓库自带的代码。", affects_result=False
    )
    cache_dir: Place | None = option(
        None,
        "Where models from the Hub are kept. Unset: $HF_HUB_CACHE, or hub in $HF_HOME.",
        "从 Hub 下载的模型的存放位置。默认为 $HF_HUB_CACHE，或 $HF_HOME 下的 hub。",
        min_length=1,
        affects_result=False,
    )

    def pretrained_source(self) -> dict[str, Any]:
        """The arguments of `from_pretrained`."""
        return {
            "pretrained_model_name_or_path": self.model_name_or_path,
            "revision": self.model_revision or "main",
            "trust_remote_code": self.trust_remote_code,
        }


def use_hub_cache(options: Options) -> None:
    """Make `cache_dir` that of this process and its children, so that PEFT and a recipe's own code follow it too."""
    if folder := getattr(options, "cache_dir", None):
        os.environ["HF_HUB_CACHE"] = folder = os.path.abspath(folder)
        if constants := sys.modules.get("huggingface_hub.constants"):  # it has read the variable already
            vars(constants)["HF_HUB_CACHE"] = folder


class ModelOptions(PretrainedOptions):
    title: ClassVar[dict[Language, str]] = {"en": "Model", "zh": "模型"}

    quantization_bit: Bits | None = option(
        None, "Quantise the frozen base model to this many bits (QLoRA).", "以该位数存放冻结的基座模型（QLoRA）。"
    )
    quantization_type: Literal["nf4", "fp4"] = option("nf4", "The levels of 4-bit weights.", "4 位权重的数据类型。")
    double_quantization: bool = option(
        True, "Quantise the scales of 4-bit weights too.", "对 4 位权重的缩放系数再做一次量化。"
    )
    neftune_noise_alpha: float | None = option(
        None,
        "Add noise of this strength to the embeddings in training (NEFTune). 5 is usual.",
        "训练时给词嵌入加上该强度的噪声（NEFTune），常用值为 5。",
        ge=0,
    )
    text_only: bool = option(
        False,
        "Of a multimodal checkpoint, train the class that AutoModelForCausalLM loads, not the one in its config.",
        "对多模态模型，训练 AutoModelForCausalLM 加载的文本模型类，而不是其配置中指定的类。",
        affects_result=False,
    )
    fast_path: bool = option(
        True,
        "Pack rows without padding and compute the loss in chunks. The gradient is the same either way.",
        "无填充地拼接样本并分块计算损失。开关不影响梯度。",
        affects_result=False,
    )
    torch_compile: bool = option(
        False,
        "Compile the rotary embedding and the activation of the fused blocks, each into one kernel.",
        "将融合层中的旋转位置编码和激活函数各编译为一个算子。",
        affects_result=False,
    )
    gradient_checkpointing: bool = option(
        False,
        "Save memory by computing each layer again in the backward pass.",
        "每层计算两次，以节省显存。",
        affects_result=False,
    )
    activation_offload: bool = option(
        False,
        "Keep what gradient_checkpointing saves on the host, for long rows. It needs that option.",
        "将梯度检查点保存的激活值放到主机内存，适合长样本；需同时开启 gradient_checkpointing。",
        affects_result=False,
    )

    @model_validator(mode="after")
    def _has_checkpoints_to_offload(self) -> Self:
        if self.activation_offload and not self.gradient_checkpointing:
            raise ValueError("activation_offload moves what gradient_checkpointing keeps. Turn that on too.")
        return self

    @model_validator(mode="after")
    def _has_blocks_to_compile(self) -> Self:
        if self.torch_compile and not self.fast_path:
            raise ValueError("torch_compile compiles parts of the fast path, so it cannot go with fast_path false.")
        return self


def _targets(value: Any) -> Any:
    if isinstance(value, list | tuple) and len(value) == 1:
        value = value[0]
    if not isinstance(value, str):
        return value
    if value.lower() in (ALL_LINEAR, "all"):  # `all` is LLaMA-Factory's spelling
        return ALL_LINEAR
    if not is_pattern(value):
        return split_names(value)
    try:
        re.compile(value)
    except re.error as error:
        raise ValueError(f"not a regular expression: {error}") from None
    return value


class AdapterOptions(Options):
    title: ClassVar[dict[Language, str]] = {"en": "Adapter", "zh": "适配器"}

    finetuning_type: Literal["lora", "full"] = option(
        "lora", "Train an adapter, or every weight of the model.", "训练适配器，或训练模型的全部权重。"
    )
    adapter_name_or_path: Place | None = option(
        None,
        "An adapter to continue, with its own configuration.",
        "要继续训练的适配器，沿用其自身的配置。",
        min_length=1,
    )
    target_modules: Annotated[str | tuple[str, ...], BeforeValidator(_targets)] = option(
        ALL_LINEAR,
        "The layers to adapt: all-linear, names such as q_proj,v_proj, or a regular expression for the whole name.",
        "要适配的层：all-linear、名称列表（如 q_proj,v_proj），或匹配完整名称的正则表达式。",
        min_length=1,
    )
    target_parameters: Names = option(
        (),
        "Weights to adapt that are not layers, by the end of their names, such as mlp.experts.down_proj.",
        "要适配的非层权重，按名称结尾匹配，如 mlp.experts.down_proj。",
    )
    lora_rank: int = option(8, "The rank of the adapter's matrices, A and B.", "适配器矩阵的秩。", ge=1)
    lora_alpha: float = option(
        32, "The adapter's output is scaled by alpha / rank.", "适配器的输出按 alpha / 秩 缩放。", gt=0
    )
    lora_dropout: float = option(0.0, "Dropout on the adapter's input.", "适配器输入的 dropout 比例。", ge=0, lt=1)
    use_rslora: bool = option(
        False,
        "Scale the adapter by alpha / sqrt(rank), not alpha / rank (rsLoRA).",
        "改为按 alpha / sqrt(秩) 缩放（rsLoRA）。",
    )
    use_dora: bool = option(
        False, "Train each weight's magnitude apart from its direction (DoRA).", "将权重的幅度与方向分开训练（DoRA）。"
    )
    lora_dtype: Dtype = option(
        "auto",
        "The precision in which the adapter's matrices are multiplied and saved. auto multiplies in dtype and saves "
        "fp32.",
        "A、B 矩阵计算和保存所用的精度。auto 表示按 dtype 计算、以 fp32 保存。",
    )
    init_weights: Annotated[str, BeforeValidator(lower_case)] = option(
        "true",
        "How the adapter starts: true (B is zero), false (random), gaussian, pissa, pissa_niter_N, olora or loftq.",
        "适配器的初始化方式：true（B 为零）、false（随机）、gaussian、pissa、pissa_niter_N、olora 或 loftq。",
    )
    modules_to_save: Names = option(
        (),
        "Modules to train whole and save with the adapter, such as lm_head.",
        "完整训练并随适配器保存的模块，如 lm_head。",
    )

    @property
    def is_plain_lora(self) -> bool:
        """PEFT adapts stacked experts with no other kind of adapter."""
        return not (self.use_dora or self.lora_dropout) and self.init_weights in ("true", "false", "gaussian")

    @field_validator("init_weights")
    @classmethod
    def _known_initialisation(cls, value: str) -> str:
        if not re.fullmatch(r"true|false|gaussian|pissa(_niter_[0-9]+)?|olora|loftq", value):
            raise ValueError("should be true, false, gaussian, pissa, pissa_niter_N (N a number), olora or loftq")
        return value

    @model_validator(mode="after")
    def _full_has_no_adapter(self) -> Self:
        unused = [name for name in (*ADAPTER_SHAPE, "lora_dtype", "adapter_name_or_path") if self.changed(name)]
        if self.finetuning_type == "full" and unused:
            raise ValueError(f"finetuning_type full has no adapter, so it cannot honour {', '.join(unused)}.")
        if self.target_parameters and not self.is_plain_lora:
            raise ValueError(
                "target_parameters needs plain LoRA, without use_dora, lora_dropout, pissa, olora or loftq."
            )
        return self


class VisionOptions(Options):
    title: ClassVar[dict[Language, str]] = {"en": "Vision-language models", "zh": "视觉语言模型"}

    freeze_vision_tower: bool = option(
        True,
        "Leave the vision tower as it is. With false it gets adapters, or with finetuning_type full, is trained.",
        "冻结视觉编码器。为 false 时它也会加上适配器；finetuning_type 为 full 时则完整训练。",
    )
    freeze_multi_modal_projector: bool = option(
        True,
        "The same for the projector, which leads from the vision tower into the language model.",
        "冻结连接视觉编码器与语言模型的投影层，用法同上。",
    )
    freeze_language_model: bool = option(
        False, "Train only the vision tower, the projector or both.", "冻结语言模型，只训练视觉编码器或投影层。"
    )
    vision_tower_lr: float | None = option(
        None,
        "The vision tower's learning rate. Unset: learning_rate.",
        "视觉编码器的学习率。默认同 learning_rate。",
        ge=0,
    )
    multi_modal_projector_lr: float | None = option(
        None, "The projector's learning rate. Unset: learning_rate.", "投影层的学习率。默认同 learning_rate。", ge=0
    )

    @property
    def unfrozen_parts(self) -> list[str]:
        return [part for part in (TOWER, PROJECTOR) if not getattr(self, f"freeze_{part}")]

    @model_validator(mode="after")
    def _something_is_trained(self) -> Self:
        for part in (TOWER, PROJECTOR):
            if part not in self.unfrozen_parts:
                self.refuse_idle(VisionOptions, [f"{part}_lr"], f"freeze_{part} false")
        if self.freeze_language_model and not self.unfrozen_parts:
            raise ValueError(
                "freeze_language_model leaves nothing to train. Set freeze_vision_tower or "
                "freeze_multi_modal_projector to false."
            )
        return self


class TuningOptions(ModelOptions, AdapterOptions, VisionOptions):
    """The model and its adapter, with the checks that span the two."""

    @model_validator(mode="before")
    @classmethod
    def _loftq_quantises(cls, values: dict[str, Any]) -> dict[str, Any]:
        """LoftQ corrects a quantised base, so on its own it means 4 bits, as in PEFT."""
        if str(values.get("init_weights")).lower() == "loftq" and values.get("quantization_bit") is None:
            return {**values, "quantization_bit": 4}
        return values

    @model_validator(mode="after")
    def _quantisation_fits_the_adapter(self) -> Self:
        if self.quantization_bit != 4 and not self.adapter_name_or_path:
            self.refuse_idle(ModelOptions, FOUR_BIT_OPTIONS, "quantization_bit 4")
        if self.quantization_bit and self.finetuning_type == "full":
            raise ValueError("Quantised weights cannot be trained: quantization_bit needs finetuning_type lora.")
        if self.quantization_bit and splits_base(self.init_weights):
            raise ValueError(
                f"init_weights {self.init_weights} would quantise changed base weights, so its adapter could not load "
                "on the untouched base. With quantization_bit, use init_weights loftq."
            )
        if self.unfrozen_parts and str(self.init_weights).lower() == "loftq":
            raise ValueError(
                f"init_weights loftq corrects quantised layers, and the {self.unfrozen_parts[0]} is never quantised. "
                "Leave it frozen, or leave init_weights out."
            )
        return self


def splits_base(init_weights: object) -> bool:
    """Whether this initialisation moves a part of each base weight into the adapter."""
    return str(init_weights).lower().startswith(("pissa", "olora"))
