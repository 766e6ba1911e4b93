"""A step that fails on one of two ranks leaves the step before, and the mended run ends like a whole one."""

import json

import pytest
import torch
from failing import PAIRS
from runs import Output, assert_same_run, launch_cases, sft, thinned
from tiny import write_pairs

RUN = {"global_batch_size": 2, "shuffle": False, "learning_rate": 2e-3, "lora_rank": 2, "micro_batch_tokens": 1}
RUN |= {"target_modules": "q_proj,down_proj", "resume_from_checkpoint": "auto", "swa_start": 2, "eval_steps": 100}
RELEASING = {"stage": 3, "stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 0, "reduce_bucket_size": 100}
# Each has its options, the step that fails, and the steps in all.
CASES = {
    "nan": ({"zero_stage": 0, "fault": "nan"}, 38, 40),
    "memory": ({"zero_stage": 2, "fault": "out_of_memory"}, 3, 4),
    "late": ({"zero_stage": 2, "fault": "out_of_memory"}, 38, 40),
    **{
        f"backward{stage}": ({"zero_stage": stage, "fault": "out_of_memory", "where": "backward"}, 3, 4)
        for stage in (0, 1)
    },
    "releasing": ({"deepspeed": "releasing", "fault": "out_of_memory", "where": "backward"}, 3, 4),
    "plain": ({"deepspeed": "releasing", "fault": "out_of_memory", "fast_path": False}, 3, 4),
    "idle": ({"zero_stage": 3, "fault": "out_of_memory", "global_batch_size": 1}, 3, 4),
    "crash": ({"zero_stage": 3, "fault": "crash"}, 3, 4),
}
CASES = thinned(CASES, "late")
SKIPPING = {f"skip{stage}": {"zero_stage": stage, "fault": "nan" if stage == 1 else "inf"} for stage in range(4)} | {
    "skip-offload": {"deepspeed": "zero3_offload"}
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("failing")


def marked(path, row):
    """The short row of a step goes to the second rank."""
    return write_pairs(path, [*PAIRS[:row], ("~", "A"), *PAIRS[row + 1 :]])


@pytest.fixture(scope="module")
def results(folder, inputs):
    (folder / "releasing.json").write_text(json.dumps({"zero_optimization": RELEASING}))
    mended, cases = write_pairs(folder / "mended.jsonl", PAIRS), {}
    for name, (settings, step, steps) in CASES.items():
        options = inputs | RUN | settings | {"max_steps": steps, "output_dir": str(folder / name)}
        options |= {"deepspeed": str(folder / "releasing.json")} if "deepspeed" in settings else {}
        row = step * options["global_batch_size"] - 1
        cases[name] = "recipe", options | {"dataset": marked(folder / f"{name}.jsonl", row)}
        del cases[name][1]["resume_from_checkpoint"]
        cases[f"{name}-mended"] = "recipe", options | {"dataset": mended}
        cases[f"{name}-whole"] = "recipe", options | {"dataset": mended, "output_dir": str(folder / f"{name}-whole")}
    for name, settings in SKIPPING.items():
        skipping = {"fault": "inf", "skip_bad_rows": True, "max_steps": 4, "dataset": marked(folder / "skip.jsonl", 3)}
        cases[name] = "recipe", inputs | RUN | skipping | settings | {"output_dir": str(folder / name)}
    average = inputs | RUN | {"deepspeed": str(folder / "releasing.json"), "swa_space": "weights", "dataset": mended}
    average |= {"max_steps": 4, "eval_steps": 3, "output_dir": str(folder / "average")}
    evaluation = write_pairs(folder / "evaluation.jsonl", [PAIRS[0], ("~", "A")])
    cases["average"] = "recipe", average | {"fault": "out_of_memory", "where": "average", "eval_dataset": evaluation}
    cases["average-mended"] = "recipe", average
    cases["average-whole"] = "recipe", average | {"output_dir": str(folder / "average-whole")}
    return launch_cases(folder, cases, script="failing.py")


@pytest.mark.parametrize("name", CASES)
def test_the_step_before_is_saved_and_the_mended_run_ends_like_a_whole_one(results, folder, name):
    _, step, steps = CASES[name]
    assert f"Step {step - 1} is saved in {folder / name / f'checkpoint-{step - 1}'}." in results[name][0]["error"]
    assert results[f"{name}-mended"] == results[f"{name}-whole"] == [None, None]
    output = Output(folder / name)
    assert output.checkpoints == [step - 1, steps] and output.summary["resumed_at"] == [step - 1]
    assert_same_run(output, Output(folder / f"{name}-whole"))


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name][0]["fault"] == "out_of_memory"])
def test_every_rank_names_the_row_that_did_not_fit(results, folder, name):
    (first, second), step = (rank["error"] for rank in results[name]), CASES[name][1]
    line = step * (1 if name == "idle" else 2)
    assert first == second and f"out of memory at step {step}, on one row" in first
    assert f"{name}.jsonl, line {line}." in first and "for the weights" not in first


def test_memory_that_runs_out_for_the_average_saves_the_live_weights(results, folder):
    assert "in the evaluation after step 3" in results["average"][0]["error"]
    resumed, whole = Output(folder / "average"), Output(folder / "average-whole")
    assert resumed.summary["resumed_at"] == [3]
    torch.testing.assert_close(resumed.adapter, whole.adapter, atol=0, rtol=0)


def test_a_bug_on_one_rank_keeps_its_traceback_and_the_other_names_it(results):
    first, second = results["crash"]
    assert first["error"].startswith("Rank 1 on ") and "has failed: KeyError: 'a bug'" in first["error"]
    assert second["crash"][0] == "'a bug'" and "checkpoint-2" in second["crash"][1]


@pytest.mark.parametrize("name", SKIPPING)
def test_a_skipped_step_leaves_no_gradient_behind(results, folder, inputs, name):
    """As if its rows were not there, since a skipped step does not advance the schedule."""
    assert results[name] == [None, None]
    without = write_pairs(folder / "without.jsonl", [*PAIRS[:2], *PAIRS[4:8]])
    schedule = {"lr_scheduler_type": "cosine", "max_steps": 4, "save_steps": 1, "swa_start": 4}
    alone = sft(**inputs | RUN | schedule | {"dataset": without, "output_dir": folder / "without"})
    skipped = Output(folder / name)
    assert skipped.summary["skipped_steps"] == 1 and skipped.steps[1]["loss"] is None
    last = Output(skipped.path / "last").adapter
    torch.testing.assert_close(last, Output(alone.path / "checkpoint-3").adapter, atol=1e-5, rtol=0)
