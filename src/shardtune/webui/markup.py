"""The page's pieces of HTML. Whatever comes from a user, the data or a log passes through `text`."""

import re
from contextlib import suppress
from typing import Any

from shardtune.errors import UserError
from shardtune.options.fields import Language
from shardtune.report.plot import text
from shardtune.webui.jobs import Job, Jobs, Phase
from shardtune.webui.loss_charts import LossCharts
from shardtune.webui.words import word


def note(message: str, kind: str = "note") -> str:
    return (
        f'<p class="{kind}" role="{"alert" if kind == "problem" else "status"}">{text(message)}</p>' if message else ""
    )


def block(content: str) -> str:
    return f'<pre class="block">{text(content)}</pre>'


def preview(samples: str, lengths: dict[str, Any], plot: str, language: Language) -> str:
    """`lengths` is the JSON file of length_cdf."""
    marked = re.sub("⟦(?! ⟧ are trained)(.*?)⟧", r"<mark>⟦\1⟧</mark>", text(samples), flags=re.DOTALL)
    percentiles = ", ".join(f"{share}%: {length:,}" for share, length in lengths["percentiles"].items())
    lines = [word("lengths", language).format(percentiles, lengths["recommended_cutoff_len"])]
    for cut in lengths["cutoffs"]:
        shares = cut["rows_cut"] / lengths["rows"], cut["trained_tokens_lost"] / lengths["trained_tokens"]
        lines.append(word("cutoff", language).format(*shares, **cut))
    image = f'<img class="lengths" alt="" src="data:image/png;base64,{plot}">'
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
            facts += [f'<a href="report/{text(job.name)}" target="_blank">{word("report", language)}</a>']
            drawn = chart.html
    state = f'<p class="state"><b class="{phase}">{word(phase, language)}</b> {" · ".join(facts)}</p>'
    return state + note(jobs.error(job) if phase == "failed" else "", "problem"), f'<div class="charts">{drawn}</div>'
