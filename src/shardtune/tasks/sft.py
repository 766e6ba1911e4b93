"""Supervised fine-tuning: predicting the answers of conversations."""

from typing import Any

from shardtune.options.recipes import SftOptions
from shardtune.tasks.base import Task


class SftTask(Task):
    name = "sft"
    options = SftOptions

    def row_format(self, options: Any, tokenizer: Any) -> Any:
        from shardtune.data.formats.conversations import Conversations

        return Conversations(tokenizer, options)

    def objective(self, run: Any, model: Any) -> Any:
        from shardtune.objectives.causal_lm import CausalLM

        return CausalLM(model, run.device, run.options.fast_path)
