"""The options of supervised fine-tuning, and the checks that span its sections."""

from typing import Any, ClassVar, Self

from pydantic import model_validator

from shardtune.options.data import DataOptions
from shardtune.options.model import AdapterOptions, ModelOptions, splits_base
from shardtune.options.output import OutputOptions
from shardtune.options.training import PLATEAU, TrainOptions


class SftOptions(ModelOptions, AdapterOptions, DataOptions, TrainOptions, OutputOptions):
    knows_llama_factory: ClassVar[bool] = True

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
