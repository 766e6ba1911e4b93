"""The CPU allocator's own count of the bytes that a piece of code holds."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def bytes_held() -> Iterator[list[int]]:
    """Afterwards the list has the bytes of the blocks made inside, at each allocation and release.

    The profiler remembers the addresses of earlier profiles. It reports the release of an older block at one of them
    too, and with the size of whatever was there then. So a release counts only if its allocation was seen.
    """
    totals = [0]
    with torch.profiler.profile(profile_memory=True) as profile:
        yield totals
    events = _memory_events(profile.profiler.kineto_results.experimental_event_tree())
    live: dict[int, int] = {}
    for event in sorted(events, key=lambda event: event.start_time_ns):
        block = event.extra_fields
        if block.alloc_size > 0:
            live[block.ptr] = block.alloc_size
            totals.append(totals[-1] + block.alloc_size)
        elif block.ptr in live:
            totals.append(totals[-1] - live.pop(block.ptr))


def _memory_events(events: list[Any]) -> Iterator[Any]:
    for event in events:
        if event.name == "[memory]":
            yield event
        yield from _memory_events(event.children)
