"""Loss scaling for fp16. One implementation serves every device and stage, so they all skip the same steps."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self


@dataclass
class LossScale:
    """Halves after an overflow, and doubles after `window` clean steps. The defaults are torch's GradScaler's."""

    value: float = 2.0**16
    window: int = 2000
    minimum: float = 1.0
    fixed: bool = False
    clean_steps: int = 0

    @classmethod
    def from_deepspeed(cls, fp16: Mapping[str, Any]) -> Self:
        """With the settings of a DeepSpeed file's fp16 section, in which a `loss_scale` of 0 means dynamic."""
        return cls(
            value=float(fp16.get("loss_scale") or 2.0 ** fp16.get("initial_scale_power", 16)),
            window=fp16.get("loss_scale_window", cls.window),
            minimum=fp16.get("min_loss_scale", cls.minimum),
            fixed=bool(fp16.get("loss_scale")),
        )

    def after_clean_step(self) -> None:
        self.clean_steps += 1
        if self.clean_steps == self.window and not self.fixed:
            self.value, self.clean_steps = self.value * 2, 0

    def after_overflow(self) -> bool:
        """Lower the scale. False if it can go no lower."""
        if self.fixed or self.value <= self.minimum:
            return False
        self.value, self.clean_steps = max(self.value / 2, self.minimum), 0
        return True
