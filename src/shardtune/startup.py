"""Importing torch and Transformers in less time."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing_torch() -> Iterator[None]:
    """Their many objects are never garbage, and searching them takes a third of the start and much of the exit.

    Once torch is loaded this does nothing: there may be models, which must stay within the collector's reach.
    """
    if "torch" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
