"""The form's fields, derived from the options' declarations, and the way from their values to a run and back."""

import json
import os
import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import yaml
from pydantic import TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from shardtune.console import say
from shardtune.errors import UserError
from shardtune.options.averaging import AveragingOptions
from shardtune.options.config_file import config_text, read_config
from shardtune.options.dry_run import DryRunOptions
from shardtune.options.fields import Options
from shardtune.options.llama_factory import translate
from shardtune.options.model import ADAPTER_SHAPE, AdapterOptions
from shardtune.options.recipes import RecipeOptions
from shardtune.options.scripts import shipped_recipes
from shardtune.options.sharding import resolve_sharding
from shardtune.options.submit import SubmitOptions
from shardtune.options.tools import RecipeChoice
from shardtune.options.training import LengthOptions, OptimizerOptions, ShardingOptions
from shardtune.options.webui import LaunchOptions
from shardtune.text_files import read_text

_HEADER = "# Saved by shardtune webui.\n"
CHOOSERS = ("recipe", "launcher", "finetuning_type", "adapter_name_or_path")
SLURM_FIELDS = {name: field for name, field in SubmitOptions.model_fields.items() if name != "print"}
# Of the cluster, and not of the run.
_LAUNCH_FIELDS = LaunchOptions.model_fields | SLURM_FIELDS | {"gpu_memory": DryRunOptions.model_fields["gpu_memory"]}
RECIPES: dict[str, Any] = {name: script.options for name, script in shipped_recipes().items()}
FIELDS: dict[str, FieldInfo] = (
    {"recipe": RecipeChoice.declared("recipe")}
    | {
        name: field
        for kind in RECIPES.values()
        for section in kind.sections()
        if section is not DryRunOptions
        for name, field in kind.offered(section).items()
    }
    | _LAUNCH_FIELDS
)


@dataclass(frozen=True)
class Panel:
    """The rows of fields that show at once. All other options of its sections are folded away."""

    name: str
    sections: tuple[type[Options], ...]
    rows: tuple[str, ...]
    is_open: bool = False

    @property
    def shown(self) -> list[list[str]]:
        return [row.split() for row in self.rows]

    @property
    def folded(self) -> list[str]:
        shown = {name for panel in PANELS for row in panel.shown for name in row}
        return [name for name in FIELDS if name not in shown and _panel_of(name) is self]


PANELS = (
    Panel(
        "model",
        (),
        (
            "recipe finetuning_type",
            "model_name_or_path",
            "dataset output_dir",
            "val_size cutoff_len",
            "beta mlm_probability",
        ),
        True,
    ),
    Panel(
        "lora",
        (AdapterOptions,),
        (
            "target_modules",
            "lora_rank lora_alpha",
            "lora_dropout lora_dtype",
            "lorap_lr_ratio init_weights",
            "use_rslora use_dora",
            "adapter_name_or_path",
        ),
        True,
    ),
    Panel(
        "optimizer",
        (OptimizerOptions, LengthOptions),
        (
            "learning_rate finetune_lr_multiplier",
            "lr_scheduler_type warmup_ratio",
            "global_batch_size weight_decay",
            "num_train_epochs max_steps",
        ),
    ),
    Panel("swa", (AveragingOptions,), ("swa_epoch_start swa_start", "swa_every swa_space", "swa_lrs")),
    Panel(
        "cluster",
        (ShardingOptions, SubmitOptions),
        (
            "launcher num_processes",
            "nodes gpus_per_node",
            "time partition",
            "zero_stage dtype",
            "gpu_memory micro_batch_tokens",
            "quantization_bit gradient_checkpointing",
        ),
    ),
)


def _panel_of(name: str) -> Panel:
    return next((panel for panel in PANELS if any(name in s.model_fields for s in panel.sections)), PANELS[0])


def choices_of(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return [*map(str, get_args(annotation))]
    return [choice for part in get_args(annotation) for choice in choices_of(part)]


def as_text(value: Any) -> str:
    """An option's value as it would be typed."""
    if isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False) if value else ""
    if isinstance(value, list | tuple):
        return ",".join(map(as_text, value))
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def default_of(name: str) -> Any:
    field = FIELDS[name]
    return "" if field.is_required() else field.default if field.annotation is bool else as_text(field.default)


def applies(name: str, chosen: Mapping[str, Any]) -> bool:
    """Given the values of `CHOOSERS`. A field that does not apply is hidden, and its value is not used."""
    if name in SLURM_FIELDS or name == "num_processes":
        return (chosen["launcher"] == "slurm") == (name in SLURM_FIELDS)
    if chosen["finetuning_type"] == "full" and name in (*AdapterOptions.model_fields, "lorap_lr_ratio"):
        return name == "finetuning_type"
    if name in ADAPTER_SHAPE:  # a continued adapter has its own
        return not (chosen["adapter_name_or_path"] or "").strip()
    return name in _LAUNCH_FIELDS or _is_of_recipe(name, chosen["recipe"])


def _is_of_recipe(name: str, recipe: str) -> bool:
    return name == "recipe" or (name in RECIPES[recipe].model_fields and name not in RECIPES[recipe].hidden())


def _typed(values: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """As text, those that are neither empty nor at their default."""
    for name, value in values.items():
        text = as_text(int(value) if isinstance(value, float) and value.is_integer() else value)
        text = text if name == "system" else text.strip()
        if text and text != as_text(default_of(name)):
            yield name, text


@dataclass(frozen=True)
class Setup:
    """What was typed, as text, without the fields that are empty, at their default or hidden."""

    recipe: str
    options: dict[str, Any]
    launch: dict[str, Any]

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Setup":
        given = {name: text for name, text in _typed(values) if applies(name, values)}
        if odd := [name for name, text in given.items() if "\0" in text]:
            raise UserError(f"--{odd[0]} holds a NUL character.")
        options = {name: text for name, text in given.items() if name not in _LAUNCH_FIELDS and name != "recipe"}
        return cls(values["recipe"], options, {name: text for name, text in given.items() if name in _LAUNCH_FIELDS})

    @cached_property
    def launcher(self) -> LaunchOptions:
        return LaunchOptions(**{name: text for name, text in self.launch.items() if name in LaunchOptions.model_fields})

    @property
    def slurm(self) -> dict[str, Any]:
        return {name: text for name, text in self.launch.items() if name in SLURM_FIELDS}

    def checked(self) -> RecipeOptions:
        """Makes every check that needs no model and no data."""
        options = RECIPES[self.recipe](**self.options)
        SubmitOptions(**self.slurm)
        return resolve_sharding(options, {"WORLD_SIZE": str(self.launcher.num_processes)})[0]

    def yaml(self) -> str:
        return config_text({"recipe": self.recipe, **{name: _plain(text) for name, text in self.options.items()}})

    def save(self, path: str) -> None:
        """Replaces only a file that the form has saved."""
        target = Path(os.path.expanduser(path))
        if os.path.lexists(target) and not read_text(target).startswith(_HEADER):
            raise UserError(f"{path} was not saved by this page, and is left as it is. Choose another name.")
        try:
            target.write_text(_HEADER + self.yaml(), "utf-8")
        except OSError as error:
            raise UserError(f"Cannot write {path}: {error.strerror}.") from None

    def flags(self) -> list[str]:
        return as_flags(self.options)


def as_flags(values: Mapping[str, str]) -> list[str]:
    return [f"--{name}={text}" for name, text in values.items()]


def for_a_shell(words: list[str]) -> str:
    """With each of the form's flags on a line of its own."""
    parts = [(*word.partition("="),) if word.startswith("--") else ("", "", word) for word in words]
    return " ".join(
        f"\\\n    {flag}={shlex.quote(value)}" if equals else shlex.quote(flag + value) for flag, equals, value in parts
    )


def _plain(text: str) -> Any:
    """A number or a switch without quotes, where YAML would write it back as it was typed."""
    try:
        value = yaml.safe_load(text) if text.replace(".", "").isalnum() else text
    except (yaml.YAMLError, ValueError):
        return text
    return value if isinstance(value, bool | int | float) and as_text(value) == text else text


class _AnyRecipe(Options):
    """For reading a file whose recipe is not yet known."""

    knows_llama_factory = True


def load_values(path: str, recipe: str, tell: Callable[[str], None] = say) -> dict[str, Any]:
    """The run's fields as a file sets them, LLaMA-Factory's too. `recipe` stays unless the file names one."""
    stored = translate(read_config(path, _AnyRecipe, [*FIELDS]), (), tell)
    if of_the_cluster := [name for name in stored if name in _LAUNCH_FIELDS]:
        raise UserError(
            f"{path}: a run's file does not describe its cluster. Set {', '.join(of_the_cluster)} in the form."
        )
    values = {name: default_of(name) for name in FIELDS if name not in _LAUNCH_FIELDS} | {"recipe": recipe}
    for name, value in stored.items():
        field = FIELDS[name]
        values[name] = as_text(value)
        needs_its_type = field.annotation is bool or name in ("lora_rank", "lora_alpha") or choices_of(field.annotation)
        if RecipeOptions.means_none(name, value):
            values[name] = "none"
        elif needs_its_type:
            try:
                value = _converted(name, value)
            except ValidationError as error:
                raise UserError(f"{path}: {name} {value!r}: {error.errors()[0]['msg']}.") from None
            values[name] = as_text(value) if choices_of(field.annotation) else value
    _account_for_hidden(values, path, tell)
    return values


def _converted(name: str, value: Any) -> Any:
    declared: Any = Annotated[FIELDS[name].annotation, FIELDS[name]]
    return TypeAdapter(declared).validate_python(value)


def _is_the_default(name: str, value: Any) -> bool:
    """However it is spelt."""
    try:
        return bool(_converted(name, value) == FIELDS[name].default)
    except ValidationError:
        return False


def _account_for_hidden(values: Mapping[str, Any], path: str, tell: Callable[[str], None]) -> None:
    """The form would neither show nor use such a value."""
    changed = [name for name, _ in _typed(values) if name != "recipe" and not _is_the_default(name, values[name])]
    if unused := [name for name in changed if not _is_of_recipe(name, values["recipe"])]:
        raise UserError(f"{path}: the recipe {values['recipe']} cannot honour {', '.join(unused)}.")
    if hidden := ", ".join(name for name in changed if not applies(name, values)):
        if values["finetuning_type"] == "full":
            raise UserError(f"{path}: finetuning_type full has no adapter, so it cannot honour {hidden}.")
        tell(f"A continued adapter has its own shape, so these are not used: {hidden}.")
