"""The real sft recipe gives the result of a plain PEFT loop, in one ZeRO stage.

It runs twice. SGD without clipping shows any error in the gradient's scale, which Adam would hide. AdamW has a state to
save and restore, so that run is stopped and resumed.
"""

import io
import json
import runpy
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from shardtune.assets import shipped_path
from shardtune.doctor.check import Result, Target
from shardtune.doctor.tiny_job import LEARNING_RATES, LONGEST_ROW, STEPS, Outcome, TinyJob
from shardtune.errors import Stopped
from shardtune.options.recipes import SftOptions
from shardtune.output.folder import STOP_FILE

# Relative. Adam divides by the gradient, and so magnifies the rounding of the few elements that are near zero.
_LIMITS = {"loss": 1e-4, "gradient norm": 1e-4, "update": 1e-3}
_RUNS = {"sgd": "With SGD", "adamw": "With AdamW, stopped and resumed"}


class Training:
    needs: tuple[str, ...] = ("devices", "shared folder")

    def __init__(self, stage: int) -> None:
        self.name, self._stage = f"ZeRO stage {stage}", stage

    def run(self, target: Target) -> Result:
        cluster, tiny_job = target.cluster, TinyJob(target.scratch / "tiny_job", target.cluster.world_size)
        expected = _expected(tiny_job) if cluster.is_first else {}
        cluster.gather(None)  # the tiny_job's files are there now
        places = {optim: target.scratch / f"stage-{self._stage}-{optim}" for optim in _RUNS}
        self._train(tiny_job, "sgd", places["sgd"])
        try:
            with _stopping(places["adamw"], is_asker=cluster.rank == cluster.world_size - 1):
                self._train(tiny_job, "adamw", places["adamw"])
        except Stopped:
            self._train(tiny_job, "adamw", places["adamw"], resume_from_checkpoint="auto")
        return cluster.broadcast(self._judge(tiny_job, expected, places, target) if cluster.is_first else None, 0)

    def _train(self, tiny_job: TinyJob, optim: Any, output: Path, **more: Any) -> None:
        options = SftOptions(
            model_name_or_path=str(tiny_job.model),
            adapter_name_or_path=str(tiny_job.adapter),
            dataset=tiny_job.dataset,
            data_cache_dir=str(tiny_job.folder / "tokens"),
            output_dir=str(output),
            zero_stage=self._stage,
            dtype="fp32",
            optim=optim,
            learning_rate=LEARNING_RATES[optim],
            lr_scheduler_type="linear",
            max_grad_norm=0,
            weight_decay=0,
            shuffle=False,
            global_batch_size=tiny_job.batch_size,
            micro_batch_tokens=2 * LONGEST_ROW,  # so that gradients are accumulated
            save_steps=0,
            **more,
        )
        with redirect_stdout(io.StringIO()):
            runpy.run_path(str(shipped_path("train/sft.py")))["sft"](options)

    def _judge(
        self, tiny_job: TinyJob, expected: dict[str, Outcome], places: dict[str, Path], target: Target
    ) -> Result:
        summary = json.loads((places["adamw"] / "summary.json").read_bytes())
        ran = summary["world_size"], summary["zero_stage"], summary["device"]
        if ran != (target.cluster.world_size, self._stage, target.cluster.device.type):
            return Result("failed", "The recipe ran on {} ranks, in stage {}, on {}.".format(*ran))
        if not any(0 < step < STEPS for step in summary["resumed_at"]):
            return Result(
                "failed", f"The run did not stop for the file {STOP_FILE}, or did not resume where it stopped."
            )
        start = load_file(tiny_job.adapter / "adapter_model.safetensors")
        found = {optim: compare(_outcome(place), expected[optim], start) for optim, place in places.items()}
        facts = {optim: {what: error for what, (error, _) in own.items()} for optim, own in found.items()}
        for optim, own in found.items():
            if wrong := [text for what, (error, text) in own.items() if not error <= _LIMITS[what]]:
                return Result("failed", f"{_RUNS[optim]}, {', and '.join(wrong)}.", facts)
        worst = max(error for own in facts.values() for error in own.values())
        return Result("ok", f"Trained, stopped and resumed, within {worst:.0e} of a plain PEFT loop.", facts)


@cache
def _expected(tiny_job: TinyJob) -> dict[str, Outcome]:
    tiny_job.write()
    return {optim: tiny_job.train(optim) for optim in _RUNS}


@contextmanager
def _stopping(output: Path, is_asker: bool) -> Iterator[None]:
    """Ask for a stop during the first update, as a user would from another machine. A timer could come too late."""

    def ask(*_: Any) -> None:
        if is_asker:
            (output / STOP_FILE).touch()

    with register_optimizer_step_post_hook(ask):
        yield


def _outcome(output: Path) -> Outcome:
    lines = [line for line in map(json.loads, (output / "metrics.jsonl").read_bytes().splitlines()) if "loss" in line]
    weights = load_file(output / "adapter_model.safetensors")
    return Outcome([line["loss"] for line in lines], [line["grad_norm"] for line in lines], weights)


def compare(ours: Outcome, plain: Outcome, start: dict[str, Tensor]) -> dict[str, tuple[float, str]]:
    """Each metric's relative error, and a sentence about it, at the first step where it is wrong, or else the worst."""
    found = {}
    for what, pairs in (
        ("loss", [*zip(ours.losses, plain.losses, strict=True)]),
        ("gradient norm", [*zip(ours.gradient_norms, plain.gradient_norms, strict=True)]),
    ):
        errors = [abs(own / theirs - 1) for own, theirs in pairs]
        step = next((n for n, error in enumerate(errors) if not error <= _LIMITS[what]), errors.index(max(errors)))
        own, theirs = pairs[step]
        found[what] = errors[step], f"the {what} of step {step + 1} is {own / theirs:.5g} times a plain PEFT loop's"
    update, wanted = (
        torch.cat([(run.weights[name] - start[name]).flatten() for name in start]) for run in (ours, plain)
    )
    error = ((update - wanted).norm() / wanted.norm()).item()
    return found | {"update": (error, f"the change of the weights is off by {error:.2%} from a plain PEFT loop's")}
