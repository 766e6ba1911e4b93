"""`chat`: a conversation in the terminal, or over JSON lines for another program."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext, redirect_stdout, suppress
from functools import partial
from typing import Any

from shardtune.console import say
from shardtune.data.chat.messages import Message
from shardtune.data.images.sources import ImageSource
from shardtune.data.layouts.conversations import to_conversation
from shardtune.data.layouts.layout import Layout
from shardtune.data.questions import Prompted
from shardtune.data.records import BadRow
from shardtune.errors import UserError
from shardtune.generation.end_tokens import stop_tokens
from shardtune.generation.generator import room_for_answers
from shardtune.generation.predictions import AnswerReader
from shardtune.inference.answering import Answering, join
from shardtune.options.inference import ChatOptions
from shardtune.options.templates import SETTING_OPTIONS

TUNED, BASE = "tuned", "base"
_ATTACH = "/image"


class _Streamer:
    """`generate` gives it the prompt, and then each new token."""

    def __init__(self, reader: AnswerReader, write: Callable[[str], None]) -> None:
        self._reader, self._write, self._written = reader, write, 0
        self._ids: list[int] | None = None

    def put(self, tokens: Any) -> None:
        self._ids = [] if self._ids is None else self._ids + tokens.tolist()
        if self._reader.is_settled(self._ids):
            self.end()

    def end(self) -> None:
        if new := self._reader.text(self._ids or [])[self._written :]:
            self._written += len(new)
            self._write(new)


class Speakers:
    """The tuned model and, with `show_base`, its base. Both get the prompt of the template that was trained."""

    def __init__(self, options: ChatOptions) -> None:
        self._options, self._tuned, self._asked = options, Answering(options), 0
        base = None if self._tuned.spec.adapter_name_or_path or not options.show_base else self._base_of_whole_model()
        cluster = join(options)
        say(self._tuned.describe())
        self._generators = dict.fromkeys([BASE] * options.show_base + [TUNED], self._tuned.load(cluster))
        if base:
            base.tokenizer, base.template = self._tuned.tokenizer, self._tuned.template
            self._generators[BASE] = base.load(cluster)
        self.names, self._has_two = [*self._generators], bool(base)
        self._reader = AnswerReader(self._tuned.template, stop_tokens(self._tuned.model))

    def _base_of_whole_model(self) -> Answering:
        trained = self._tuned.trained_with
        if not trained.get("model_name_or_path"):
            raise UserError(
                f"show_base needs an adapter, or a model that shardtune made. {self._tuned.folder} is neither."
            )
        source = {name: trained.get(name) for name in ("model_name_or_path", "model_revision")}
        plain = {"template": "default", **{name: ChatOptions.default(name) for name in SETTING_OPTIONS}}
        return Answering(self._options.replace(**source, **plain, adapter_name_or_path=None))

    def answer(self, name: str, row: dict[str, Any], write: Callable[[str], None]) -> tuple[str, bool]:
        """Returns it without its reasoning, and whether it has ended. The n-th question has the samples of row n."""
        tuned, layout = self._tuned, Layout(system=self._tuned.system)
        try:
            conversation = to_conversation(row, layout, needs_answer=False)
            asked = Prompted(prompt := tuned.prompter.ids(conversation), images=tuned.template.images_in(conversation))
        except BadRow as error:
            raise UserError(f"The conversation cannot be used: {error}.") from None
        limit = room_for_answers(tuned.config, len(prompt), self._options.max_new_tokens, "the conversation")
        with tuned.model.disable_adapter() if name == BASE and not self._has_two else nullcontext():
            (ids,) = self._generators[name].answers([asked], [self._asked], limit, _Streamer(self._reader, write))
        self._asked += name == TUNED
        return self._reader.final_answer(prompt, ids), ids[-1] in stop_tokens(tuned.model)


def chat(options: ChatOptions) -> None:
    with redirect_stdout(sys.stderr):  # standard output is for the answers
        speakers = Speakers(options)
    (_over_json_lines if options.json_lines else _in_the_terminal)(speakers)


def _typed() -> Iterator[str]:
    if is_terminal := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  # importing it gives `input` line editing
        say("Type a message. `clear` starts a new conversation, and `exit` or Ctrl-D ends the chat.")
        say(f"`{_ATTACH} FILE` adds an image to the next message, for a model that takes images.")
    with suppress(EOFError):
        while (line := input("\nUser: " * is_terminal).strip()) != "exit":
            yield from filter(None, [line])


def _in_the_terminal(speakers: Speakers) -> None:
    history, images = list[Message](), list[dict[str, str]]()
    labels = {BASE: "Base: ", TUNED: "Tuned: " if BASE in speakers.names else "Assistant: "}
    write = partial(print, end="", flush=True)
    for line in _typed():
        if line == "clear":
            history, images = [], []
            continue
        if line.startswith(f"{_ATTACH} "):
            source = ImageSource(line.removeprefix(_ATTACH).strip().strip("\"'"))
            if source.is_a_file and not os.path.isfile(source.path()):
                print(f"There is no file {source.path()}.", flush=True)
            else:
                images.append({"type": "image", "image": str(source.given)})
            continue
        content = [*images, {"type": "text", "text": line}] if images else line
        asked, images = [*history, {"role": "user", "content": content}], []
        try:
            for name in speakers.names:
                write(labels[name])
                answer, has_ended = speakers.answer(name, {"messages": asked}, write)
                print("" if has_ended else " [cut off at max_new_tokens]", flush=True)
            history = [*asked, {"role": "assistant", "content": answer}]
        except KeyboardInterrupt:
            print(" [interrupted, and forgotten]", flush=True)
        except UserError as error:
            print(f"\n{error} `clear` starts a new conversation.", flush=True)


def _over_json_lines(speakers: Speakers) -> None:
    """docs/generating.md has the format."""

    def send(**event: Any) -> None:
        print(json.dumps(event), flush=True)

    send(ready=speakers.names)
    for line in filter(str.strip, sys.stdin):
        try:
            row = {"messages": (given := json.loads(line))["messages"], "images": given.get("images")}
        except (ValueError, KeyError, TypeError):
            send(error='Each line should be a JSON object with "messages".')
            continue
        try:
            for name in speakers.names:
                answer, has_ended = speakers.answer(name, row, lambda text: send(model=name, text=text))  # noqa: B023
                send(model=name, answer=answer, finished=has_ended)
        except UserError as error:
            send(error=str(error))
