"""Digests of rows as they are trained. Checkpoints store them, so they must stay the same in every release."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest, xxh3_128, xxh3_128_hexdigest

Digests = NDArray[np.uint64]


def token_digests(
    ids: NDArray[np.int32], trained: NDArray[np.bool_], starts: Any, ends: Any, skipped: int, seeds: Sequence[int]
) -> list[int]:
    """Of rows that lie between these offsets. The first `skipped` marks of each are never trained."""
    tokens, marks = memoryview(ids), memoryview(trained)  # type: ignore[arg-type]
    stops = ends.tolist()  # with `map`, no Python code runs for each row
    of_marks = map(xxh3_64_intdigest, map(marks.__getitem__, map(slice, (starts + skipped).tolist(), stops)), seeds)
    return [*map(xxh3_64_intdigest, map(tokens.__getitem__, map(slice, starts.tolist(), stops)), of_marks)]


def branched_digest(row: Any) -> int:
    """Of a row under `train_per_turn`."""
    return xxh3_64_intdigest(row.ids.tobytes() + row.trained.tobytes() + json.dumps(row.branches).encode())


def seed_of(label: str | None, split: int, types: bytes) -> int:
    """For what a row has beside its tokens."""
    return xxh3_64_intdigest((label or "").encode(), xxh3_64_intdigest(types, split))


def with_text(digest: int, text: str | None) -> int:
    return xxh3_64_intdigest((text or "").encode(), digest)


def with_images(digest: int, row: Any) -> int:
    """By their files' content, wherever those are."""
    return with_text(digest, " ".join(image.digest for image in row.images))


def digest_of(digests: Digests) -> str:
    return xxh3_128_hexdigest(digests.tobytes())


def chained(earlier: str, rows: Iterable[Any]) -> str:
    """Of a stream's steps so far, with one more."""
    digest = xxh3_128(earlier.encode())
    for row in rows:
        digest.update(len(row.ids).to_bytes(4, "little") + row.ids.tobytes() + row.trained.tobytes())
        digest.update(json.dumps(row.fields).encode() if row.fields else b"")
        digest.update(json.dumps(row.branches).encode() if row.branches else b"")
        digest.update("".join(image.digest for image in row.images).encode())
    return digest.hexdigest()


def first_copies(digests: Digests, wanted: Digests) -> NDArray[np.bool_]:
    """For each digest, whether it is wanted. Of equal ones, only as many are as `wanted` has, the first."""
    order, wanted = np.argsort(digests, kind="stable"), np.sort(wanted)
    ordered, found = digests[order], np.empty(len(digests), bool)
    copies_before = np.arange(len(ordered)) - ordered.searchsorted(ordered)
    found[order] = copies_before < wanted.searchsorted(ordered, "right") - wanted.searchsorted(ordered)
    return found


def block_digests(rows: Sequence[Any], block: int) -> Iterator[str]:
    """Those of format 1: one for each block of rows."""
    for start in range(0, len(rows), block):
        digest = hashlib.sha256()
        for row in rows[start : start + block]:
            digest.update(len(row.ids).to_bytes(4, "little") + row.ids.astype("<i4").tobytes() + row.trained.tobytes())
            if row.label is not None or row.split:
                digest.update(json.dumps([row.label, row.split, row.types is not None and row.types.tolist()]).encode())
        yield digest.hexdigest()[:16]
