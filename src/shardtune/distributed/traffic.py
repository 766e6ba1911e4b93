"""`measure_communication`: a step's collectives, their bytes, and how long this rank waits for them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class Traffic:
    """Sums over the steps so far. A collective counts once, at the size of its whole tensor."""

    def __init__(self, device: torch.device, is_enabled: bool = True) -> None:
        self._device, self.is_enabled, self._is_in_step = device, is_enabled, False
        self._events: list[tuple[torch.Event, torch.Event]] = []
        self.steps, self.bytes, self.seconds = 0, 0, 0.0

    @contextmanager
    def step(self) -> Iterator[None]:
        self._is_in_step = self.is_enabled
        try:
            yield
        finally:
            self._is_in_step = False
        self.steps += self.is_enabled
        while self._events:
            start, end = self._events.pop()
            end.synchronize()
            self.seconds += start.elapsed_time(end) / 1000

    @contextmanager
    def waiting(self, size: int = 0) -> Iterator[None]:
        """Around a collective of `size` bytes, or the wait for one. On an accelerator it is the stream that waits."""
        if not self._is_in_step:
            yield
            return
        self.bytes += size
        if self._device.type == "cpu":
            started = time.perf_counter()
            yield
            self.seconds += time.perf_counter() - started
        else:
            start, end = (torch.Event(self._device, enable_timing=True) for _ in range(2))
            start.record()
            yield
            end.record()
            self._events.append((start, end))
