"""Keeping freed memory in the process, for training on a CPU."""

import ctypes
import os

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # glibc's malloc.h
_NEVER, _LARGEST_FROM_THE_HEAP = -1, 32 * 2**20


def keep_freed_memory() -> None:
    """glibc would return each micro-batch's activations to the system, and the next would fault in every page again.

    The peak stays what it was. A user's own settings of the allocator are left alone.
    """
    is_tuned = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if not is_tuned and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_FROM_THE_HEAP)  # setting the other stops this one from rising by itself
        mallopt(_M_TRIM_THRESHOLD, _NEVER)
