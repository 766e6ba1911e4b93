"""The model card. It is fit to publish: it names no folder of this machine, and quotes no row of the data."""

import re
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any, ClassVar

import yaml

from shardtune.options.config_file import INPUT_PATHS
from shardtune.options.hub import HubOptions
from shardtune.options.output import OutputOptions
from shardtune.options.recipes import ClassifyOptions, DistillOptions, DpoOptions, KtoOptions
from shardtune.output.card_file import sealed
from shardtune.shipping.public_names import on_the_hub, without_folders
from shardtune.shipping.result import Result
from shardtune.shipping.serving import how_to_serve

_LEFT_OUT = {
    *("model_name_or_path", "dataset", "eval_dataset", "system"),  # they have sections of their own
    *("dataset_dir", "media_dir", "data_cache_dir", "cache_dir", *OutputOptions.model_fields, *HubOptions.model_fields),
}
_SHIPPED = {name for kind in (ClassifyOptions, DistillOptions, DpoOptions, KtoOptions) for name in kind.model_fields}
_PATHS = (*INPUT_PATHS, "compute_metrics")
_HUB_DATA = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:[@:].*)?")
_NUMBER_OR_SWITCH = re.compile(r"true|false|-?\d+(\.\d+)?(e-?\d+)?")


def model_card(result: Result) -> bytes:
    parts = [f"---\n{yaml.safe_dump(_metadata(result), sort_keys=False)}---", f"# {_text(result.name)}"]
    for section in (_introduction, _use, _data, _metrics, _options):
        parts += section(result)
    return sealed("\n\n".join(parts) + "\n")


def _text(value: object) -> str:
    """Markdown that shows it as it is, on one line."""
    return re.sub(r"[\\`*\[\]<>|&#~$]|(?<!\w)_|_(?![^\W_])", r"\\\g<0>", " ".join(str(value).split()))


def _block(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _hub_base(result: Result) -> tuple[str | None, str | None]:
    name, commit = on_the_hub(result.base or "/")
    return name, name and (commit or result.revision)


def _metadata(result: Result) -> dict[str, Any]:
    base, adapter = _hub_base(result)[0], result.adapter
    found = map(_HUB_DATA.fullmatch, result.run.get("dataset") or ())
    metadata = {
        "library_name": "gguf" if result.is_gguf else "peft" if adapter else "transformers",
        "pipeline_tag": result.task,
        "base_model": base,
        "base_model_relation": base and ("adapter" if adapter else "finetune"),
        "datasets": [*dict.fromkeys(name[1] for name in found if name)],
        "tags": ["shardtune", *["dora" if adapter.get("use_dora") else "lora"] * bool(adapter)],
    }
    return {key: value for key, value in metadata.items() if value}


def _introduction(result: Result) -> Iterator[str]:
    name, revision = _hub_base(result)
    if name:
        base = _text(name) + (f" (revision {_text(revision)})" if revision else "")
    else:
        base = f"the local model {_text(without_folders(result.base))}" if result.base else "an unnamed model"
    kind = f"A {'DoRA' if result.adapter.get('use_dora') else 'LoRA'} adapter for" if result.adapter else "Tuned from"
    recipe = f", by the recipe {_text(result.run['recipe'])}" if "recipe" in result.run else ""
    yield f"{kind} {base}{recipe}. Saved by shardtune {version('shardtune')}. {result.origin}".strip()
    if [*result.config.get("id2label", {}).values()] == ["reward"]:
        yield "A reward model: its one output scores a conversation that is rendered with its chat template."
    elif result.task == "text-classification":
        labels = sorted(result.config.get("id2label", {}).items(), key=lambda pair: int(pair[0]))
        yield f"Labels: {', '.join(_text(label) for _, label in labels)}."


def _use(result: Result) -> Iterator[str]:
    name, revision = _hub_base(result)
    advice = how_to_serve(result, ".", name or f"path/to/{without_folders(result.base or 'base')}", revision)
    if advice:
        yield from ("## Use", advice.text, _block("\n".join(advice.lines()), "bash"))
        yield "The paths are those within a folder that has these files."
    if system := result.run.get("system"):
        yield from ("It was trained with this system message:", _block(system, "text"))


def _data(result: Result) -> Iterator[str]:
    lines = []
    for title, option, count in (("Training", "dataset", "train_rows"), ("Evaluation", "eval_dataset", "eval_rows")):
        names = [_text(without_folders(name)) for name in result.run.get(option) or ()]
        if rows := result.summary.get(count):
            lines.append(f"- {title}: {rows:,} rows of {', '.join(names) or 'the training data, held out'}")
        elif names:
            lines.append(f"- {title}: {', '.join(names)}")
    if rows := result.summary.get("rows_with_images"):
        lines.append(f"- {rows:,} of the training rows have images.")
    if lines:
        yield from ("## Data", "\n".join(lines))


def _metrics(result: Result) -> Iterator[str]:
    def number(key: str) -> str:
        return f"{value:.4g}" if isinstance(value := result.summary.get(key), int | float) else ""

    if not (summary := result.summary):
        return
    yield "## Metrics"
    step = summary.get("result_step", summary.get("steps", 0))
    is_average = summary.get("result_is_average", summary.get("swa_snapshots"))
    weights = f" The weights are {'an average that ends at' if is_average else 'those of'} step {step:,}."
    weights = weights if step else " The weights are those from before the training, which evaluated best."
    loss = f", and its last training loss was {number('loss')}" if number("loss") else ""
    exported = " These figures are from before the export." * bool(result.origin)
    yield f"The run took {summary.get('steps', 0):,} steps{loss}.{weights}{exported}"
    if names := [key for key in summary if key.startswith("eval_") and key != "eval_rows" and number(key)]:
        rows = [f"| {_text(key)} | {number(f'initial_{key}')} | {number(key)} |" for key in names]
        yield "\n".join(["| Metric | Before training | Result |", "|---|---|---|", *rows])


class _Unquoted(yaml.SafeDumper):
    """The options are all text by now, and a number should still look like one."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]


def _options(result: Result) -> Iterator[str]:
    """The text of a script's own option could be a key or a path, so of those only numbers and switches are shown."""
    shown = {
        name: without_folders(value) if name in _PATHS and isinstance(value, str) else value
        for name, value in result.run.items()
        if value and name not in _LEFT_OUT
        if name in _SHIPPED or _NUMBER_OR_SWITCH.fullmatch(str(value))
    }
    if "recipe" in shown:
        text = yaml.dump(shown, Dumper=_Unquoted, sort_keys=False, allow_unicode=True)
        yield from ("## Options", _block(text.rstrip("\n"), "yaml"))
