"""Resuming on real ranks: on the same shape bit for bit, and on any other within 1e-5."""

import shutil

import pytest
import stock
import torch
from runs import Output, assert_same_run, launch_cases, sft, thinned

from shardtune.errors import UserError

RUN = {"global_batch_size": 3, "num_train_epochs": 3, "learning_rate": 2e-3, "save_steps": 1, "lora_rank": 3}
RUN |= {"target_modules": "q_proj,down_proj", "eval_steps": 5}
DORA = {"use_dora": True, "lorap_lr_ratio": 2, "swa_epoch_start": 2, "swa_lrs": 1e-3, "swa_anneal": 2}
# Three steps an epoch, so: before averaging in mid-epoch, at an epoch's end, and after the first snapshot.
POINTS = (2, 3, 7)
KINDS = {f"dropout{stage}": DORA | {"zero_stage": stage, "lora_dropout": 0.2} for stage in range(4)} | {
    "offload": DORA | {"deepspeed": "zero3_offload"},
    "dora": DORA | {"zero_stage": 3},
    "pissa": {"zero_stage": 3, "init_weights": "pissa_niter_1"},
    "qlora": {"zero_stage": 2, "quantization_bit": 4},
    "exact": {"zero_stage": 2, "use_dora": True, "swa_start": 2, "swa_space": "weights", "swa_max_rank": 6},
    "full": {"zero_stage": 3, "finetuning_type": "full", "lora_rank": 8, "target_modules": "all", "swa_start": 5},
    "8bit": {"zero_stage": 2, "optim": "adamw_8bit", "modules_to_save": "lm_head"},
    "stream": {"zero_stage": 2, "streaming": True, "buffer_size": 4, "max_steps": 9},
    "per-device": {"zero_stage": 1, "global_batch_size": "none", "per_device_train_batch_size": 2},
}
KINDS = thinned(KINDS, "dropout1")
SAME = [
    (kind, step)
    for kind in KINDS
    for step in (POINTS if kind in ("dropout2", "dropout3") else [4 + (kind != "per-device") * 3])
]
SAME = thinned(SAME, ("dropout2", 2), ("dropout2", 3), ("dora", 7))
# The kind, and the ranks and the stage that go on from the checkpoint of two ranks.
MOVED = [("dora", 2, stage) for stage in (0, 1, 2)] + [("exact", 2, 3), ("full", 2, 1), ("qlora", 2, 3)]
MOVED += [("dora", 3, 2), ("dora", 3, 3), ("exact", 3, 3), ("full", 3, 2), ("pissa", 3, 1)]
MOVED += [(kind, 1, 0) for kind in ("dora", "pissa", "qlora", "exact", "full", "stream", "per-device")]
MOVED = thinned(MOVED, ("dora", 2, 1), ("dora", 3, 2))
STOPS = {"SIGTERM": (1, 143), "SIGUSR1": (0, 138), "SIGINT": (1, 130), "STOP": (1, 75)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("resuming")


@pytest.fixture(scope="module")
def options_of(folder, inputs):
    def options_of(kind, name=None, start=None, **extra):
        resuming = {"resume_from_checkpoint": str(folder / start), "save_steps": 0} if start else {}
        return inputs | RUN | KINDS[kind] | resuming | extra | {"output_dir": str(folder / (name or kind))}

    return options_of


def moved(options_of, kind, ranks, stage):
    return options_of(
        kind, f"{kind}-{ranks}-{stage}", f"{kind}/checkpoint-{4 if kind == 'per-device' else 7}", zero_stage=stage
    )


@pytest.fixture(scope="module")
def results(folder, options_of):
    sft(**options_of("dora", "alone", zero_stage=0))
    cases = {kind: ("recipe", options_of(kind)) for kind in KINDS}
    for kind, step in SAME:
        cases[f"{kind}-from{step}"] = "recipe", options_of(kind, f"{kind}-from{step}", f"{kind}/checkpoint-{step}")
    cases |= {str(move): ("recipe", moved(options_of, *move)) for move in MOVED if move[1] == 2}
    cases["grown"] = "recipe", options_of("dora", "grown", "alone/checkpoint-7")
    cases["memory"] = "largest_load", options_of("full", "memory", "full/checkpoint-8", save_steps=1)
    for after, (how, (rank, _)) in enumerate(STOPS.items(), 2):  # each goes on from the one before
        options = options_of("dropout2", "stopped", save_steps=0, resume_from_checkpoint="auto")
        cases[how] = "stopped", options | {"after": after * 2 - 2, "rank": rank, "how": how}
    cases["stopped"] = "recipe", options
    results = launch_cases(folder, cases)
    return results | launch_cases(
        folder, {str(move): ("recipe", moved(options_of, *move)) for move in MOVED if move[1] == 3}, ranks=3
    )


@pytest.mark.parametrize(("kind", "step"), SAME)
def test_the_same_shape_bit_for_bit(kind, step, results, folder):
    assert results[f"{kind}-from{step}"] == [None, None]
    assert_same_run(Output(folder / f"{kind}-from{step}"), Output(folder / kind))


@pytest.mark.parametrize(("kind", "ranks", "stage"), MOVED)
def test_another_shape(kind, ranks, stage, results, options_of, folder):
    options, whole = moved(options_of, kind, ranks, stage), Output(folder / kind)
    resumed = sft(**options) if ranks == 1 else Output(options["output_dir"])
    assert (resumed.summary["world_size"], resumed.summary["zero_stage"]) == (ranks, stage)
    assert resumed.summary["resumed_at"]
    if kind == "exact":  # an SVD's factors are not unique
        ours, theirs = (stock.merged(options["model_name_or_path"], run.path) for run in (resumed, whole))
        torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)
    else:
        assert_same_run(resumed, whole, atol=1e-5)


def test_from_one_rank_to_two(results, folder):
    assert results["grown"] == [None, None]
    assert_same_run(Output(folder / "grown"), Output(folder / "alone"), atol=1e-5)


def test_the_global_batch_stays_through_two_resumes(results, options_of, folder):
    options = options_of("per-device", "twice", "per-device/checkpoint-2", zero_stage=0, save_steps=1)
    output = sft(**options)
    shutil.rmtree(output.path / "checkpoint-6")
    (output.path / "summary.json").unlink()
    sft(**options | {"resume_from_checkpoint": "auto"})
    assert (output.summary["global_batch_size"], output.summary["resumed_at"]) == (4, [2, 5])
    assert_same_run(output, Output(folder / "per-device"), atol=1e-5)


def test_8_bit_state_says_that_it_cannot_move(results, options_of):
    with pytest.raises(UserError, match=r"only as it was saved: with zero_stage 2 on 2 ranks.*zero_stage 0 on 1 rank"):
        sft(**moved(options_of, "8bit", 1, 0))


def test_no_rank_holds_the_whole_optimizer_state(results, folder):
    moments = 2 * 4 * Output(folder / "full").summary["trainable_parameters"]
    largest = 4 * 261 * 32
    assert all(largest <= most <= 3 * largest < moments * 0.6 for most in results["memory"])
    assert len([*(folder / "memory/checkpoint-9/state").glob("tensors-*")]) > 20


def test_whichever_rank_hears_a_request_all_save_and_stop(results, folder):
    for step, (how, (_, status)) in zip((2, 4, 6, 8), STOPS.items(), strict=True):
        first, second = results[how]
        assert first == second and first[0] == status and how in first[1] and f"after step {step} of 9" in first[1]
    output = Output(folder / "stopped")
    assert output.checkpoints == output.summary["resumed_at"] == [2, 4, 6, 8]
    assert_same_run(output, Output(folder / "dropout2"))
