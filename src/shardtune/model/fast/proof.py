"""Which capabilities are exact for a model. Each is compared with the stock forward and backward pass on a miniature.

The stock pass takes each row alone. The capability must give the same outputs, and the same gradient of every weight.
"""

import json
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
import transformers
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from shardtune.errors import first_line
from shardtune.job.once import once_a_job
from shardtune.model.capabilities import remove_capabilities
from shardtune.model.fast.image_families import IMAGE_FAMILIES
from shardtune.model.fast.miniature import miniatures
from shardtune.model.fast.trials import PADDING, UNPADDED, Trial, trial_for
from shardtune.model.noise import silenced
from shardtune.model.quantization import is_foreign
from shardtune.model.towers import text_modules
from shardtune.model.vision import vision_of

TOLERANCE = 1e-4  # relative.
# Rounding can tip a router's choice of experts. A capability that is wrong differs on every draw.
_DRAWS_WITH_EXPERTS = 3
_MOST_CALMINGS = 2
_DIFFERS = "its result would differ"
_ADDED_BY_ADAPTERS = (nn.Linear, nn.Embedding, nn.Dropout, nn.Identity, nn.ModuleDict, nn.ParameterDict)
_verdicts: dict[str, Any] = {}


@dataclass(frozen=True)
class Verdict:
    proved: list[str]
    refused: dict[str, str]  # the reason for each
    may_pad: bool  # whether rows can share a stock pass, padded
    runs_same_modules: bool  # for any rows
    uncalled: list[str] = field(default_factory=list)  # layers that the model has and never calls, experts aside


def prove(
    model: Any, is_classifier: bool = False, wants_capabilities: bool = True, also: Sequence[str] = ()
) -> Verdict:
    """For a Transformers model, with or without adapters in it. One rank of a job computes it for all.

    It tries the usual capabilities of such a model, and `also` these.
    """
    is_adapted = any(isinstance(module, BaseTunerLayer) for module in model.modules())
    settings = {name: value for name, value in model.config.to_dict().items() if name != "_name_or_path"}
    classes = sorted(_classes(model))
    has_images = vision_of(model) is not None
    key = json.dumps([classes, settings, is_classifier, is_adapted, wants_capabilities, also, has_images], default=str)

    def compute() -> dict[str, Any]:
        with apart():
            trial = trial_for(model.config, is_classifier)
            verdict = _judge(model, trial, is_adapted, [*trial.capabilities * wants_capabilities, *also])
            return vars(_with_images(verdict, model, is_classifier, is_adapted) if has_images else verdict)

    if key not in _verdicts:
        _verdicts[key] = once_a_job(["proof", key], compute)
    return Verdict(**_verdicts[key])


def _classes(model: Any) -> set[str]:
    own = (module for module in text_modules(model).values() if not is_foreign(module))
    kinds = {type(module) for module in own if not isinstance(module, _ADDED_BY_ADAPTERS)}
    return {f"{kind.__module__}.{kind.__qualname__}" for kind in kinds if not kind.__module__.startswith("peft.")}


@contextmanager
def apart() -> Iterator[None]:
    """The run's random state, device and precision neither reach the proof nor change, and libraries are silent."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(logging.CRITICAL)
    try:
        with (
            torch.random.fork_rng(devices=[]),
            torch.device("cpu"),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _judge(model: Any, trial: Trial, is_adapted: bool, wanted: list[str]) -> Verdict:
    try:
        reference, fault = _examiner(model, trial, is_adapted)
    except Exception as error:  # the model's own code may raise anything
        return Verdict([], dict.fromkeys(wanted, _does_not_run(error)), False, False)
    proved, refused = [*wanted], dict[str, str]()
    if wanted and fault(proved):
        proved = []
        for name in wanted:
            if "packing" in refused:  # the rest depend on it
                refused[name] = refused["packing"]
            elif reason := fault([*proved, name]):
                refused[name] = reason
            else:
                proved.append(name)
    is_unpadded = bool({*UNPADDED} & {*proved})
    may_pad = is_unpadded or not fault([*proved, PADDING])
    return Verdict(proved, refused, may_pad, is_unpadded and reference.runs_same_modules, reference.uncalled)


def _with_images(verdict: Verdict, model: Any, is_classifier: bool, is_adapted: bool) -> Verdict:
    """What holds for text must hold for rows with images too. Otherwise each row takes the stock pass, alone."""
    from shardtune.model.fast.image_trial import ImageTrial

    reason: str | None = f"rows with images are not packed for {model.config.model_type} models"
    if "packing" in verdict.proved and model.config.model_type in IMAGE_FAMILIES:
        try:
            reason = _examiner(model, ImageTrial(is_classifier), is_adapted)[1](verdict.proved)
        except Exception as error:
            reason = _does_not_run(error)
        if not reason:
            return verdict
        reason = f"with images {reason}"
    lost = [name for name in verdict.proved if name != "chunked_loss"]
    kept = [name for name in verdict.proved if name not in lost]
    return Verdict(kept, verdict.refused | dict.fromkeys(lost, str(reason)), False, False, verdict.uncalled)


def _does_not_run(error: Exception) -> str:
    return f"a small copy of it does not run ({first_line(error)})"


def _examiner(model: Any, trial: Any, is_adapted: bool) -> tuple["_Reference", Callable[[list[str]], str | None]]:
    """A miniature, and a function that tells why a set of capabilities does not hold."""
    reference = cache(lambda seed: _Reference.of(model, trial, is_adapted, seed))
    draws = _DRAWS_WITH_EXPERTS if any("expert" in name for name, _ in reference(0).model.named_parameters()) else 1

    def fault(names: list[str]) -> str | None:
        try:
            return None if any(reference(seed).agrees(names) for seed in range(draws)) else _DIFFERS
        except NotImplementedError as error:
            return first_line(error)
        except Exception as error:
            return f"its code does not allow it ({first_line(error)})"

    return reference(0), fault


class _Reference:
    """A miniature, and its stock results."""

    def __init__(self, model: Any, trial: Trial, is_adapted: bool) -> None:
        self.model, self._trial, self._is_calm, self._calmings = model, trial, False, 0
        # Under an adapter the base is frozen, and the embeddings' gradient checks the whole backward pass.
        for module in model.modules():
            for parameter in module.parameters(recurse=False):
                parameter.requires_grad_(
                    parameter.is_floating_point() and (not is_adapted or isinstance(module, nn.Embedding))
                )
        calls: list[nn.Module] = []
        hooks = [module.register_forward_pre_hook(lambda one, _: calls.append(one)) for module in model.modules()]
        self._expected = self._results(trial.stock)
        for hook in hooks:
            hook.remove()
        first = calls[: calls.index(model, 1)]
        self.runs_same_modules = calls == first * (len(calls) // len(first))
        called, layers = {*calls}, ((name, one) for name, one in text_modules(model).items() if "expert" not in name)
        self.uncalled = [name for name, one in layers if one not in called and [*one.parameters(recurse=False)]]
        if not all(tensor.isfinite().all() for tensor in self._expected):
            raise ValueError("its results are not finite")

    @classmethod
    def of(cls, model: Any, trial: Trial, is_adapted: bool, seed: int) -> "_Reference":
        errors = []
        for build in miniatures(type(model), model.config, seed):
            try:
                small = build()
                if added := sorted(_classes(model) - _classes(small)):
                    raise ValueError(f"its configuration does not describe its {added[0].rpartition('.')[2]}")
                return cls(small, trial, is_adapted)
            except Exception as error:
                errors.append(error)
        raise errors[-1]

    def _results(self, run: Callable[[Any], tuple[Tensor, Tensor]]) -> list[Tensor]:
        """The outputs, and the gradients of the sum of their squares."""
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        with silenced(self.model).applied():
            total, outputs = run(self.model)
            return [outputs.detach(), *torch.autograd.grad(total, trained, materialize_grads=True)]

    def agrees(self, names: list[str]) -> bool:
        return self.error(names) <= TOLERANCE or (self._calmed() and self.error(names) <= TOLERANCE)

    def error(self, names: list[str]) -> float:
        try:
            return self._distance(self._results(lambda model: self._trial.ours(model, names)))
        finally:
            remove_capabilities(self.model)

    def _distance(self, found: list[Tensor]) -> float:
        """The largest, as a share of each tensor's norm. A gradient far below the largest is mostly rounding."""
        sizes = torch.stack([tensor.norm() for tensor in self._expected])
        sizes[1:].clamp_min_(0.01 * sizes[1:].max())
        errors = torch.stack([(ours - theirs).norm() for ours, theirs in zip(found, self._expected, strict=True)])
        return float((errors / sizes).max())

    def _calmed(self) -> bool:
        """A deep random model can magnify rounding. If so, lower its norms' weights until it does not, and say so."""
        before, tables = self._calmings, [one for one in self.model.modules() if isinstance(one, nn.Embedding)]
        while not self._is_calm and self._calmings < _MOST_CALMINGS:
            for table in tables:
                table.weight.data.mul_(1 + 1e-7 * torch.randn_like(table.weight))
            nudged = self._results(self._trial.stock)
            self._is_calm, self._expected = self._distance(nudged) <= TOLERANCE / 5, nudged
            if not self._is_calm:
                for parameter in self.model.parameters():
                    parameter.data.mul_(0.5 if parameter.ndim == 1 else 1)
                self._calmings, self._expected = self._calmings + 1, self._results(self._trial.stock)
        return self._calmings > before
