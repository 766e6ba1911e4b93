"""The options of each recipe that trains, and the checks that span their sections."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import Field, model_validator

from shardtune.errors import UserError
from shardtune.options.data import (
    CONVERSATIONS,
    IMAGE_OPTIONS,
    IMAGE_ROLES,
    STREAMING_OPTIONS,
    TEMPLATE_OPTIONS,
    TURN_OPTIONS,
    DataOptions,
    DataRules,
)
from shardtune.options.dry_run import DryRunOptions
from shardtune.options.evaluation import EvaluationOptions
from shardtune.options.fields import Language, option
from shardtune.options.generation import GenerationOptions, ScoringOptions
from shardtune.options.hub import HubOptions
from shardtune.options.llama_factory import KTO_RULES, PREFERENCE_RULES, RULES, Rule
from shardtune.options.losses import (
    FeedbackOptions,
    FrozenModel,
    LabelOptions,
    PreferenceOptions,
    ReferenceOptions,
    TeacherOptions,
)
from shardtune.options.model import TuningOptions, VisionOptions, splits_base
from shardtune.options.output import Folder
from shardtune.options.training import PLATEAU, TrainOptions

OF_GENERATING = ("predict_with_generate", *GenerationOptions.model_fields, *ScoringOptions.model_fields)
_OF_A_PAIR = ("prompt", "query", "chosen", "rejected", "system", "history", "messages", "tools", *IMAGE_ROLES)
_OF_CONVERSATIONS = (*TEMPLATE_OPTIONS, *TURN_OPTIONS, *IMAGE_OPTIONS)


class RecipeOptions(
    TuningOptions,
    DataOptions,
    TrainOptions,
    EvaluationOptions,
    GenerationOptions,
    ScoringOptions,
    HubOptions,
    DryRunOptions,
):
    """What every recipe takes. A task's subclass adds its own options, and names the data options that apply."""

    llama_factory_rules: ClassVar[Mapping[str, Rule]] = RULES
    data_rules: ClassVar[DataRules] = CONVERSATIONS

    output_dir: Folder = Field(min_length=1)

    def rules(self) -> DataRules:
        return self.data_rules

    @classmethod
    def hidden(cls) -> tuple[str, ...]:
        of_vision = VisionOptions.model_fields if "media_dir" in cls.data_rules.unused else ()
        return "recipe", *cls.data_rules.unused, *of_vision, *(() if cls.can_generate() else OF_GENERATING)

    @property
    def multipliers(self) -> dict[str, Any]:
        rates = {part: getattr(self, f"{part}_lr") for part in self.unfrozen_parts}
        parts = {part: 1.0 if rate is None else rate / self.learning_rate for part, rate in rates.items()}
        return super().multipliers | ({"part_multipliers": parts} if parts else {})

    @classmethod
    def can_generate(cls) -> bool:
        """Whether an evaluation can generate answers, and has right ones to compare them with."""
        return "template" not in cls.data_rules.unused

    @classmethod
    def of_the_loss(cls) -> set[str]:
        """The options that decide what an evaluation's figures mean."""
        return cls.model_fields.keys() - RecipeOptions.model_fields.keys()

    def frozen_models(self) -> dict[str, FrozenModel]:
        """Those that the run needs beside the one that it trains, by the option that names each."""
        return {}

    def _frozen(self, name: str, **settings: Any) -> dict[str, FrozenModel]:
        given = {key: value for key, value in settings.items() if value}
        source = {"model_name_or_path": getattr(self, name), "trust_remote_code": self.trust_remote_code}
        return {name: FrozenModel(**source, **given)} if getattr(self, name) else {}

    @classmethod
    def check_recipe(cls, named: object) -> None:
        if named not in (None, cls.default("recipe")):
            raise UserError(f"These options are for the recipe {named}, and this is {cls.default('recipe')}.")

    @model_validator(mode="before")
    @classmethod
    def _own_recipe(cls, values: dict[str, Any]) -> dict[str, Any]:
        cls.check_recipe(values.get("recipe"))
        return values

    @model_validator(mode="before")
    @classmethod
    def _evaluating_needs_no_training_data(cls, values: dict[str, Any]) -> dict[str, Any]:
        only_evaluates = str(values.get("do_train")).lower() in ("false", "no", "off", "0")
        evaluated = {"dataset": values.get("eval_dataset"), "mix_strategy": "concat", "interleave_probs": ()}
        return values | evaluated if only_evaluates and values.get("eval_dataset") else values

    @model_validator(mode="after")
    def _has_something_to_evaluate(self) -> Self:
        needs = [*self.choosers, *(name for name in EvaluationOptions.model_fields if self.changed(name))]
        if needs and not (self.eval_dataset or self.val_size):
            raise ValueError(
                f"{needs[0].replace('do_train', 'do_train false')} needs an evaluation. Give eval_dataset or val_size."
            )
        if self.predict_with_generate and not self.can_generate():
            raise ValueError(f"The recipe {self.recipe} cannot honour predict_with_generate.")
        if not self.predict_with_generate:
            self.refuse_idle(GenerationOptions, GenerationOptions.model_fields, "predict_with_generate true")
            self.refuse_idle(ScoringOptions, ("answer_pattern", "compute_metrics"), "predict_with_generate true")
        if not self.do_train and (
            idle := [name for name in ("dry_run", "resume_from_checkpoint") if self.changed(name)]
        ):
            raise ValueError(f"{idle[0]} is for training, and do_train false has none.")
        return self

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.finetuning_type == "full":
            if self.lorap_lr_ratio:
                raise ValueError(
                    "lorap_lr_ratio multiplies an adapter's learning rate, and finetuning_type full has none."
                )
            if self.swa_max_rank:
                raise ValueError("swa_max_rank limits an adapter's rank, and finetuning_type full has none.")
        rates = [part for part in self.unfrozen_parts if self.changed(f"{part}_lr")]
        if rates and not self.learning_rate:
            raise ValueError(f"{rates[0]}_lr follows the schedule of learning_rate, which cannot be 0 then.")
        if splits_base(self.init_weights) and (self.swa_max_rank or self.lora_rank) < self.lora_rank:
            raise ValueError(
                f"init_weights {self.init_weights} moves a part of the base into the adapter, and a swa_max_rank below "
                "lora_rank would cut into it."
            )
        if self.sequence_parallel_size > 1 and not self.fast_path:
            raise ValueError("sequence_parallel_size splits packed rows, and fast_path false does not pack them.")
        if self.eval_steps and not (self.eval_dataset or self.val_size):
            raise ValueError("eval_steps has nothing to evaluate. Give eval_dataset or val_size.")
        if self.lr_scheduler_type == PLATEAU and not (self.eval_dataset or self.val_size):
            raise ValueError(f"The {PLATEAU} schedule watches the evaluation loss. Give eval_dataset or val_size.")
        if self.streaming and (not self.max_steps or self.swa_epoch_start is not None):
            raise ValueError("A stream's size is not known, so streaming counts in steps: max_steps, and swa_start.")
        return self


class SftOptions(RecipeOptions):
    """The options of `train/sft.py`."""


class ClassifyOptions(RecipeOptions, LabelOptions):
    """The options of `train/classify.py`. It cannot stream, since the labels must be known before the first step."""

    title: ClassVar[dict[Language, str]] = {"en": "Classification", "zh": "分类"}
    data_rules: ClassVar[DataRules] = DataRules(
        ("text", "text_pair", "label"), (*_OF_CONVERSATIONS, *STREAMING_OPTIONS)
    )

    recipe: str = "classify"


class PretrainOptions(RecipeOptions):
    """The options of `train/pretrain.py`. LLaMA-Factory's registry calls a document's field its prompt."""

    title: ClassVar[dict[Language, str]] = {"en": "Pre-training", "zh": "预训练"}
    data_rules: ClassVar[DataRules] = DataRules(("text", "prompt"), _OF_CONVERSATIONS)

    recipe: str = "pretrain"
    mlm_probability: float = option(
        0.15, "The share of an encoder's tokens that is masked.", "编码器模型中被掩盖的 token 比例。", gt=0, le=1
    )


class _WithReference(RecipeOptions, ReferenceOptions):
    def frozen_models(self) -> dict[str, FrozenModel]:
        bits = self.ref_model_quantization_bit
        return self._frozen("ref_model", adapter_name_or_path=self.ref_model_adapters, quantization_bit=bits)


class DpoOptions(_WithReference, PreferenceOptions):
    """The options of `train/dpo.py`."""

    title: ClassVar[dict[Language, str]] = {"en": "Preferences (DPO)", "zh": "偏好（DPO）"}
    llama_factory_rules: ClassVar[Mapping[str, Rule]] = PREFERENCE_RULES
    data_rules: ClassVar[DataRules] = DataRules(_OF_A_PAIR, TURN_OPTIONS)

    recipe: str = "dpo"

    @model_validator(mode="after")
    def _reference_fits_the_loss(self) -> Self:
        if not self.has_reference:
            self.refuse_idle(ReferenceOptions, ["ref_model"], "pref_loss sigmoid, ipo or hinge")
        elif self.streaming:
            raise ValueError(
                f"The recipe {self.recipe} cannot honour streaming with pref_loss {self.pref_loss}, whose reference is "
                "computed before the first step. orpo and simpo have none."
            )
        return self


class KtoOptions(_WithReference, FeedbackOptions):
    """The options of `train/kto.py`. It cannot stream, since the reference is computed before the first step."""

    title: ClassVar[dict[Language, str]] = {"en": "Good and bad answers (KTO)", "zh": "好坏反馈（KTO）"}
    llama_factory_rules: ClassVar[Mapping[str, Rule]] = KTO_RULES
    data_rules: ClassVar[DataRules] = DataRules((*_OF_A_PAIR, "response", "label"), (*TURN_OPTIONS, *STREAMING_OPTIONS))

    recipe: str = "kto"

    @classmethod
    def of_the_loss(cls) -> set[str]:
        return {*super().of_the_loss(), "global_batch_size"}

    @classmethod
    def can_generate(cls) -> bool:
        return False


class RewardOptions(RecipeOptions):
    """The options of `train/reward.py`."""

    data_rules: ClassVar[DataRules] = DataRules(_OF_A_PAIR, TURN_OPTIONS)

    recipe: str = "reward"

    @classmethod
    def can_generate(cls) -> bool:
        return False


class DistillOptions(RecipeOptions, TeacherOptions):
    """The options of `train/distill.py`."""

    title: ClassVar[dict[Language, str]] = {"en": "Distillation", "zh": "蒸馏"}

    recipe: str = "distill"

    def frozen_models(self) -> dict[str, FrozenModel]:
        bits = self.teacher_quantization_bit
        return self._frozen("teacher_name_or_path", model_revision=self.teacher_revision, quantization_bit=bits)
