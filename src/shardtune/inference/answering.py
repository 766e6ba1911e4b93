"""Loading a result to answer with, as it was trained: on its base, in its bits, with its template."""

from dataclasses import replace
from typing import Any

from shardtune.data.chat.choosing import template_of
from shardtune.data.chat.prompting import prompter_of
from shardtune.distributed.cluster import Cluster, join_cluster
from shardtune.distributed.wrapping import wrap_for_inference
from shardtune.errors import UserError
from shardtune.generation.end_tokens import list_end_tokens
from shardtune.generation.generator import Generator
from shardtune.objectives.tokens import unwrapped
from shardtune.options.inference import ChatOptions, PredictOptions
from shardtune.options.sharding import resolve_sharding
from shardtune.options.training import ShardingOptions, TrainOptions
from shardtune.output.saved_run import trained_options
from shardtune.pretrained import load_config, reads_both_ways
from shardtune.run.frozen_models import load_frozen
from shardtune.saved_result import spec_of_result, trained_tokenizer


def join(options: PredictOptions | ChatOptions) -> Cluster:
    """Stages 1 and 2 shard only what training adds, so they count as 0."""
    own = TrainOptions(**options.model_dump(include={*ShardingOptions.model_fields}, exclude_unset=True))
    own, sharding = resolve_sharding(own)
    if sharding.uses_nvme:
        raise UserError("The DeepSpeed file offloads to nvme, and generating needs the weights in memory. Use cpu.")
    return join_cluster(own, sharding if sharding.stage == 3 else replace(sharding, stage=0))[1]


class Answering:
    """Making it reads no weights."""

    model: Any  # from `load` on: PEFT's, if there is an adapter

    def __init__(self, options: PredictOptions | ChatOptions) -> None:
        self._options, self.folder = options, str(options.adapter_name_or_path or options.model_name_or_path)
        self.spec = spec_of_result(options)
        self.config = load_config(self.spec)
        if self.spec.is_classifier or reads_both_ways(self.config):
            raise UserError(
                f"{self.folder} is a classifier or an encoder, and generates no text. Score it with its recipe and "
                "--do_train false."
            )
        self.trained_with, self.tokenizer = trained_options(self.folder), trained_tokenizer(self.folder, self.spec)
        self.template = template_of(self.tokenizer, options, self.spec, self.trained_with)
        self.prompter = prompter_of(self.template, self.trained_with)
        self.prompter.warn_of_other_servers()
        self.system = self.trained_with.get("system") if options.system is None else options.system

    def describe(self) -> str:
        spec = self.spec
        adapter = f"the adapter {spec.adapter_name_or_path}" if spec.adapter_name_or_path else "no adapter"
        bits = f" in {spec.quantization_bit} bits" if spec.quantization_bit else ""
        system = f" System message: {self.system!r}." if self.system else ""
        return f"Model: {spec.model_name_or_path}{bits}, with {adapter}. Template: {self.template.name}.{system}"

    def load(self, cluster: Cluster) -> Generator:
        """Every rank must call this."""
        self.model = load_frozen(self.spec.model_copy(update={"dtype": cluster.dtype}), cluster)
        base = unwrapped(self.model)
        list_end_tokens(base, self.tokenizer)
        backend = wrap_for_inference(self.model, cluster)
        return Generator(base, backend, self._options, self._options.seed, cluster, self.template.images)
