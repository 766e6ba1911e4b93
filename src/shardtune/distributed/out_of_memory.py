"""Recognising that memory has run out."""

import torch

from shardtune.errors import StepFailed, TrainingError

_OTHER_WORDS = ("can't allocate memory", "not enough memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED")


class PassTooLarge(StepFailed):
    """Memory ran out in a forward or backward pass. An idle rank runs a copy of another's row."""

    def __init__(self, text: str, is_idle: bool = False) -> None:
        super().__init__(text)
        self.is_idle = is_idle


def is_out_of_memory(error: BaseException) -> bool:
    """A CPU's allocator, cuBLAS and NCCL raise plain errors."""
    is_named = isinstance(error, RuntimeError) and any(words in str(error) for words in _OTHER_WORDS)
    is_named &= not isinstance(error, TrainingError)
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or is_named
