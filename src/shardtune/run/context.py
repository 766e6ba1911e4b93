"""`Run`: the steps of a recipe, which `start_run` hands to it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch

from shardtune.console import say
from shardtune.data.loading import Examples
from shardtune.data.tokenizer import added_token_ids, load_tokenizer
from shardtune.distributed.cluster import join_cluster
from shardtune.distributed.wrapping import partitioning
from shardtune.engine.passes import Passes
from shardtune.engine.reference import NO_REFERENCE_PER_TURN, Measuring
from shardtune.errors import UserError
from shardtune.generation.end_tokens import list_end_tokens, warn_of_untrained_end_tokens
from shardtune.model.base_model import empty_model, load_model, partitioned_on_arrival
from shardtune.model.capabilities import capabilities_in_use
from shardtune.model.dtypes import DTYPES
from shardtune.model.fast.fused_blocks import compiling
from shardtune.model.fast.token_split import Alone
from shardtune.model.inherited import fit_cutoff, follow_adapter, inherits_quantised_experts
from shardtune.model.results import AdaptedModel, FullModel
from shardtune.model.spec import ModelSpec
from shardtune.model.stored_quantisation import follow_storage
from shardtune.model.tuned import make_trainable
from shardtune.model.vision import vision_of
from shardtune.objectives.tokens import TokenObjective, refuse_to_split, unwrapped
from shardtune.optim.groups import Group, parameter_groups
from shardtune.options.sharding import Sharding
from shardtune.options.submission import AlreadyFinished, NothingToTrain, current_submission
from shardtune.output.folder import RunFolder
from shardtune.pretrained import load_config
from shardtune.run.dry_run import print_plan
from shardtune.run.evaluation_only import evaluate_only
from shardtune.run.frozen_models import check_frozen_models, check_processors, frozen_specs, load_frozen, passes_of
from shardtune.run.heap import return_freed_memory
from shardtune.run.plan import RunPlan, planning
from shardtune.run.recipe_output import RecipeOutput
from shardtune.run.trainer import Trainer

_STEPS = ("load_data", "load_model", "add_adapters", "wrap")
_ROWS_FOR_END_TOKENS = 1000
_REFERENCE = "ref_model"


class Run:
    """Every rank calls `load_data`, `load_model`, `add_adapters` and `wrap` once, in this order.

    `options` gains what each has decided.
    """

    tokenizer: Any
    data: Examples
    device: torch.device

    def __init__(self, task: Any, options: Any, sharding: Sharding, folder: RunFolder, stack: ExitStack) -> None:
        self.options, self._task, self._sharding, self._folder, self._stack = options, task, sharding, folder, stack
        self._steps_left = [*_STEPS]

    def _next(self, step: str) -> None:
        if self._steps_left[:1] != [step]:
            raise UserError(f"run.{step} is out of turn. A recipe calls {', '.join(_STEPS)}, in this order.")
        del self._steps_left[0]

    def load_data(self) -> Examples:
        """Tokenise the data, join the other ranks, and find the checkpoint to resume. A finished run ends here."""
        self._next("load_data")
        # The ranks join only afterwards, so that none waits in a collective while the tokens are cached.
        self.options = follow_storage(follow_adapter(fit_cutoff(self._folder.with_earlier_date(self.options))))
        if self.options.sequence_parallel_size > 1:
            refuse_to_split(empty_model(self._task.model_class(load_config(self.options)), self.options))
        self.tokenizer = load_tokenizer(self.options)
        check_frozen_models(self.options, self._sharding, self.tokenizer)
        self.data = self._task.load_examples(self.options, self.tokenizer)
        self._task.check_data(self)
        check_processors(self.options, self.data)
        options, cluster = join_cluster(self.options, self._sharding)
        if not (plan := self._stack.enter_context(planning(options, cluster, self._folder, self.data))):
            raise NothingToTrain if current_submission() else AlreadyFinished
        self._plan, self.options, self.data, self.device = plan, plan.options, plan.data, cluster.device
        return self.data

    def load_model(self) -> Any:
        """The base model, as the task's class. Under ZeRO-3 it is partitioned as it loads."""
        self._next("load_model")
        resumed, adapter = self._plan.resumed, self.options.adapter_name_or_path
        experts = resumed.has_quantised_experts if resumed else inherits_quantised_experts(adapter)
        spec = ModelSpec.of(self.options, self._task.model_class(load_config(self.options)))
        images = {"processor": self.data.processor, "trains_on_images": self.data.trains_on_images}
        known = {"quantises_experts": experts, **images, **added_token_ids(self.options)}
        self._spec = spec = spec.model_copy(update=known)
        if self.options.quantization_bit or self._sharding.stage == 3:
            return_freed_memory()
        self._loading = self._stack.enter_context(ExitStack())
        self._loading.enter_context(partitioning(self._plan.cluster, spec.loading_dtype, partitioned_on_arrival(spec)))
        model = load_model(spec, self.device)
        self._task.prepare_model(self, model)
        return model

    def add_adapters(self, model: Any) -> Any:
        """The model with LoRA or DoRA adapters, or with `finetuning_type` full, with all its weights trainable."""
        self._next("add_adapters")
        with self._loading:
            self._tuned = make_trainable(model, self._spec, self._plan.resumed)
        return self._tuned.model

    def wrap(self, model: Any, groups: Sequence[Group] | None = None, **parts: Any) -> Trainer[Any]:
        """Build the optimizer, and shard it and the model. `parts` go to `Trainer`. A dry run ends here."""
        self._next("wrap")
        if model is not self._tuned.model:
            raise UserError("run.wrap takes the model that run.add_adapters returned, since that is what is saved.")
        reference = self._separate_reference if _REFERENCE in self.options.frozen_models() else None
        return wrap(self._plan, self._tuned, self._objective(model), groups, reference, **parts)

    def load_frozen_model(self, name: str) -> Any:
        """One of `options.frozen_models()`, for an objective's `frozen_models`. Every rank must call this."""
        return load_frozen(frozen_specs(self.options, self.data.processor)[name], self._plan.cluster)

    def _separate_reference(self) -> AbstractContextManager[Passes[Any]]:
        say(f"Loading the reference, {self.options.ref_model}.")
        objective = self._task.objective(self, model := self.load_frozen_model(_REFERENCE))
        return passes_of(model, objective, self.options.micro_batch_tokens, self._plan.cluster)

    def _objective(self, model: Any) -> Any:
        if not self.options.torch_compile or self.options.dry_run:
            return self._task.objective(self, model)
        with compiling(unwrapped(model), DTYPES[self.options.dtype], self.device):
            objective = self._task.objective(self, model)
        if "torch_compile" not in capabilities_in_use(model):
            raise UserError("torch_compile compiles parts of the fused blocks, and this run has none. Leave it out.")
        return objective


def wrap(
    plan: RunPlan,
    tuned: FullModel | AdaptedModel,
    objective: Any,
    groups: Sequence[Group] | None,
    reference: Measuring | None = None,
    **parts: Any,
) -> Trainer[Any]:
    options, data, model = plan.options, plan.data, tuned.model
    if not isinstance(objective, TokenObjective):
        raise UserError(f"A task's objective subclasses shardtune.TokenObjective, and {type(objective)} does not.")
    if objective.needs_reference and options.train_per_turn:
        raise UserError(NO_REFERENCE_PER_TURN)
    if data.processor and not vision_of(unwrapped(model)):
        raise UserError("This script is older than training on images. Copy the current recipe.")
    objective.check(data.with_ids_from(objective.vocabulary))
    list_end_tokens(unwrapped(model), tokenizer := data.row_format.tokenizer)
    if not options.do_train:
        evaluate_only(plan, model, objective, reference)
        raise NothingToTrain
    if options.dry_run:
        if options.sequence_parallel_size > 1:
            objective.split_tokens(Alone())
        with torch.device("cpu"):
            groups = groups or parameter_groups(
                model, options.learning_rate, options.weight_decay, **options.multipliers
            )
            print_plan(options, plan.cluster.sharding, data, plan.timeline, model, objective, groups)
        raise NothingToTrain
    output = RecipeOutput(plan, tuned)
    parts |= {"eval_rows": data.evaluation, "cluster": plan.cluster, "output": output}
    trainer = Trainer(model, objective, data.to_train, options, groups=groups, **parts)
    trainer.reference.measuring = reference or trainer.reference.measuring
    warn_of_untrained_end_tokens(unwrapped(model), tokenizer, data.train[:_ROWS_FOR_END_TOKENS], trainer.state.backend)
    output.answers = plan.evaluation.apply(trainer)
    return trainer
