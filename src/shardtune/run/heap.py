"""What glibc does with freed memory. A user's own settings of the allocator are left alone."""

import ctypes
import os

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # glibc's malloc.h
_NEVER, _LARGEST_FROM_THE_HEAP, _SMALLEST_TO_RETURN = -1, 32 * 2**20, 2**17
HEAP_GAPS = 0.25  # of the activations, where freed memory is kept. Fitted to benchmarks/sharding.py.


def return_freed_memory() -> None:
    """Where whole weights come and go between the parts that stay, the heap would grow by the gaps that they leave."""
    _set(_M_MMAP_THRESHOLD, _SMALLEST_TO_RETURN)


def reuse_freed_memory() -> None:
    """Undoes `return_freed_memory`."""
    _set(_M_MMAP_THRESHOLD, _LARGEST_FROM_THE_HEAP)


def keep_freed_memory() -> None:
    """For training on a CPU, which would otherwise fault in every page of each micro-batch's activations again."""
    reuse_freed_memory()  # setting one threshold stops the other from rising by itself
    _set(_M_TRIM_THRESHOLD, _NEVER)


def _set(setting: int, value: int) -> None:
    is_tuned = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if not is_tuned and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(setting, value)
