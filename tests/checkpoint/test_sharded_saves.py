"""Checkpoints and results of which each of two real ranks writes its own part."""

import json
import shutil

import pytest
import stock
import torch
from runs import Output, assert_same_run, launch_cases, run, sft, stored_weights

from shardtune.output.checkpoint_directory import verify

RUN = {"finetuning_type": "full", "global_batch_size": 3, "max_steps": 3, "save_steps": 1, "swa_start": 2}
RUN |= {"lr_scheduler_type": "constant", "learning_rate": 2e-4}
# Each has its model, and the stages in which it is saved and resumed. Their files tie, rename and unstack weights.
KINDS = {"tied": ("llama", 3, 1), "experts": ("mixtral", 2, 3), "towers": ("gemma3", 0, 2)}
EIGHT_BITS = {"zero_stage": 2, "optim": "adamw_8bit"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("sharded")


@pytest.fixture(scope="module")
def job_of(folder, inputs, saved):
    def job_of(kind, name, start=None, **options):
        resuming = {"resume_from_checkpoint": str(folder / start / "checkpoint-2")} if start else {}
        places = {"model_name_or_path": saved(KINDS[kind][0]), "output_dir": str(folder / name)}
        return inputs | RUN | places | resuming | options

    return job_of


@pytest.fixture(scope="module")
def results(folder, job_of):
    cases = {}
    for kind, (_, first, then) in KINDS.items():
        cases[kind] = job_of(kind, kind, zero_stage=first)
        cases[f"{kind}-moved"] = job_of(kind, f"{kind}-moved", kind, zero_stage=then)
    cases["same"] = job_of("tied", "same", "tied", zero_stage=3)
    cases["blind"] = job_of("tied", "blind", "tied", zero_stage=3, blind=True)
    cases["8bit"], cases["8bit-resumed"] = (
        job_of("tied", *names, **EIGHT_BITS) for names in (["8bit"], ["8b", "8bit"])
    )
    for fault in ("written", "hashed"):
        cases[fault] = job_of("tied", fault, zero_stage=2, save_total_limit=1, full_disk=fault)
    sft(**job_of("tied", "extended", max_steps=2))
    cases["extended"] = job_of("tied", "extended", zero_stage=3, resume_from_checkpoint="auto")
    cases = {name: ("sharded", options) for name, options in cases.items()}
    cases["crash"] = "sharded_and_crashing", job_of("tied", "crash", zero_stage=2, eval_steps=2)
    return launch_cases(folder, cases)


def test_a_checkpoint_gets_its_name_without_another_step(results, folder):
    assert results["crash"] == [None, None] and Output(folder / "crash").checkpoints == [1, 2]
    assert verify(folder / "crash/checkpoint-2") and not [*(folder / "crash").glob(".*")]


@pytest.mark.parametrize("kind", KINDS)
def test_the_files_are_those_of_one_process_and_resume_on_any_shape(results, folder, job_of, kind):
    alone = sft(**job_of(kind, f"{kind}-alone"))
    for other in (Output(folder / kind), Output(folder / f"{kind}-moved"), sft(**job_of(kind, f"{kind}-one", kind))):
        assert_same_run(other, alone, atol=1e-5)
    for place in ("", "last", "checkpoint-2"):
        ours, theirs = folder / kind / place, alone.path / place
        assert len([*ours.glob("model-0000?-of-00002.safetensors")]) == 2
        torch.testing.assert_close(*(stock.load(one).state_dict() for one in (ours, theirs)), atol=1e-5, rtol=0)
        assert json.loads((ours / "config.json").read_text()) == json.loads((theirs / "config.json").read_text())
    assert Output(folder / kind).checkpoints == [1, 2, 3] and not [*(folder / kind).glob(".*")]


@pytest.mark.parametrize("name", ["tied", "experts", "towers", "8bit"])
def test_each_rank_writes_and_hashes_about_half(results, name):
    for key in ("written", "hashed"):
        first, second = (rank[key] for rank in results[name])
        assert 0.4 < first / (first + second) < 0.6


def test_each_rank_reads_its_own_shard_and_the_same_shape_resumes_bit_for_bit(results, folder):
    trained = Output(folder / "tied").summary["trainable_parameters"]
    assert [rank["read"] for rank in results["same"]] == [4 * 4 * trained / 2] * 2  # weights, moments and average
    assert_same_run(Output(folder / "same"), Output(folder / "tied"))
    assert_same_run(Output(folder / "8b"), Output(folder / "8bit"))


def test_without_a_shared_file_system_the_first_rank_does_it_all(results, folder):
    assert results["blind"][1] == {"written": 0, "read": 0, "hashed": 0}
    assert_same_run(Output(folder / "blind"), Output(folder / "tied"))


@pytest.mark.parametrize("fault", ["written", "hashed"])
def test_a_failure_on_the_second_rank_leaves_the_last_checkpoint_whole(results, folder, fault):
    first, second = (rank["error"] for rank in results[fault])
    assert "step 2 was not saved. On rank 1: " in first and "No space left" in first and first == second
    kept = Output(folder / fault).checkpoints
    assert kept[0] == 1 and 2 not in kept and verify(folder / fault / "checkpoint-1")
    assert not [*(folder / fault).glob(".*")]


def test_a_result_replaces_one_that_was_in_other_files(results, folder):
    assert not [*(folder / "extended").glob("model.safetensors"), *(folder / "extended/last").glob("model.safetensors")]
    both = stored_weights(folder / "extended"), stored_weights(folder / "tied")
    torch.testing.assert_close(*both, atol=1e-5, rtol=0)


def test_a_damaged_part_is_passed_over_and_the_checkpoints_can_be_averaged(results, folder, job_of, tmp_path, capsys):
    shutil.copytree(folder / "tied", copy := tmp_path / "copy")
    mean = run("export", checkpoints=copy, last_checkpoints=2, output_dir=tmp_path / "mean")
    torch.testing.assert_close(stored_weights(mean.path), stored_weights(copy))
    (copy / "summary.json").unlink()
    (copy / "checkpoint-3/state/tensors-rank00001-00000.safetensors").unlink()
    resumed = sft(**job_of("tied", "unused", resume_from_checkpoint="auto") | {"output_dir": copy})
    assert resumed.summary["resumed_at"] == [2] and "rank00001-00000.safetensors is missing" in capsys.readouterr().err
    assert_same_run(resumed, Output(folder / "tied"), atol=1e-5)
    assert [path.name for path in copy.glob("model*")] == ["model.safetensors"]
