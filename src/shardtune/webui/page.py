"""The page: the form on the left, and on the right what is done with it."""

from collections.abc import Callable, Iterator
from typing import Any

import gradio as gr

from shardtune.errors import UserError
from shardtune.options.fields import Language, help_of
from shardtune.webui import markup
from shardtune.webui.commands import Tools, shown_command
from shardtune.webui.form import (
    CHOOSERS,
    FIELDS,
    PANELS,
    Setup,
    applies,
    choices_of,
    default_of,
    for_a_shell,
    load_values,
)
from shardtune.webui.jobs import ACTIVE, RESUMABLE, Jobs
from shardtune.webui.loss_charts import LossCharts
from shardtune.webui.words import word

Values = dict[Any, Any]  # by component
_SLIDERS, _SLIDER_END = ("lora_rank", "lora_alpha"), 512
_SUGGESTIONS = {
    "zero_stage": ["", "0", "1", "2", "3"],
    "init_weights": ["true", "false", "gaussian", "pissa", "pissa_niter_16", "olora", "loftq"],
}
_EXAMPLES = {"lorap_lr_ratio": "16", "swa_start": "0.75", "time": "4:00:00"}
_POLL_SECONDS = 2
# Scroll the log to its end, unless the pointer is on it.
_FOLLOW_THE_LOG = """() => { setTimeout(() => {
    const log = document.querySelector("#log textarea");
    if (log && !log.matches(":hover")) log.scrollTop = log.scrollHeight;
}, 100); }"""


class Page:
    def __init__(self, jobs: Jobs, language: Language) -> None:
        self._jobs, self._tools, self._first_language = jobs, Tools(jobs.environment), language
        self._losses = LossCharts()
        self._fields: dict[str, Any] = {}
        self._worded: dict[Any, Callable[[Language], dict[str, str]]] = {}
        with gr.Blocks(title="shardtune", analytics_enabled=False, fill_width=True) as self.blocks:
            with gr.Row():
                gr.HTML("<h1>shardtune</h1>", elem_id="title", padding=False)
                languages = [("English", "en"), ("中文", "zh")]
                self._language = gr.Radio(languages, value=language, container=False, elem_id="language", scale=0)
            with gr.Row():
                with gr.Column(scale=1):
                    self._lay_out_form()
                with gr.Column(scale=1, elem_id="results"):
                    self._lay_out_results()
            self._connect()

    def _with_word(self, kind: Any, key: str, attribute: str = "label", **settings: Any) -> Any:
        return self._with_words(kind, lambda language: {attribute: word(key, language)}, **settings)

    def _with_words(self, kind: Any, words: Callable[[Language], dict[str, str]], **settings: Any) -> Any:
        component = kind(**words(self._first_language), **settings)
        self._worded[component] = words
        return component

    def _button(self, key: str, **settings: Any) -> Any:
        return self._with_word(gr.Button, key, "value", elem_id=f"do_{key}", min_width=100, **settings)

    def _lay_out_form(self) -> None:
        for panel in PANELS:
            with self._with_word(
                gr.Accordion, panel.name, open=panel.is_open, elem_classes="panel", elem_id=f"panel_{panel.name}"
            ):
                self._lay_out_rows(panel.shown)
                with self._with_word(gr.Accordion, "more", open=False):
                    self._lay_out_rows([panel.folded[start : start + 2] for start in range(0, len(panel.folded), 2)])

    def _lay_out_rows(self, rows: list[list[str]]) -> None:
        for row in rows:
            with gr.Row():
                self._fields |= {name: self._field(name) for name in row}

    def _field(self, name: str) -> Any:
        field = FIELDS[name]
        settings: dict[str, Any]
        kind, settings = gr.Textbox, {"max_lines": 12 if name == "system" else 1}
        if field.annotation is bool:
            kind, settings = gr.Checkbox, {}
        elif name in _SLIDERS:
            kind, settings = gr.Slider, {"minimum": 1, "maximum": _SLIDER_END, "step": 1, "value": field.default}
        elif choices := choices_of(field.annotation):
            kind, settings = (
                gr.Dropdown,
                {"choices": ["", "none"] * (field.default is None) + choices, "filterable": False},
            )
        elif name in _SUGGESTIONS:
            kind, settings = gr.Dropdown, {"choices": _SUGGESTIONS[name], "allow_custom_value": True}

        def words(language: Language) -> dict[str, str]:
            label = f"{name} ({word('required', language)})" if field.is_required() else name
            example = {"placeholder": word("example", language).format(_EXAMPLES[name])} if name in _EXAMPLES else {}
            return {"label": label, "info": help_of(field, language), **example}

        shared = {
            "value": default_of(name),
            "visible": applies(name, {chooser: default_of(chooser) for chooser in CHOOSERS}),
            "elem_id": name,
            "interactive": True,
        }
        component = self._with_words(kind, words, **shared | settings)
        if kind is gr.Slider:  # the option's own limits decide, and their error names it
            component.preprocess = lambda value: value
        return component

    def _lay_out_results(self) -> None:
        with gr.Row():
            self._do = {key: self._button(key) for key in ("preview", "dry_run")}
            self._do["start"] = self._button("start", variant="primary")
        self._message = gr.HTML(elem_id="message", padding=False, visible=False)
        with gr.Tabs() as self._tabs:
            with self._with_word(gr.Tab, "checks", id="checks"):
                self._hint = self._with_words(
                    gr.HTML, lambda language: {"value": markup.note(word("hint", language))}, padding=False
                )
                self._result = gr.HTML(elem_id="result", padding=False)
            with self._with_word(gr.Tab, "files", id="files") as self._files_tab:
                shown: dict[str, Any] = {
                    "interactive": False,
                    "buttons": ["copy"],
                    "lines": 3,
                    "max_lines": 14,
                    "autoscroll": False,
                }
                self._command, self._yaml = (
                    self._with_word(gr.Textbox, key, elem_id=key, **shown) for key in ("command", "yaml")
                )
                self._path = self._with_word(gr.Textbox, "path", elem_id="path", placeholder="run.yaml", max_lines=1)
                with gr.Row():
                    self._do |= {key: self._button(key) for key in ("save", "load")}
            with self._with_word(gr.Tab, "runs", id="runs"):
                self._run = self._with_word(gr.Dropdown, "run", choices=[], elem_id="run", allow_custom_value=True)
                self._state = gr.HTML(elem_id="state", padding=False)
                with gr.Row():
                    self._do |= {key: self._button(key, interactive=False) for key in ("stop", "resume")}
                self._charts = gr.HTML(elem_id="charts", padding=False)
                self._log = self._with_word(gr.Textbox, "log", elem_id="log", interactive=False, lines=10, max_lines=10)

    def _connect(self) -> None:
        fields, do = [*self._fields.values()], self._do
        quiet: dict[str, Any] = {"show_progress": "hidden", "concurrency_limit": 4, "trigger_mode": "always_last"}
        form, shown = {*fields, self._language, self._path}, [self._message, self._tabs, self._hint, self._result]
        drawn = gr.State("")  # the chart that this tab shows
        watched = [self._state, self._charts, drawn, self._log, do["stop"], do["resume"]]
        self._language.change(self._translate, self._language, [*self._worded], **quiet)
        choosers = [self._fields[name] for name in CHOOSERS]
        gr.on([chooser.change for chooser in choosers], self._show_what_applies, choosers, fields, **quiet)
        changes = [self._files_tab.select, *(field.change for field in fields)]
        gr.on(changes, self._describe, form, [self._command, self._yaml], **quiet)
        tick, listed = gr.Timer(_POLL_SECONDS).tick, gr.State([])
        gr.on([tick, self._run.change], self._watch, [self._run, self._language, drawn], watched, **quiet)
        gr.on([tick, self.blocks.load], self._list_runs, [self._run, listed], [self._run, listed], **quiet)
        gr.on([self._log.change, self._tabs.select], None, js=_FOLLOW_THE_LOG)
        for key, action, inputs, outputs in (
            ("preview", self._preview, form, shown),
            ("dry_run", self._dry_run, form, shown),
            ("start", self._start, form, [*shown, self._run]),
            ("save", self._save, form, shown),
            ("load", self._load, form, [*shown, *fields]),
            ("stop", self._stop, {self._run, self._language}, shown),
            ("resume", self._resume, {self._run, self._language}, shown),
        ):
            do[key].click(self._reporting(action), inputs, outputs, api_name=key, **quiet | {"trigger_mode": "once"})

    def _reporting(self, action: Callable[[Values], Values]) -> Callable[[Values], Iterator[Values]]:
        def act(values: Values) -> Iterator[Values]:
            # An earlier check's result would pass for that of a check that fails.
            stale = {self._result: ""} if action in (self._preview, self._dry_run) else {}
            yield self._saying(word("working", values[self._language])) | stale
            try:
                yield self._saying("") | action(values)
            except (UserError, OSError) as error:
                yield self._saying(str(error), "problem")
            except Exception as error:
                yield self._saying(repr(error), "problem")
                raise

        return act

    def _saying(self, message: str, kind: str = "note") -> Values:
        return {self._message: gr.update(value=markup.note(message, kind), visible=bool(message))}

    def _setup(self, values: Values) -> Setup:
        return Setup.of({name: values[self._fields[name]] for name in FIELDS})

    def _translate(self, language: Language) -> list[Any]:
        """No field's value is touched."""
        return [gr.update(**words(language)) for words in self._worded.values()]

    def _show_what_applies(self, *chosen: str) -> list[Any]:
        return [gr.update(visible=applies(name, dict(zip(CHOOSERS, chosen, strict=True)))) for name in self._fields]

    def _describe(self, values: Values) -> tuple[str, str]:
        try:
            return for_a_shell(shown_command(setup := self._setup(values))), setup.yaml()
        except UserError as error:
            return "", f"# {error}"

    def _showing(self, content: str) -> Values:
        return {self._result: content, self._hint: gr.update(visible=False), self._tabs: gr.Tabs(selected="checks")}

    def _preview(self, values: Values) -> Values:
        return self._showing(markup.preview(*self._tools.preview(self._setup(values)), values[self._language]))

    def _dry_run(self, values: Values) -> Values:
        return self._showing(markup.block(self._tools.dry_run(self._setup(values))))

    def _file(self, values: Values) -> str:
        if not (path := str(values[self._path] or "").strip()):
            raise UserError(word("no_path", values[self._language]))
        return path

    def _save(self, values: Values) -> Values:
        setup, language = self._setup(values), values[self._language]
        setup.save(self._file(values))
        left_out = [word("not_saved", language).format(", ".join(setup.launch))] * bool(setup.launch)
        return self._saying("\n".join([word("saved", language).format(self._file(values)), *left_out]))

    def _load(self, values: Values) -> Values:
        notes = [word("loaded", values[self._language]).format(self._file(values))]
        loaded = load_values(self._file(values), values[self._fields["recipe"]], notes.append)
        for name in _SLIDERS:  # a file's value is never rounded to fit
            value = float(loaded[name])
            span = {
                "minimum": min(1, value),
                "maximum": max(_SLIDER_END, value),
                "step": 1 if value.is_integer() else "any",
            }
            loaded[name] = gr.update(value=value, **span)
        return {self._fields[name]: value for name, value in loaded.items()} | self._saying("\n".join(notes))

    def _runs(self) -> list[tuple[str, str]]:
        return [(job.title, job.name) for job in self._jobs.all()]

    def _list_runs(self, chosen: str | None, listed: list[tuple[str, str]]) -> Any:
        """Another tab may have started one. An open list is left alone unless it has changed."""
        if (runs := self._runs()) == listed:
            return gr.skip()
        return gr.update(choices=runs, **{} if chosen or not runs else {"value": runs[0][1]}), runs

    def _start(self, values: Values) -> Values:
        name = self._jobs.start(self._setup(values)).name
        return {self._run: gr.update(choices=self._runs(), value=name), self._tabs: gr.Tabs(selected="runs")}

    def _stop(self, values: Values) -> Values:
        self._jobs.stop(self._jobs.named(values[self._run]))
        return {}

    def _resume(self, values: Values) -> Values:
        self._jobs.resume(self._jobs.named(values[self._run]))
        return {}

    def _watch(self, name: str | None, language: Language, drawn: str) -> tuple[Any, ...]:
        try:
            job = self._jobs.named(name)
        except UserError:
            hint = word("choose_a_run" if self._jobs.all() else "no_runs", language)
            return markup.note(hint), "", "", "", gr.skip(), gr.skip()
        phase, log = self._jobs.phase(job), self._jobs.log(job)
        if phase == "stopped" and (message := job.status.get("message")) and message in log:
            log = log[: log.rindex(message)] + message  # the launcher's report that follows calls any stop a failure
        state, chart = markup.progress(self._jobs, self._losses, job, phase, language)
        buttons = (gr.update(interactive=can) for can in (phase in ACTIVE, phase in RESUMABLE))
        return state, gr.skip() if chart == drawn else chart, chart, log, *buttons
