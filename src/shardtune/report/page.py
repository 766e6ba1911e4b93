"""The report as one page that needs no other file and no network."""

import json
import os
from collections.abc import Iterable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

from shardtune.errors import UserError
from shardtune.output.atomic import write_atomically
from shardtune.output.history import REPORT, REPORT_START, History, is_report
from shardtune.report.charts import charts
from shardtune.report.plot import STYLE, text

_PAGE_STYLE = """
:root { color-scheme: light dark; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1140px; margin: 28px auto; padding: 0 20px; }
h1 { font-size: 24px; margin: 0; overflow-wrap: anywhere; }
p { margin: 4px 0; overflow-wrap: anywhere; white-space: pre-wrap; }
.facts { display: flex; flex-wrap: wrap; gap: 10px; margin: 18px 0 26px; }
.facts div { padding: 8px 14px; border-radius: 8px; background: #8881; }
.facts dt { font-size: 13px; opacity: .7; }
.facts dd { margin: 0; font-size: 19px; font-weight: 600; }
main { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 440px), 1fr)); gap: 26px 36px; }
details { margin-top: 22px; }
summary { font-weight: 600; cursor: pointer; }
td { padding: 2px 18px 2px 0; vertical-align: top; font: 13px ui-monospace, monospace; white-space: pre-wrap; }
td + td { overflow-wrap: anywhere; }
"""


def page(history: History) -> str:
    name, options = history.folder.resolve().name, history.options
    what = f"Recipe {options.get('recipe', 'sft')}, on {options.get('model_name_or_path')}"
    state = f"{history.state.capitalize()}, at step {history.step:,} of {history.total_steps:,}."
    notes = [f"{what}. {state}", *filter(None, [history.status.get("message")])]
    facts = "".join(f"<div><dt>{text(title)}</dt><dd>{text(value)}</dd></div>" for title, value in _facts(history))
    drawn = "".join(charts(history)) if history.step > 1 else ""  # one step makes no curve
    drawn = drawn or "The charts need two steps or more."
    return (
        f'{REPORT_START}<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
        f"<title>{text(name)}: shardtune</title><style>{_PAGE_STYLE}{STYLE}</style></head>\n"
        f"<body><h1>{text(name)}</h1>\n"
        + "".join(f"<p>{text(note)}</p>\n" for note in notes)
        + f'<dl class="facts">{facts}</dl>\n<main>{drawn}</main>\n'
        + _table("Options", options.items())
        + _table("Summary", history.summary.items())
        + "</body></html>\n"
    )


def _facts(history: History) -> Iterator[tuple[str, str]]:
    latest = {key: value for line in history.lines for key, value in line.items() if value is not None}
    steps = {key: line["step"] for line in history.lines for key in line}
    if "loss" in latest:
        yield "Last loss", f"{latest['loss']:.4f}"
    if skipped := history.summary.get("skipped_steps") or sum(bool(line.get("skipped")) for line in history.lines):
        why = "as not finite" if history.options.get("skip_bad_rows") else "for fp16 overflow"
        yield f"Steps skipped {why}", f"{skipped:,}" if history.summary else f"{skipped:,} or more"
    owners = {"eval_": "Evaluation"}
    if "eval_swa_loss" in latest:
        averaged = "The averaged result's" if history.state == "finished" else "Averaged weights'"
        owners = {"eval_swa_": f"{averaged} evaluation", "eval_": "Live weights' evaluation"}
    for key, title in (
        ("loss", "loss"),
        ("accuracy", "accuracy"),
        ("macro_f1", "macro F1"),
        ("reward_accuracy", "reward accuracy"),
    ):
        for prefix, whose in owners.items():
            if prefix + key in latest:
                when = f", at step {steps[prefix + key]:,}" * (steps[prefix + key] < history.step)
                yield f"{whose} {title}{when}", f"{latest[prefix + key]:.4f}"
    if seconds := sum(line.get("seconds", 0) for line in history.lines):
        yield "Tokens per second", f"{sum(line.get('tokens', 0) for line in history.lines) / seconds:,.0f}"
        yield "Time in steps", str(timedelta(seconds=round(seconds)))
    if "peak_memory_bytes" in history.summary:
        yield "Peak memory", f"{history.summary['peak_memory_bytes'] / 2**30:.2f} GiB"
    if "swa_snapshots" in latest:
        yield "SWA snapshots", str(latest["swa_snapshots"])
    yield "Restarts", str(len(history.restarts))


def _table(title: str, entries: Iterable[tuple[Any, Any]]) -> str:
    shown = (
        (key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))
        for key, value in entries
    )
    rows = "".join(f"<tr><td>{text(key)}</td><td>{text(value)}</td></tr>" for key, value in shown)
    return f"<details><summary>{title}</summary><table>{rows}</table></details>\n" if rows else ""


def write_report(folder: Path, target: Path | None = None) -> Path:
    """Safe beside a running job. It replaces only an earlier report."""
    content, target = page(History.read(folder)), target or folder / REPORT
    if os.path.lexists(target) and not is_report(target):
        raise UserError(f"{target} is not a report of shardtune, and is left as it is.")
    try:
        write_atomically(target, content)
    except OSError as error:
        raise UserError(f"Cannot write {target}: {error.strerror}.") from None
    return target
