"""Options in YAML: reading `--config`, and writing the `run.yaml` that repeats a run."""

import os
from collections.abc import Sequence
from typing import Any

import yaml

from shardtune.errors import UserError, suggestion
from shardtune.options.averaging import AveragingOptions
from shardtune.options.data import TOKEN_OPTIONS, DataOptions
from shardtune.options.datasets import from_any_folder
from shardtune.options.dry_run import DryRunOptions
from shardtune.options.fields import Options
from shardtune.options.llama_factory import RULES, way_out
from shardtune.options.model import ADAPTER_SHAPE
from shardtune.options.recipes import RecipeOptions
from shardtune.options.yaml_text import read_yaml

FORMAT_VERSION = 1
MODEL_PATHS = ("model_name_or_path", "adapter_name_or_path", "ref_model", "ref_model_adapters", "teacher_name_or_path")
INPUT_PATHS = (*MODEL_PATHS, "dataset", "eval_dataset", "template", "deepspeed")


def accepted_names(kind: type[Options]) -> list[str]:
    return [*kind.model_fields, *kind.llama_factory_rules]


def read_values(path: str) -> dict[str, Any]:
    """The file's options as text, lists and mappings: YAML's own guesses would make `007` a 7."""
    values = read_yaml(path)
    if not isinstance(values, dict):
        raise UserError(f"{path} should hold one `option: value` on each line.")
    if (found := values.pop("format_version", None)) not in (None, str(FORMAT_VERSION)):
        raise UserError(f"{path} has format_version {found}, and this shardtune reads {FORMAT_VERSION}. Upgrade it.")
    return values


def read_config(path: str, kind: type[Options], others: Sequence[str] = ()) -> dict[str, Any]:
    """The file's values for `kind`. It may also hold the options named in `others`."""
    values = read_values(path)
    recipe = values.get("recipe")  # is checked first, before another recipe's options are called unknown
    if issubclass(kind, RecipeOptions):
        kind.check_recipe(recipe)
    elif (
        recipe
        and kind.shares_config_with
        and all(recipe != other.default("recipe") for other in kind.shares_config_with)
    ):
        raise UserError(
            f"{path} is for the recipe {recipe}, and the data tools know only the shipped ones. Run that recipe's "
            "script with --dry_run true, which also checks the data, or give the data options as flags."
        )
    known = [name for other in (kind, *kind.shares_config_with) for name in accepted_names(other)]
    if unknown := [name for name, value in values.items() if name not in (*known, *others) and value is not None]:
        hint = "".join(dict.fromkeys(map(way_out, unknown))) or suggestion(unknown[0], [*kind.model_fields, *others])
        raise UserError(f"{path}: unknown option{'s' * (len(unknown) > 1)} {', '.join(unknown)}.{hint}")
    if kind.shares_config_with:
        values |= RULES["stage"].values.get(str(values.get("stage")), {})
        values = {(name in RULES and RULES[name].same_as) or name: value for name, value in values.items()}
        values = {name: value for name, value in values.items() if name in kind.model_fields}
    return {name: value for name, value in values.items() if value is not None}


def dump_config(options: Options, without: Sequence[str] = ()) -> str:
    """Every option that applies, with absolute input paths, so that the file works from any folder."""
    values = options.model_dump(mode="json")
    for name in ("overwrite_output_dir", "resume_from_checkpoint", *DryRunOptions.model_fields):  # of one launch
        values.pop(name, None)
    if values.get("adapter_name_or_path") or values.get("finetuning_type") == "full":
        values = {name: value for name, value in values.items() if name not in ADAPTER_SHAPE}
    if values.get("adapter_name_or_path") and not values["quantization_bit"]:
        values["quantization_bit"] = "none"  # left out, it would follow the adapter
    if values.get("adapter_name_or_path"):  # it has brought its tokens
        values = {name: value for name, value in values.items() if name not in TOKEN_OPTIONS}
    if values.get("max_steps"):
        del values["num_train_epochs"]
    for name in options.idle_averaging_options() if isinstance(options, AveragingOptions) else ():
        del values[name]
    for name in (*INPUT_PATHS, "dataset_dir", "media_dir", "data_cache_dir", "cache_dir"):
        if isinstance(options, DataOptions) and name in ("dataset", "eval_dataset"):
            values[name] = [from_any_folder(item, options.dataset_dir) for item in values[name]]
        elif (
            values.get(name)
            and os.path.exists(values[name])
            and not (name == "template" and (values[name] in ("auto", "default") or os.path.isdir(values[name])))
        ):
            values[name] = os.path.abspath(values[name])
    order = [
        "recipe",
        *(name for section in options.sections() for name in options.offered(section) if name not in without),
    ]
    unset = {name: "none" for name, value in values.items() if value is None and options.changed(name)}
    return config_text({name: value for name in order if (value := (values | unset).get(name)) is not None})


def config_text(values: dict[str, Any]) -> str:
    return yaml.dump({"format_version": FORMAT_VERSION, **values}, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        # Only double quotes keep every kind of line break as it was.
        return super().represent_scalar(tag, value, style if value.isprintable() else '"')
