"""The options of each recipe that trains, and the checks that span their sections."""

from typing import Any, ClassVar, Self

from pydantic import model_validator

from shardtune.errors import UserError
from shardtune.options.data import UNUSED, DataOptions, Recipe
from shardtune.options.dry_run import DryRunOptions
from shardtune.options.fields import Language, Options, option
from shardtune.options.model import AdapterOptions, ModelOptions, splits_base
from shardtune.options.output import OutputOptions
from shardtune.options.training import PLATEAU, TrainOptions


class RecipeOptions(ModelOptions, AdapterOptions, DataOptions, TrainOptions, OutputOptions, DryRunOptions):
    knows_llama_factory: ClassVar[bool] = True
    needs_starting_weights: ClassVar[bool] = False  # also when the run resumes

    @classmethod
    def recipe_name(cls) -> Recipe:
        name: Recipe = cls.model_fields["recipe"].default
        return name

    @classmethod
    def hidden(cls) -> tuple[str, ...]:
        return "recipe", *UNUSED[cls.recipe_name()]

    @classmethod
    def check_recipe(cls, named: object) -> None:
        if named not in (None, cls.recipe_name()):
            raise UserError(f"These options are for the recipe {named}, and this is {cls.recipe_name()}.")

    @model_validator(mode="before")
    @classmethod
    def _own_recipe(cls, values: dict[str, Any]) -> dict[str, Any]:
        cls.check_recipe(values.get("recipe"))
        return values

    @model_validator(mode="before")
    @classmethod
    def _loftq_quantises(cls, values: dict[str, Any]) -> dict[str, Any]:
        """LoftQ corrects a quantised base, so on its own it means 4 bits, as in PEFT."""
        if str(values.get("init_weights")).lower() == "loftq" and values.get("quantization_bit") is None:
            return {**values, "quantization_bit": 4}
        return values

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.finetuning_type == "full":
            if self.quantization_bit:
                raise ValueError("Quantised weights cannot be trained: quantization_bit needs finetuning_type lora.")
            if self.lorap_lr_ratio:
                raise ValueError("lorap_lr_ratio multiplies an adapter's rate, and finetuning_type full has none.")
            if self.swa_max_rank:
                raise ValueError("swa_max_rank limits an adapter's rank, and finetuning_type full has none.")
        if self.quantization_bit and splits_base(self.init_weights):
            raise ValueError(
                f"init_weights {self.init_weights} would quantise changed base weights, so its adapter could not load "
                "on the untouched base. With quantization_bit, use init_weights loftq."
            )
        if splits_base(self.init_weights) and (self.swa_max_rank or self.lora_rank) < self.lora_rank:
            raise ValueError(
                f"init_weights {self.init_weights} moves a part of the base into the adapter, and a swa_max_rank below "
                "lora_rank would cut into it."
            )
        if self.eval_steps and not (self.eval_dataset or self.val_size):
            raise ValueError("eval_steps has nothing to evaluate. Give eval_dataset or val_size.")
        if self.lr_scheduler_type == PLATEAU and not (self.eval_dataset or self.val_size):
            raise ValueError(f"The {PLATEAU} schedule watches the evaluation loss. Give eval_dataset or val_size.")
        if self.streaming and (not self.max_steps or self.swa_epoch_start is not None):
            raise ValueError("A stream's size is not known, so streaming counts in steps: max_steps, and swa_start.")
        return self


class SftOptions(RecipeOptions):
    pass


class ClassifyOptions(RecipeOptions):
    recipe: Recipe = "classify"


class MaskingOptions(Options):
    title: ClassVar[dict[Language, str]] = {"en": "Pre-training", "zh": "预训练"}

    mlm_probability: float = option(
        0.15, "The share of an encoder's tokens that is masked.", "编码器模型中被掩盖的 token 比例。", gt=0, le=1
    )


class PretrainOptions(RecipeOptions, MaskingOptions):
    recipe: Recipe = "pretrain"


class PreferenceOptions(Options):
    title: ClassVar[dict[Language, str]] = {"en": "Preferences (DPO)", "zh": "偏好（DPO）"}

    beta: float = option(
        0.1, "Higher keeps the model closer to how it started.", "数值越大，模型越接近训练开始时的状态。", gt=0
    )


class DpoOptions(RecipeOptions, PreferenceOptions):
    needs_starting_weights: ClassVar[bool] = True

    recipe: Recipe = "dpo"


RECIPES: dict[str, type[RecipeOptions]] = {
    kind.recipe_name(): kind for kind in (SftOptions, ClassifyOptions, PretrainOptions, DpoOptions)
}
