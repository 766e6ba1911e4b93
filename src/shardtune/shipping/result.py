"""What the card, the serving command and the upload need to know of a result."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from shardtune.output.folder import SUMMARY
from shardtune.output.history import read_object
from shardtune.output.saved_run import trained_options
from shardtune.pretrained import PROCESSOR_FILES, reads_both_ways, takes_images

GGUF, MODELFILE = "model.gguf", "Modelfile"


@dataclass(frozen=True)
class Result:
    folder: Path  # where its files are now
    name: str
    base: str | None  # as it loads on this machine
    revision: str | None
    base_config: Any  # or, of a whole model, its own
    run: dict[str, Any]  # the options of its training, as text. Empty if they are not known.
    summary: dict[str, Any] = field(default_factory=dict)  # empty unless it is of these very weights
    trust_remote_code: bool = False
    text_only: bool = False
    origin: str = ""  # a sentence on what an export did

    @classmethod
    def of_run(cls, folder: Path, options: Any, base_config: Any, summary: dict[str, Any] | None = None) -> Self:
        run = trained_options(str(folder))
        return cls(
            folder,
            str(options.run_name or folder.resolve().name),
            run.get("model_name_or_path"),
            options.model_revision,
            base_config,
            run,
            summary or read_object(folder / SUMMARY),
            options.trust_remote_code,
            options.text_only,
        )

    @property
    def adapter(self) -> dict[str, Any]:
        """Its configuration. Empty for a whole model."""
        return read_object(self.folder / "adapter_config.json")

    @property
    def config(self) -> dict[str, Any]:
        """Of a whole model, or of a classifier's adapter."""
        return read_object(self.folder / "config.json")

    @property
    def is_gguf(self) -> bool:
        return (self.folder / GGUF).exists() and not (self.adapter or self.config)

    @property
    def task(self) -> str:
        """As `pipeline` names it."""
        if self.adapter.get("task_type") == "SEQ_CLS" or "SequenceClassification" in str(
            self.config.get("architectures")
        ):
            return "text-classification"
        if takes_images(self.base_config) and any((self.folder / n).exists() for n in PROCESSOR_FILES):
            return "image-text-to-text"
        return "fill-mask" if reads_both_ways(self.base_config) else "text-generation"
