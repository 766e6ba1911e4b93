"""Continued pre-training: a decoder predicts the next token, and an encoder the masked ones."""

from typing import Any

from shardtune.errors import UserError
from shardtune.options.recipes import PretrainOptions
from shardtune.tasks.base import Task


class PretrainTask(Task):
    name = "pretrain"
    options = PretrainOptions

    def row_format(self, options: Any, tokenizer: Any) -> Any:
        from shardtune.data.formats.documents import Documents, MaskableDocuments
        from shardtune.pretrained import is_encoder

        if is_encoder(options):
            return MaskableDocuments(tokenizer, options.cutoff_len)
        if isinstance(options, PretrainOptions) and options.changed("mlm_probability"):
            raise UserError(f"mlm_probability is for encoders, and {options.model_name_or_path} is none.")
        return Documents(tokenizer, options.cutoff_len)

    def model_class(self, config: Any) -> Any:
        from shardtune.model.base_model import language_model_class

        if getattr(config, "is_encoder_decoder", False):
            raise UserError(f"{config.name_or_path} has an encoder and a decoder, and pretrain takes one of the two.")
        return language_model_class(config)

    def objective(self, run: Any, model: Any) -> Any:
        from shardtune.objectives.causal_lm import CausalLM
        from shardtune.objectives.masked_lm import MaskedLM
        from shardtune.pretrained import is_encoder

        if is_encoder(options := run.options):
            return MaskedLM(model, run.device, run.tokenizer, options.mlm_probability, options.seed, options.fast_path)
        return CausalLM(model, run.device, options.fast_path)
