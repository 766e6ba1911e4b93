"""The page's pieces of HTML. Whatever comes from a user, the data or a log passes through `text`."""

import re
from contextlib import suppress
from typing import Any

from shardtune.errors import UserError
from shardtune.options.fields import Language
from shardtune.report.plot import text
from shardtune.report.translation import translated
from shardtune.webui.jobs import Job, Jobs, Phase
from shardtune.webui.labels import LABELS, label_of
from shardtune.webui.loss_charts import LossCharts
from shardtune.webui.tool_runs import ToolRun
from shardtune.webui.words import word

# The flags that errors advise, and that are not fields.
_ADVICE = {
    "with its recipe and --do_train false": "in the Evaluate tab, with the method evaluate",
    "--dry_run true": "the Dry run button",
}


def note(message: str, kind: str = "note") -> str:
    return (
        f'<p class="{kind}" role="{"alert" if kind == "problem" else "status"}">{text(message)}</p>' if message else ""
    )


def problem(message: str, language: Language) -> str:
    """An error in the form's terms: its options are fields with labels, and it has buttons where a script has flags."""
    for advice, ours in _ADVICE.items():
        message = message.replace(advice, ours)

    def field(found: re.Match[str]) -> str:
        return f"{label_of(found[1], language)} ({found[1]})" if found[1] in LABELS else found[0]

    return note(
        re.sub(r"^(?:（英文原文）)?--(\w+)", field, translated(message, language), flags=re.MULTILINE), "problem"
    )


def warnings(messages: list[str], language: Language) -> str:
    return "".join(note(translated(message, language), "warning") for message in messages)


def state(kind: str, title: str, facts: list[str]) -> str:
    """`facts` are HTML."""
    return f'<p class="state"><b class="{kind}">{title}</b> {" · ".join(facts)}</p>'


def block(content: str) -> str:
    return f'<pre class="block">{text(content)}</pre>'


def preview(samples: str, lengths: dict[str, Any], pictures: list[str], language: Language) -> str:
    """`lengths` is the JSON file of length_cdf."""
    marked = re.sub("⟦(?! ⟧ are trained)(.*?)⟧", r"<mark>⟦\1⟧</mark>", text(samples), flags=re.DOTALL)
    percentiles = ", ".join(f"{share}%: {length:,}" for share, length in lengths["percentiles"].items())
    lines = [word("lengths", language).format(percentiles, lengths["recommended_cutoff_len"])]
    for cut in lengths["cutoffs"]:
        shares = cut["rows_cut"] / lengths["rows"], cut["trained_tokens_lost"] / lengths["trained_tokens"]
        lines.append(word("cutoff", language).format(*shares, **cut))
    image = "".join(f'<img class="lengths" alt="" src="data:image/png;base64,{one}">' for one in pictures)
    return f'<pre class="block">{marked}</pre>{image}' + block("\n".join(lines))


def progress(jobs: Jobs, charts: LossCharts, job: Job, phase: Phase, language: Language) -> tuple[str, str]:
    """The run's state, and its loss."""
    facts, drawn = [], ""
    if job.slurm_id:
        facts.append(text(f"SLURM {job.slurm_id}"))
    with suppress(UserError):
        if job.owns_its_folder:
            chart = charts.of(job.output, language)
            facts += [word("progress", language).format(chart.step, chart.total_steps)]
            link = f"report/{text(job.name)}?language={text(language)}"
            facts += [f'<a href="{link}" target="_blank">{word("report", language)}</a>']
            drawn = chart.html
    html = state(phase, word(phase, language), facts)
    html += problem(jobs.error(job), language) if phase == "failed" else ""
    html += note(word("gone", language).format(job.output)) if phase == "missing" else ""
    return html, f'<div class="charts">{drawn}</div>'


def tool_state(run: ToolRun, phase: Phase, language: Language) -> str:
    html = state(phase, word("working" if phase == "running" else phase, language), [text(run.output)])
    html += problem(run.error, language) if phase == "failed" else ""
    return html + warnings(run.warnings, language)
