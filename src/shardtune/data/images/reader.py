"""From the images that rows name to references with their tokens. Until a row has one, no processor is loaded."""

import json
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import transformers
from xxhash import xxh3_128_hexdigest

from shardtune.data.cache_folder import IMAGES, cache_folder
from shardtune.data.images.sources import IMAGE_TAG, ImageSource
from shardtune.data.records import BadRow
from shardtune.errors import UserError
from shardtune.hub_files import find_files
from shardtune.output.atomic import writing, written_aside
from shardtune.packing.images import Image
from shardtune.pretrained import pinned_source, processor_paths
from shardtune.text_files import read_text

if TYPE_CHECKING:
    from shardtune.data.images.processor import Processor

_THREADS = 4
_TEMPLATES = ("chat_template.jinja", "chat_template.json")  # with the first, both have the same


class ImageReader:
    """`model` and `options` are options: those that say where the model is, and those of the command."""

    def __init__(self, config: Any, tokenizer: Any, model: Any, options: Any) -> None:
        self._config, self._tokenizer, self._model, self._values = config, tokenizer, model, dict(options)
        self._paths, self._read = (
            processor_paths(model, of_the_base=bool(self._values.get("image_max_pixels"))),
            dict[ImageSource, Image | BadRow](),
        )
        self._files = {Path(path).name: Path(path).read_bytes() for path in self._paths}
        # A model that also loads as a text model is tokenised as one. For others the processor has the last word.
        self.follows_the_processor = type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        placeholder = getattr(config, "image_token_id", None)
        self.placeholder: str | None = placeholder and tokenizer.convert_ids_to_tokens(placeholder)
        # In data for text alone, a mark is text like any other. Whoever finds images among a run's rows sets this.
        self.expects_images = self.follows_the_processor and self.placeholder == IMAGE_TAG

    @property
    def digest(self) -> str:
        settings = [self._files, self.follows_the_processor, self.placeholder, self.expects_images]
        settings += map(self._values.get, ("image_max_pixels", "fetch_images"))
        settings += [self._values.get("skip_bad_rows")] if self._values.get("fetch_images") else []  # to ask again
        return xxh3_128_hexdigest(repr(settings).encode())

    def own_template(self) -> str | None:
        """Older models keep the processor's apart from the tokenizer's, which may be for text alone."""
        is_the_bases = self._tokenizer.name_or_path == self._model.model_name_or_path  # a result has what was trained
        if not (self.follows_the_processor and is_the_bases) or "image" in str(self._tokenizer.chat_template):
            return None
        found = find_files(self._model.model_name_or_path, self._model.model_revision, _TEMPLATES)
        return json.loads(read_text(found[0]))["chat_template"] if found and found[0].endswith(".json") else None

    @cached_property
    def processor(self) -> "Processor":
        from shardtune.data.images.processor import Processor

        if not self._paths:
            raise UserError(
                f"{self._model.model_name_or_path} has no preprocessor_config.json, which images need. Copy the "
                "processor's files from the original model."
            )
        source = {"pretrained_model_name_or_path": os.path.dirname(self._paths[0]), "trust_remote_code": False}
        if self._model.trust_remote_code and "auto_map" in str(self._files):  # the code is beside the base's files
            source = pinned_source(self._model)
        return Processor(source, self._files, self._config, self._tokenizer, self._values.get("image_max_pixels"))

    def read_ahead(self, sources: Iterable[ImageSource]) -> None:
        """Those of a batch of rows, several at a time. Any earlier ones are forgotten."""
        if wanted := [*dict.fromkeys(sources)]:
            self.processor  # noqa: B018  # one thread loads it
            with ThreadPoolExecutor(_THREADS) as pool:
                self._read = dict(zip(wanted, pool.map(self._attempt, wanted), strict=True))

    def read(self, source: ImageSource) -> Image:
        """May raise `BadRow`."""
        if isinstance(found := self._read.get(source) or self._attempt(source), BadRow):
            raise BadRow(str(found))
        return found

    def text_of(self, image: Image) -> str:
        return self.processor.expansion(image.width, image.height).text

    def _attempt(self, source: ImageSource) -> Image | BadRow:
        from shardtune.data.images.files import decode

        try:
            content = self._content(source)
            size, digest = decode(content).size, xxh3_128_hexdigest(content)
            _, *counts = self.processor.expansion(*size)
        except BadRow as error:
            return BadRow(f"{'an embedded image' if source.is_embedded else f'the image {source.name}'} {error}")
        return Image(
            self._kept(source, content, digest), source.name, digest, *size, self.processor.placeholder, *counts
        )

    def _content(self, source: ImageSource) -> bytes:
        from shardtune.data.images.files import fetch, from_data_url, read_file

        if isinstance(source.given, bytes):
            return source.given
        if not source.is_on_the_web:
            return from_data_url(source.given) if source.is_embedded else read_file(source.path())
        if not self._values.get("fetch_images"):
            raise BadRow("is a web address, which is fetched only with --fetch_images true")
        with suppress(FileNotFoundError):
            return self._stored(source, "").read_bytes()
        return fetch(source.given)

    def _stored(self, source: ImageSource, digest: str) -> Path:
        name = xxh3_128_hexdigest(ascii(source.given).encode()) if source.is_on_the_web else digest
        return cache_folder(self._values.get("data_cache_dir")).absolute() / IMAGES / name[:2] / name

    def _kept(self, source: ImageSource, content: bytes, digest: str) -> str:
        """Where it can be read again. One that has no file gets one, as it is encoded, unless it is of a stream."""
        from shardtune.data.images.files import as_data_url

        if source.is_a_file:
            return source.path()
        if self._values.get("streaming"):
            return as_data_url(content)
        if not ((path := self._stored(source, digest)).exists() and path.read_bytes() == content):
            with writing(path.parent):
                path.parent.mkdir(parents=True, exist_ok=True)
                with written_aside(path) as aside:
                    aside.write_bytes(content)
                    aside.rename(path)
        return str(path)
