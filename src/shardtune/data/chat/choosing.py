"""The chat template that the options name."""

import re
from collections.abc import Mapping
from typing import Any

from shardtune.console import warn
from shardtune.data.chat.default_template import DEFAULT_JINJA, DefaultTemplate
from shardtune.data.chat.jinja_template import ChatTemplate
from shardtune.data.chat.messages import Conversation
from shardtune.data.chat.templates import Template
from shardtune.data.images.reader import ImageReader
from shardtune.errors import UserError
from shardtune.options.fields import Options
from shardtune.options.templates import family_of, template_settings
from shardtune.pretrained import load_config, takes_images
from shardtune.text_files import read_text

_PROBE = Conversation([{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}], [])


def choose_template(
    tokenizer: Any,
    template: str,
    day: str | None = None,
    settings: Mapping[str, Any] | None = None,
    images: ImageReader | None = None,
) -> Template:
    """`auto`, `default` or a file. It also becomes the tokenizer's, and so is saved with the result."""
    # Text rendered by DEFAULT_JINJA would be tokenised whole, and not piece by piece as the run that saved it did.
    if template not in ("auto", "default") and (source := read_text(template)) != DEFAULT_JINJA:
        tokenizer.chat_template = source
        return ChatTemplate(tokenizer, template, day, settings or {}, images)
    if template == "auto" and images and (own := images.own_template()):
        tokenizer.chat_template = own
        return ChatTemplate(tokenizer, "the processor's own", day, settings or {}, images)
    if template == "auto" and tokenizer.chat_template not in (None, "", DEFAULT_JINJA):
        return ChatTemplate(tokenizer, "the tokenizer's own", day, settings or {}, images)
    tokenizer.chat_template = DEFAULT_JINJA
    return DefaultTemplate(tokenizer, images)


def template_of(
    tokenizer: Any, options: Options, model: Any, trained_with: Mapping[str, Any] | None = None
) -> Template:
    """With its variables: the options', and then those of an earlier training. `model` says where the config is."""
    values, earlier = dict(options), trained_with or {}
    name, own = values["template"], template_settings(values)
    day, family = values.get("template_date") or earlier.get("template_date"), family_of(name)
    config = _config(model)
    images = ImageReader(config, tokenizer, model, options) if takes_images(config) else None
    chosen = choose_template(tokenizer, "auto" if family else name, day, template_settings(earlier) | own, images)
    if family:
        kind = config and config.model_type
        is_own = isinstance(chosen, ChatTemplate) and family.marker in tokenizer.decode(chosen.prompt_ids(_PROBE))
        if not is_own or (kind and not re.match(family.model_types, kind)):
            has = "another chat template" if isinstance(chosen, ChatTemplate) else "no chat template of its own"
            raise UserError(
                f"template {name} stands for the own template of that family's models, and this {kind or 'tokenizer'} "
                f"{'model ' * bool(kind)}has {has}. Give --template auto for the model's own, --template default for "
                "LLaMA-Factory's plain one, or a Jinja file, such as the chat_template.jinja of an instruct model."
            )
    for variable in (variable for variable in own if not chosen.reads(variable)):
        if variable != "enable_thinking":
            raise UserError(f"The chat template ({chosen.name}) has no variable {variable}. Leave it out.")
        if not (family or own[variable]):  # LLaMA-Factory's files have it for any model
            effect = "only leaves out the rows' reasoning" if isinstance(chosen, ChatTemplate) else "has no effect"
            warn(f"The chat template ({chosen.name}) has no switch for thinking, so enable_thinking {effect}.")
    return chosen


def _config(model: Any) -> Any:
    """The data tools may be given a tokenizer alone."""
    try:
        return load_config(model) if hasattr(model, "pretrained_source") else None
    except UserError:
        return None
