"""The options as a checkpoint stores them, and how those of a resumed run differ."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic_core import to_jsonable_python

from shardtune.console import warn
from shardtune.errors import UserError
from shardtune.options.dry_run import DryRunOptions
from shardtune.options.fields import Options
from shardtune.options.output import OutputOptions


def stored_options(options: Options) -> dict[str, Any]:
    return options.model_dump(mode="json", exclude={*OutputOptions.model_fields, *DryRunOptions.model_fields})


def changed_options(before: Mapping[str, Any], now: Mapping[str, Any], kind: type[Options]) -> dict[str, str]:
    """A sentence for each, by name. An option that was added since the checkpoint had its default then."""

    def text(name: str, value: Any) -> str:
        if name in ("target_modules", "target_parameters", "modules_to_save") and not isinstance(value, str):
            value = sorted(value)
        if name == "lr_scheduler_kwargs":  # the order of lr_multipliers does matter: it names the groups
            value = dict(sorted(value.items()))
        if isinstance(value, float) and value.is_integer() and not name.endswith("_start"):  # there, 1 is not 1.0
            value = int(value)
        return "unset" if value is None else json.dumps(value, ensure_ascii=False)

    optional = [name for name in now if not kind.model_fields[name].is_required()]
    before = {name: to_jsonable_python(kind.default(name)) for name in optional} | dict(before)
    pairs = {name: (text(name, before.get(name)), text(name, value)) for name, value in now.items()}
    return {name: f"{name} was {old}, and is {new}" for name, (old, new) in pairs.items() if old != new}


def warn_of_removed_options(before: Mapping[str, Any], kind: type[Options]) -> None:
    for name in sorted(before.keys() - kind.model_fields.keys()):
        warn(f"The checkpoint was trained with {name} {json.dumps(before[name])}, and this script has no such option.")


def refuse_changes(what: object, changes: Sequence[str]) -> None:
    if changes:
        raise UserError(
            f"Cannot continue {what}, since its result or its metrics would change:\n"
            + "".join(f"  {line}\n" for line in changes)
            + "Undo the change, or start a new run in another output_dir."
        )
