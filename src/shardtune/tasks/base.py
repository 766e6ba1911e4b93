"""The interface of tasks."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import BaseModel, create_model

from shardtune.options.recipes import RecipeOptions
from shardtune.tasks.custom_code import custom_digest

if TYPE_CHECKING:
    from shardtune.data.loading import Examples
    from shardtune.data.row_format import RowFormat
    from shardtune.objectives.tokens import TokenObjective
    from shardtune.run.context import Run


class Task(ABC):
    """What a recipe trains. Each run works on its own copy, so a task may keep what it learns in `check_data`."""

    name: ClassVar[str]  # in run.yaml. A checkpoint resumes only under the same. It defaults to that of the class.
    options: ClassVar[type[RecipeOptions]] = RecipeOptions
    row_fields: ClassVar[type[BaseModel] | None] = None  # further fields of each record, for `Example.fields`

    def __init_subclass__(cls) -> None:
        cls.name, own = vars(cls).get("name", cls.__name__), cls.options
        if own.default("recipe") != cls.name:
            cls.options = create_model(own.__name__, __base__=own, __module__=own.__module__, recipe=(str, cls.name))

    @abstractmethod
    def row_format(self, options: Any, tokenizer: Any) -> "RowFormat[Any]":
        """How records become tokens. The data tools call it too, with the data options alone."""

    @abstractmethod
    def objective(self, run: "Run", model: Any) -> "TokenObjective":
        """The loss, for the model with its adapters."""

    def model_class(self, config: Any) -> Any:
        """One of Transformers' Auto classes."""
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM

    def check_data(self, run: "Run") -> None:  # noqa: B027
        """Once `run.data` is loaded, and before any weights are. `submit` gets this far."""

    def prepare_model(self, run: "Run", model: Any) -> None:  # noqa: B027
        """Change the base model in place, before it gets its adapters."""

    def load_examples(self, options: Any, tokenizer: Any, for_a_tool: bool = False) -> "Examples":
        from shardtune.data.loading import load_examples

        row_format = self.row_format(options, tokenizer)
        row_format.row_fields, row_format.custom_digest = self.row_fields, custom_digest(self, row_format, options)
        return load_examples(options, row_format, options.seed, for_a_tool)
