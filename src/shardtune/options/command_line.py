"""The front door of every script: Fire, with each of its guesses taken away.

Left to itself, Fire runs the function before it rejects a misspelt flag, runs it on `--help`, and turns `false`,
`a,b` or `1.10` into Python values of its own choosing. Here it only ever sees known flags, as `--name=text`.
"""

import inspect
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from string import Template
from typing import Any, TypeVar

import fire

from shardtune.console import plain_errors, say
from shardtune.errors import UserError, suggestion
from shardtune.job.watch import watching
from shardtune.options.config_file import accepted_names, read_config
from shardtune.options.fields import Language, Options
from shardtune.options.help_text import help_text
from shardtune.options.llama_factory import RULES, translate
from shardtune.options.scripts import hand_over
from shardtune.options.training import DDP_TIMEOUT

T = TypeVar("T", bound=Options)
_FLAG = re.compile(r"--([A-Za-z][\w-]*)(?:=(.*))?", re.DOTALL)


def run_script(script: Callable[[Any], None], task: Any) -> None:
    """Run `script` with the options on this process's command line, once they have all been checked.

    `task` is a `Task`, or for a script that has none, its options class.
    """
    kind = task if isinstance(task, type) and issubclass(task, Options) else task.options
    hand_over(script, kind, None if task is kind else task)
    arguments = _as_typed(sys.argv[1:])
    with plain_errors():
        if language := asked_for_help(arguments):
            say(help_text(inspect.getdoc(script) or "", kind, language))
        else:
            options = parse_options(kind, arguments)
            with watching(getattr(options, "ddp_timeout", DDP_TIMEOUT)):
                script(options)


def asked_for_help(arguments: Sequence[str]) -> Language | None:
    if arguments and not {"--help", "-h", "--help=zh"} & set(arguments):
        return None
    return "zh" if re.search(r"(^| )(--help|-h)[ =]zh( |$)", " ".join(arguments)) else "en"


def take_flags(arguments: Sequence[str], kind: type[Options]) -> tuple[list[str], list[str]]:
    """The words that are `kind`'s flags or their values, and the others."""
    own: list[str] = []
    others: list[str] = []
    target = others
    for word in arguments:
        if flag := _FLAG.fullmatch(word):
            target = own if flag[1].replace("-", "_") in kind.model_fields else others
        target.append(word)
    return own, others


def _as_typed(arguments: list[str]) -> list[str]:
    """torch's launcher, which Accelerate uses, turns `$$` into `$` and `$local_rank` into a number. Undo that."""
    if not arguments or "TORCHELASTIC_RUN_ID" not in os.environ:
        return arguments
    typed = parent_command()[-len(arguments) :]
    expanded = [Template(word).safe_substitute(local_rank=os.environ.get("LOCAL_RANK")) for word in typed]
    return typed if expanded == arguments else arguments


def parent_command() -> list[str]:
    try:
        return os.fsdecode(Path(f"/proc/{os.getppid()}/cmdline").read_bytes()).split("\0")[:-1]
    except OSError:
        return []


def parse_options(kind: type[T], arguments: Sequence[str]) -> T:
    """Defaults, then `--config`, then flags."""
    names = ["config", *accepted_names(kind)]

    @fire.decorators.SetParseFn(str)
    def collect(**flags: str) -> T:
        values = read_config(flags.pop("config"), kind) if "config" in flags else {}
        values = _without_alternatives(kind, values, flags) | flags
        return kind(**(translate(values, flags) if kind.knows_llama_factory else values))

    collect.__signature__ = inspect.Signature(
        [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in names]
    )
    command = [f"--{name}={text}" for name, text in _spell_out(kind, names, arguments).items()]
    options: T = fire.Fire(collect, command=command, serialize=lambda _: None)
    return options


def _spell_out(kind: type[Options], names: list[str], arguments: Sequence[str]) -> dict[str, str]:
    """Each flag's text, by its declared name. A repeated flag keeps its last value."""
    switches = {name for name, field in kind.model_fields.items() if field.annotation is bool}
    switches.update(name for section in kind.sections() for name in section.may_stand_alone)
    switches.update(name for name, rule in RULES.items() if name in names and not rule.same_as)
    flags: dict[str, str] = {}
    rest = list(arguments)
    while rest:
        word = rest.pop(0)
        if not (flag := _FLAG.fullmatch(word)):
            hint = suggestion(word.split("=")[0], names, "--")
            raise UserError(f"Unexpected argument {word!r}: write --name value, and quote a value with spaces.{hint}")
        name, text = flag[1].replace("-", "_"), flag[2]
        if text is None and rest and not _FLAG.fullmatch(rest[0]):
            text = rest.pop(0)
        if name == "local_rank":  # appended by the `deepspeed` launcher, which also sets LOCAL_RANK
            continue
        if text is None and name not in names and (negated := re.sub("^no_?", "", name)) in switches:
            name, text = negated, "false"
        if name not in names:
            raise UserError(f"Unknown option --{name}.{suggestion(name, names, '--')} See --help.")
        if text is None and name not in switches:
            raise UserError(f"--{name} needs a value. If the value starts with --, write --{name}=VALUE.")
        flags[name] = "true" if text is None else text
    return flags


def _without_alternatives(kind: type[Options], values: dict[str, Any], flags: dict[str, str]) -> dict[str, Any]:
    """The file's values, less those that a flag sets in another way."""
    replaced: set[str] = set()
    chosen = {name for name, text in flags.items() if not kind.means_none(name, text)}
    for section in kind.sections():
        for ways in section.alternatives:
            for way in ways:
                if chosen & set(way):
                    replaced.update(name for other in ways if other is not way for name in other)
    return {name: value for name, value in values.items() if name not in replaced}
