"""Running the real recipe in this process, quietly, with a look at its `Trainer`."""

import io
import json
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any
from unittest import mock

from shardtune import Trainer
from shardtune.options.scripts import shipped_recipes

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def watched_run(
    on_step: Callable[[Trainer[Any], dict[str, Any]], None],
    before_averaging: Callable[[Trainer[Any]], None] = lambda _: None,
    recipe: str = "sft",
    **options: Any,
) -> dict[str, Any]:
    """Returns the run's summary, on the first rank. Nothing is kept on disk."""
    fit = Trainer.fit

    def watched(trainer: Trainer[Any], *arguments: Any, **hooks: Any) -> Any:
        hooks |= {"on_step": lambda line: on_step(trainer, line), "before_averaging": lambda: before_averaging(trainer)}
        return fit(trainer, *arguments, **hooks)

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(Trainer, "fit", watched),
        redirect_stdout(io.StringIO()),
    ):
        script = shipped_recipes()[recipe]
        script.function(script.options(output_dir=folder, **options))
        summary = Path(folder, "summary.json")
        return json.loads(summary.read_text()) if summary.exists() else {}
