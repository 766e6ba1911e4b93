"""Times what a resumed run spends on comparing its data with its checkpoint's.

python benchmarks/resume_check.py
"""

import sys
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout, suppress
from io import StringIO
from pathlib import Path
from typing import Any
from unittest import mock

import fire
import numpy as np

from shardtune import Stopped, Trainer
from shardtune.engine.batch_loader import Position
from shardtune.run import plan

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from runs import sft
from tiny import save_model, write_pairs


class Measured(Exception):
    pass


def seconds_to_check(options: dict[str, Any]) -> float:
    """Of `find_start`, which also verifies the checkpoint's files. The rows are tokenised before it."""
    find_start, seconds = plan.find_start, []

    def timed(*arguments: Any) -> None:
        started = time.perf_counter()
        assert find_start(*arguments).checkpoint
        seconds.append(time.perf_counter() - started)
        raise Measured

    with mock.patch.object(plan, "find_start", timed), suppress(Measured):
        sft(**options, resume_from_checkpoint="auto")
    return seconds[0]


def save_late_in_the_epoch(options: dict[str, Any], steps: int) -> None:
    """Only the position matters here, so the run takes one step and counts it as the last of so many."""
    fit = Trainer.fit

    def late(trainer: Trainer[Any]) -> Any:
        vars(trainer.state.position).update(vars(Position(steps - 1, steps - 1, is_evaluated=True)))
        return fit(trainer, on_step=lambda _: Path(options["output_dir"], "STOP").touch())

    with mock.patch.object(Trainer, "fit", late), suppress(Stopped):
        sft(**options)


def main(rows: int = 200_000, tokens: int = 64, repeats: int = 3) -> None:
    """The rows that change are in a small second file, so that the large one is tokenised once."""
    lengths = np.random.RandomState(0).randint(1, 2 * (tokens - 30), rows)  # the template and the number are 30 tokens
    pairs = [(f"{number:09}", "a" * length) for number, length in enumerate(lengths)]
    unread = int(np.random.RandomState([42, 0]).permutation(rows)[-rows // 50 :].max())
    changes = {
        "unchanged": pairs[unread - 1 :],
        "an unread row mended": [pairs[unread - 1], ("Mended", "b"), *pairs[unread + 1 :]],
        "an unread row removed": [pairs[unread - 1], *pairs[unread + 1 :]],
    }
    with tempfile.TemporaryDirectory() as name:
        files = write_pairs(f"{name}/large.jsonl", pairs[: unread - 1]), f"{name}/small.jsonl"
        options = {"dataset": ",".join(files), "output_dir": f"{name}/out", "data_cache_dir": f"{name}/cache"}
        found = {}
        with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
            options["model_name_or_path"] = save_model(f"{name}/model", "llama")
            write_pairs(files[1], changes["unchanged"])
            save_late_in_the_epoch(options, rows // 16 * 95 // 100)
            for change, own in changes.items():
                write_pairs(files[1], own)
                found[change] = max(seconds_to_check(options) for _ in range(repeats))
    print(f"{rows:,} rows of {tokens} tokens on average, 95% of them trained. The slowest of {repeats} checks:")
    print("\n".join(f"  {change}: {seconds:.2f} s" for change, seconds in found.items()))


if __name__ == "__main__":
    fire.Fire(main)
