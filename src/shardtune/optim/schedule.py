"""The learning-rate schedule, as one factor that all groups share, so that their ratios always hold."""

import math
from collections.abc import Callable

import torch
from transformers import get_scheduler

from shardtune.errors import UserError
from shardtune.options.training import OptimizerOptions


def rate_factor(options: OptimizerOptions, total_steps: int) -> Callable[[int], float]:
    """From the number of updates made so far to the fraction of the peak rate that the next one uses."""
    warmup = options.warmup_steps or math.ceil(round(options.warmup_ratio * total_steps, 9))
    # Transformers builds schedules around an optimizer, and some read its rate to turn `min_lr` into a fraction.
    stand_in = torch.optim.SGD([torch.zeros(())], lr=options.learning_rate)
    try:
        scheduler = get_scheduler(options.lr_scheduler_type, stand_in, warmup, total_steps, options.lr_scheduler_kwargs)
        factor: Callable[[int], float] = scheduler.lr_lambdas[0]
        for step in (warmup, total_steps - 1):
            factor(step)
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise UserError(
            f"The {options.lr_scheduler_type} schedule cannot run {total_steps} steps with {warmup} of warm-up and "
            f"lr_scheduler_kwargs {options.lr_scheduler_kwargs}: {error}"
        ) from None
    return factor
