"""The charts of a run, for its report and for the web form."""

import math
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

from shardtune.options.fields import Language
from shardtune.output.history import History
from shardtune.report.plot import Frame, Point, Series, chart

_WORDS = {
    "step": ("step", "步"),
    "restart": ("restart", "重启"),
    "Loss": ("Training loss", "训练损失"),
    "smoothed": ("mean of {} logged steps", "{} 个记录点的均值"),
    "live": ("evaluation, live weights", "评估：当前权重"),
    "averaged": ("evaluation, averaged weights", "评估：平均权重"),
    "training": ("training batches", "训练批次"),
    "loss": ("Evaluation loss", "评估损失"),
    "accuracy": ("Accuracy", "准确率"),
    "macro_f1": ("Macro F1", "宏平均 F1"),
    "reward_margin": ("Reward margin", "奖励差"),
    "reward_accuracy": ("Reward accuracy", "奖励准确率"),
    "rates": ("Learning rate of each group", "各参数组的学习率"),
    "norm": ("Gradient norm, before clipping", "梯度范数（裁剪前）"),
    "speed": ("Tokens per second", "每秒 token 数"),
}
# Any other number in the metrics gets a chart, such as the row statistics of a user's loss.
_NOT_CHARTED = {
    *("step", "epoch", "grad_norm", "tokens", "seconds", "rows", "skipped", "loss_scale"),
    *("snapshots", "rank", "relative_error"),  # of the weight average
}
_SMOOTHED_FROM = 60  # a series of this many points also gets a moving average


def charts(history: History, language: Language = "en") -> Iterator[str]:
    """The charts that have data, the loss first. Each is drawn only when it is asked for."""
    words = {key: pair[language == "zh"] for key, pair in _WORDS.items()}
    frame = Frame(history.total_steps, history.averaging_from, history.restarts, words)

    def points(read: Callable[[dict[str, Any]], Any]) -> list[Point]:
        found = ((line["step"], read(line)) for line in history.lines)
        return [(step, value) for step, value in found if isinstance(value, int | float) and math.isfinite(value)]

    def of(key: str) -> list[Point]:
        return points(lambda line: line.get(key))

    def smoothed(own: list[Point], name: str = "") -> list[Series]:
        if len(own) < _SMOOTHED_FROM:
            return [Series(name, own)]
        width, sums = len(own) // 30, [0, *accumulate(value for _, value in own)]
        spans = [(max(0, n - width), min(len(own), n + width + 1)) for n in range(len(own))]
        means = [(step, (sums[b] - sums[a]) / (b - a)) for (step, _), (a, b) in zip(own, spans, strict=True)]
        return [Series(name, own, is_faint=True), Series(name or words["smoothed"].format(2 * width + 1), means)]

    def drawn(title: str, series: list[Series], from_zero: bool = False) -> Iterator[str]:
        if present := [line for line in series if line.points]:
            yield chart(words.get(title, title), present, frame, from_zero, title.lower() == "loss")

    yield from drawn("Loss", smoothed(of("loss")))
    logged = (key.removeprefix("eval_").removeprefix("swa_") for line in history.lines for key in line)
    for key in dict.fromkeys(key for key in ("loss", *logged) if key not in _NOT_CHARTED):
        evaluated = [Series(words["live"], of(f"eval_{key}")), Series(words["averaged"], of(f"eval_swa_{key}"))]
        yield from drawn(key, evaluated + ([] if key == "loss" else smoothed(of(key), words["training"])))
    groups: dict[str, list[Point]] = {}
    for line in history.lines:
        for name, rate in line.get("lr", {}).items():
            groups.setdefault(name, []).append((line["step"], rate))
    alike: dict[tuple[Point, ...], list[str]] = {}  # one line would hide the other
    for name, rates in groups.items():
        alike.setdefault((*rates,), []).append(name)
    yield from drawn("rates", [Series(", ".join(names), rates) for rates, names in alike.items()], True)
    yield from drawn("norm", [Series("", of("grad_norm"))], True)
    speed = points(lambda line: line["tokens"] / line["seconds"] if line.get("seconds") else None)
    yield from drawn("speed", [Series("", speed)], True)
