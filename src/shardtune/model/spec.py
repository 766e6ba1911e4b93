"""The settings that loading a model and adapting it need, whether for a run or for an export."""

from typing import Any, Self

import transformers

from shardtune.options.fields import Options
from shardtune.options.model import TuningOptions


class ModelSpec(TuningOptions):
    model_class: Any  # one of Transformers' Auto classes
    dtype: str = "fp32"
    seed: int = 42
    dry_run: bool = False  # the model then gets no weights
    is_trained: bool = True  # false in an export, which needs the towers in their place
    do_train: bool = True  # false in a run that only evaluates
    trains_on_images: bool = False
    quantises_experts: bool = True  # false to go on with what was trained beside unquantised ones
    added_tokens: tuple[int, ...] = ()  # whose rows are trained
    new_tokens: tuple[int, ...] = ()  # those of them that the base has no trained row for
    processor: Any = None  # that of the images, if the model gets any

    @classmethod
    def of(cls, options: Options, model_class: Any) -> Self:
        """A recipe's options have been checked already."""
        values = {name: value for name, value in options if name in cls.model_fields}
        return cls.model_construct(options.model_fields_set & values.keys(), **values, model_class=model_class)

    @property
    def is_classifier(self) -> bool:
        return self.model_class is transformers.AutoModelForSequenceClassification

    @property
    def loading_dtype(self) -> str:
        """Frozen weights load in `dtype`, and weights that will be trained in fp32."""
        return "fp32" if self.finetuning_type == "full" else self.dtype
