"""The fields of Evaluate, Chat and Export, and the command that each stands for."""

import os
from dataclasses import dataclass
from typing import Any

from pydantic.fields import FieldInfo

from shardtune.errors import UserError
from shardtune.options.averaging import AveragingOptions
from shardtune.options.evaluation import ChoosingOptions, EvaluationOptions
from shardtune.options.export import ExportOptions
from shardtune.options.fields import Options
from shardtune.options.generation import GenerationOptions
from shardtune.options.inference import AnsweringModel, ChatOptions, PredictOptions
from shardtune.options.model import ADAPTER_SHAPE
from shardtune.options.output import OutputOptions
from shardtune.options.training import LengthOptions, OptimizerOptions, ShardingOptions
from shardtune.options.webui import EvaluationFields, LaunchOptions, SystemField
from shardtune.output.saved_run import trained_options
from shardtune.webui.field_values import Chosen, Form, as_text
from shardtune.webui.form import FIELDS, RECIPES, default_of
from shardtune.webui.needs import has_an_effect, needed_among

_SOURCES = ("adapter_name_or_path", "model_name_or_path")
# What a run's options say of its training, and of its cluster, has no bearing on an evaluation.
_OF_TRAINING = {
    *(
        name
        for section in (AveragingOptions, ChoosingOptions, EvaluationOptions, GenerationOptions, OutputOptions)
        for name in section.model_fields
    ),
    *(*OptimizerOptions.model_fields, *LengthOptions.model_fields, *ShardingOptions.model_fields, *ADAPTER_SHAPE),
    *("eval_steps", "per_device_eval_batch_size", "push_to_hub", "hub_model_id", "hub_private_repo"),
} - {"seed"}
# For a run's own evaluation, these stay the run's: with others, it would hold out other rows.
_OF_PREDICT_ONLY = ("overwrite_output_dir", "max_samples", "seed", "template", "skip_bad_rows")
_OF_READING = ("eval_dataset", "columns", "dataset_dir", "media_dir", "encoding", "skip_bad_rows")
_OF_SCORING = ("answer_pattern", "compute_metrics")


@dataclass(frozen=True)
class Command:
    name: str
    options: dict[str, Any]
    ranks: int = 1


def _fields(kind: type[Options], *left_out: str) -> dict[str, FieldInfo]:
    offered = (entry for section in kind.sections() for entry in kind.offered(section).items())
    return {name: field for name, field in offered if name not in left_out}


def _applies_to_evaluation(name: str, chosen: Chosen) -> bool:
    if chosen["method"] == "predict":
        return name != "predict_with_generate" and has_an_effect(name, {**chosen, "predict_with_generate": True})
    return name not in _OF_PREDICT_ONLY and has_an_effect(name, chosen)


_EVALUATION = (
    _fields(PredictOptions, "dataset", "resume_from_checkpoint")
    | _fields(EvaluationFields)
    | _fields(SystemField)
    | _fields(LaunchOptions, "launcher")
)
_CHAT = _fields(ChatOptions, "json_lines") | _fields(SystemField)
_EXPORT = _fields(ExportOptions, "dry_run")
EVALUATION = Form("evaluate_", _EVALUATION, ("method", *needed_among(_EVALUATION)), _applies_to_evaluation)
CHAT = Form("chat_", _CHAT, needed_among(_CHAT), has_an_effect)
EXPORT = Form("export_", _EXPORT, needed_among(_EXPORT), has_an_effect)


def evaluation_command(values: Chosen) -> Command:
    given = EVALUATION.given(values)
    predicts = given.pop("method", None) == "predict"
    ranks = LaunchOptions(num_processes=given.pop("num_processes", 1)).num_processes
    named = AnsweringModel(**{name: given[name] for name in _SOURCES if name in given})
    source = named.adapter_name_or_path or named.model_name_or_path or ""
    run = trained_options(source)
    if os.path.isfile(os.path.join(source, "run.yaml")):
        given.setdefault("output_dir", source)
    if not predicts:
        return _of_the_recipe(source, run, given, ranks)
    if "eval_dataset" not in given:
        if float(run.get("val_size", 0)):
            raise UserError(
                "The run held out rows of its training data, and predict cannot tell which. Choose the method evaluate "
                "with predict_with_generate, or give eval_dataset."
            )
        if not run.get("eval_dataset"):
            raise UserError("--eval_dataset is required. It holds the prompts to answer.")
        given = {name: run[name] for name in _OF_READING if run.get(name)} | given
    given = {name: run[name] for name in _OF_SCORING if run.get(name)} | given
    PredictOptions(**given)
    return Command("predict", given, ranks)


def _of_the_recipe(source: str, run: dict[str, Any], given: dict[str, Any], ranks: int) -> Command:
    """The run's own recipe and data options, with its result as the model."""
    if not os.path.isdir(source):
        raise UserError(f"Cannot load the result: there is no folder {os.path.abspath(source)}.")
    if "dataset" not in run:
        raise UserError(
            f"{source} is not a run's folder or a checkpoint, so its recipe is not known. Choose the method predict."
        )
    if os.path.isfile(os.path.join(source, "run.yaml")) and not os.path.isfile(os.path.join(source, "summary.json")):
        raise UserError(f"The run in {source} has no result yet. Name one of its checkpoints as the adapter or model.")
    if (recipe := run.get("recipe", "sft")) not in RECIPES:
        raise UserError(
            f"{source} is of the recipe {recipe}, which the web form does not have. Evaluate it with its own script."
        )
    dropped = {*_OF_TRAINING, *["val_size", "streaming", "buffer_size"] * ("eval_dataset" in given)}
    dropped |= {*_OF_SCORING * ("predict_with_generate" not in given)}
    dropped |= {name for name, value in run.items() if name in FIELDS and as_text(value) == as_text(default_of(name))}
    options = {name: value for name, value in run.items() if name not in (*dropped, "recipe", "answers_reason")}
    if run.get("finetuning_type") == "full":
        options.pop("model_revision", None)
    if "adapter_name_or_path" not in given or run.get("finetuning_type") == "full":  # either field may name the run
        given = {name: value for name, value in given.items() if name not in _SOURCES}
        given[_SOURCES[run.get("finetuning_type") == "full"]] = source
    options |= given | {"do_train": "false"}
    if not (options.get("eval_dataset") or float(options.get("val_size", 0))):
        raise UserError("The run held out no rows. Give eval_dataset.")
    RECIPES[recipe](**options)
    return Command(recipe, options, ranks)


def chat_command(values: Chosen) -> Command:
    ChatOptions(**(given := CHAT.given(values)))
    return Command("chat", given)


def export_command(values: Chosen) -> Command:
    ExportOptions(**(given := EXPORT.given(values)))
    return Command("export", given)
