"""SFT with a weight for each row, and early stopping. Copy it, and run it as you would train/sft.py:

accelerate launch custom_recipe.py --model_name_or_path ... --dataset ... --output_dir ... --weight_power 0.5
"""

from collections.abc import Sequence
from typing import Any

import pydantic
import torch

import shardtune


class WeightedOptions(shardtune.SftOptions):
    weight_power: float = shardtune.option(1.0, "Raise each row's weight to this power.", ge=0)
    patience: int = shardtune.option(3, "Stop after so many evaluations without a new lowest loss.", ge=1)


class WeightedRow(pydantic.BaseModel):
    weight: float = pydantic.Field(1.0, gt=0, allow_inf_nan=False)  # a row without this field counts once


class WeightedLoss(shardtune.CausalLM):
    row_statistics = ("row_weight",)  # each step logs its mean

    def __init__(self, run: shardtune.Run, model: Any) -> None:
        super().__init__(model, run.device, run.options.fast_path)
        self.power = run.options.weight_power

    def loss(self, model: torch.nn.Module, rows: Sequence[shardtune.Example]) -> Any:
        weights = [row.fields["weight"] ** self.power for row in rows]

        def reduce(token_losses: Sequence[torch.Tensor]) -> Any:
            weighted = [weight * losses.sum() for weight, losses in zip(weights, token_losses, strict=True)]
            return torch.stack(weighted).sum(), {"row_weight": weights}

        return self.reduce_token_losses(model, rows, reduce)


class EarlyStopping(shardtune.Callback):
    def __init__(self, patience: int) -> None:
        self.patience, self.best, self.waited = patience, float("inf"), 0

    def on_evaluation(self, trainer: shardtune.Trainer[Any], line: dict[str, Any]) -> None:
        self.waited = 0 if line["eval_loss"] < self.best else self.waited + 1
        self.best = line["best_eval_loss"] = min(self.best, line["eval_loss"])
        if self.waited >= self.patience:
            trainer.stop()

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "waited": self.waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best, self.waited = state["best"], state["waited"]


class WeightedSft(shardtune.SftTask):
    name = "weighted_sft"
    options = WeightedOptions
    row_fields = WeightedRow

    def objective(self, run: shardtune.Run, model: Any) -> WeightedLoss:
        return WeightedLoss(run, model)


def weighted_sft(options: WeightedOptions) -> None:
    """Fine-tune on conversations, each of which counts as much as its field `weight` says."""
    with shardtune.start_run(WeightedSft(), options) as run:
        run.load_data()
        model = run.add_adapters(run.load_model())
        groups = shardtune.parameter_groups(model, options.learning_rate, options.weight_decay, **options.multipliers)
        run.wrap(model, groups, callbacks=[EarlyStopping(options.patience)]).fit()


if __name__ == "__main__":
    shardtune.run_script(weighted_sft, WeightedSft())
