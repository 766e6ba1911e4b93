"""Errors of whatever loads from a folder or the Hub."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from safetensors import SafetensorError

from shardtune.errors import UserError


@contextmanager
def reading(what: str, name: str) -> Iterator[None]:
    """Report a missing or damaged model, tokenizer or adapter as the user's error."""
    if name.startswith(("/", ".", "~")) and not os.path.isdir(name):
        raise UserError(f"Cannot load {what}: there is no folder {name}.")
    try:
        yield
    except UserError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        reason = " ".join(str(error).split())
        raise UserError(f"Cannot load {what} from {name}: {reason[:400]}") from None
