"""The interface of row formats: how a task reads a record, and how it becomes one or more rows of tokens."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, Generic, Self, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from shardtune.data.images.sources import ImageSource
from shardtune.data.records import BadRow
from shardtune.packing.images import Images, between_images

UNCUT = 2**40


@dataclass(frozen=True, kw_only=True)
class Reading:
    """A record as its row format has understood it."""

    layout: str = ""
    fields: tuple[str, ...] = ()  # the record's
    unused: tuple[str, ...] = ()  # those that have a value and were not read
    remarks: tuple[str, ...] = ()  # what is odd about it, each to follow a count of rows
    classes: tuple[str, ...] = ()  # those that its file declares for its label, in the order of their numbers

    def texts(self) -> Iterator[str]:
        """What the record's author wrote."""
        yield from ()

    def image_sources(self) -> list[ImageSource]:
        return []

    @property
    def why_dropped(self) -> str | None:
        """A fault that is counted, and does not stop the run."""
        return None


def unused_fields(fields: Mapping[str, Any], used: Sequence[str | None]) -> tuple[str, ...]:
    return tuple(key for key, value in fields.items() if key not in used and value not in (None, "", [], {}))


@dataclass(frozen=True)
class Encoded:
    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]
    fell_back: bool = False  # tools or the system message were written as plain text
    is_cut: bool = False
    label: str | None = None
    types: Sequence[int] = ()  # an encoder's token types, if any is not 0
    split: int = 0  # of a preference pair: where the rejected conversation starts
    remarks: tuple[str, ...] = ()  # as a reading's
    why_dropped: str | None = None
    branches: Sequence[tuple[int, int]] = ()  # as an `Example`'s
    reasoning_left_out: int = 0  # tokens of trained turns, which the template drops
    dropped_length: int = 0  # of a row that is dropped for it
    images: Images = ()  # in the order of their tokens

    def cut_at(self, most: int) -> Self:
        """Never inside an image."""
        length, images = between_images(self.ids, self.images, most)
        return replace(self, ids=self.ids[:length], trained=self.trained[:length].copy(), images=images)

    @classmethod
    def dropped(cls, reason: str | None, length: int = 0) -> Self:
        return cls(np.empty(0, np.int32), np.empty(0, bool), why_dropped=reason, dropped_length=length)


@dataclass(frozen=True)
class Cut:
    """What is done to a stored row as it is read, and so needs no new cache."""

    length: int = UNCUT
    train_on_prompt: bool = False


R = TypeVar("R", bound=Reading)


class RowFormat(ABC, Generic[R]):
    """Without a `cut`, its rows are stored as they are trained."""

    tokenizer: Any
    cut: Cut | None = None
    date: str | None = None  # the day that its template prints
    candidates: Mapping[str, tuple[str, ...]] = MappingProxyType({})  # the fields that each role is looked for in
    trains_tokens = True  # or a row has a label
    sequences_per_row = 1  # `cutoff_len` applies to each
    splits_long_records = False  # into several rows, where others are cut
    # The task sets these two: further fields to read from each record, and a digest of the user's own code and options.
    row_fields: type[BaseModel] | None = None
    custom_digest = ""

    @property
    def image_reader(self) -> Any:
        """If its rows may have images, the `ImageReader`."""
        return None

    @property
    @abstractmethod
    def digest(self) -> str:
        """Of all that decides the stored tokens."""

    @abstractmethod
    def describe(self) -> str: ...

    def classes_in(self, label: str) -> Sequence[str]:
        """Those that a row with this label belongs to."""
        return [label]

    @abstractmethod
    def read(self, record: Any, layout: Any) -> R:
        """May raise `BadRow`."""

    @abstractmethod
    def encode(self, readings: Sequence[R]) -> Sequence[Sequence[Encoded] | BadRow]: ...
