"""A whole recipe at a size that no test machine has."""

import json
import sys

from runs import ROOT, Output, command
from tiny import ROWS, write_pairs

RUN = {"global_batch_size": 600, "max_steps": 2, "save_steps": 1, "swa_start": 1, "use_dora": True}


def test_the_recipe_runs_saves_and_resumes_on_512_fake_ranks(job, tmp_path):
    job |= RUN | {"dataset": write_pairs(tmp_path / "many.jsonl", ROWS * 100)}
    runs = [job | {"deepspeed": name, "output_dir": str(tmp_path / name)} for name in ("zero3", "zero3_node")]
    runs.append(job | {"deepspeed": "zero2", "resume_from_checkpoint": str(tmp_path / "zero3/checkpoint-1")})
    done = command(sys.executable, ROOT / "tests/support/fake_ranks.py", json.dumps(runs), timeout=400)
    assert done.returncode == 0, done.stderr[-4000:]
    for options in runs:
        output = Output(options["output_dir"])
        assert (output.summary["world_size"], output.summary["swa_snapshots"], output.checkpoints[-1]) == (512, 2, 2)
    across_all, by_node, _ = json.loads(done.stdout.splitlines()[-1])
    assert [*across_all] == ["512"] and by_node["8"] > 0 and by_node["512"] < across_all["512"]
