"""What the option `template` may name, and the variables that a template is given."""

import json
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator

from shardtune.options.fields import Pairs, Place

SWITCHES = ("enable_thinking", "reasoning_effort")  # variables that have an option of their own
SETTING_OPTIONS = (*SWITCHES, "chat_template_kwargs")


class Family(NamedTuple):
    """The models that one of LLaMA-Factory's template names is for."""

    model_types: str  # a pattern for the start of the config's model_type
    marker: str  # text that their own template writes
    thinks: bool = False  # whether the name turns thinking on, unless it ends in _nothink


_CHATML, _USER, _DEEPSEEK = "<|im_start|>", "<|user|>", "<\uff5cUser\uff5c>"
# By a pattern for the name, without any _nothink. The first that matches counts.
_FAMILIES = {
    r"qwen3\w*": Family("qwen3", _CHATML, True),
    r"qwen(2\w*)?": Family("qwen", _CHATML),
    r"chatml": Family("", _CHATML),
    r"smollm\d?|yi": Family("llama|smol", _CHATML),
    r"llava(_next)?": Family("llava", "USER:"),
    r"llava_next_mistral|pixtral": Family("llava|mistral3", "[INST]"),
    r"smolvlm\d?": Family("idefics3|smolvlm", "<end_of_utterance>"),
    r"llama2": Family("llama", "[INST]"),
    r"llama3|mllama": Family("m?llama", "<|start_header_id|>"),
    r"llama4": Family("llama4", "<|header_start|>"),
    r"gemma4\w*": Family("gemma4", "<|turn>", True),
    r"gemma[23]?n?": Family("gemma", "<start_of_turn>"),
    r"mi(ni)?stral\w*": Family("mi(ni)?stral|mixtral", "[INST]"),
    r"deepseekr1": Family("", _DEEPSEEK, True),
    r"deepseek3": Family("deepseek", _DEEPSEEK),
    r"deepseek": Family("deepseek|llama", "User: "),
    r"deepseekcoder": Family("deepseek|llama", "### Instruction:"),
    r"glm4_\w+|glm5\w*|glmz1": Family("glm", _USER, True),
    r"glm4v?|chatglm3": Family("(chat)?glm", _USER),
    r"gpt(_oss)?": Family("gpt_oss", "<|start|>"),
    r"phi4": Family("phi", "<|im_sep|>"),
    r"phi(_small|4_mini)?": Family("phi", _USER),
    r"olmo": Family("olmo", _USER),
    r"zephyr": Family("mistral|llama", _USER),
    r"cohere": Family("cohere", "<|USER_TOKEN|>"),
    r"granite\d": Family("granite", "<|start_of_role|>"),
    r"exaone": Family("exaone", "[|user|]"),
    r"falcon_h1": Family("falcon_h1", _CHATML),
    r"lfm2\w*": Family("lfm2", _CHATML),
    r"intern2": Family("intern", _CHATML),
    r"ernie": Family("ernie", "", True),
    r"seed_oss": Family("seed_oss", "", True),
    r"minimax\d": Family("minimax", ""),
    r"hunyuan\w*": Family("hunyuan", ""),
}


def family_of(template: str) -> Family | None:
    """If this is such a name, and no file."""
    name = template.removesuffix("_nothink")
    found = next((family for pattern, family in _FAMILIES.items() if re.fullmatch(pattern, name)), None)
    return None if os.path.isfile(template) else found


def _is_a_template(template: str) -> str:
    if template not in ("auto", "default") and not os.path.isfile(template) and not family_of(template):
        raise ValueError(
            "should be auto, default, a Jinja file, or LLaMA-Factory's name for the model's family, such as qwen3 or "
            "llama3. auto is the model's own"
        )
    return template


def typed(value: Any) -> Any:
    """Flags, YAML and CSV cells arrive as text, and to Jinja the text `false` is true."""
    if isinstance(value, dict):
        return {key: typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(typed, value)]
    is_literal = isinstance(value, str) and re.fullmatch(r"true|false|-?(0|[1-9][0-9]*)(\.[0-9]+)?", value.lower())
    return json.loads(value.lower()) if is_literal else value


TemplateName = Annotated[Place, AfterValidator(_is_a_template)]
Variables = Annotated[dict[str, Any], Pairs, AfterValidator(typed)]


def template_settings(options: Mapping[str, Any]) -> dict[str, Any]:
    """The template's variables, from options that may be text, as in a run.yaml."""
    settings: dict[str, Any] = typed(dict(options.get("chat_template_kwargs") or {}))
    settings |= {name: typed(options[name]) for name in SWITCHES if options.get(name) is not None}
    if family := family_of(name := str(options.get("template"))):
        if name.endswith("_nothink"):
            settings["enable_thinking"] = False  # LLaMA-Factory's web UI writes enable_thinking: true beside it
        elif family.thinks:
            settings.setdefault("enable_thinking", True)
    return settings
