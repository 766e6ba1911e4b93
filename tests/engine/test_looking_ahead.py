"""The next step is read and planned in a thread."""

import threading

import pytest
from runs import assert_same_run, sft

from shardtune.engine.passes import Passes


@pytest.fixture
def options(inputs):
    return inputs | {"global_batch_size": 2, "max_steps": 3, "system": "Answer briefly. " * 5}


def test_only_the_first_step_waits_for_its_plan(options, tmp_path, monkeypatch):
    plan, planned = Passes._plan, []

    def watched(passes, step, ranks):
        planned.append(threading.current_thread() is threading.main_thread())
        return plan(passes, step, ranks)

    monkeypatch.setattr(Passes, "_plan", watched)
    sft(**{key: value for key, value in options.items() if key != "eval_dataset"}, output_dir=tmp_path / "out")
    assert planned[:3] == [True, False, False]


def test_it_changes_no_bit_of_a_run(options, tmp_path, monkeypatch):
    ahead = sft(**options, lora_dropout=0.1, eval_steps=1, output_dir=tmp_path / "ahead")
    monkeypatch.setattr(Passes, "_plan_looking_ahead", lambda passes, step: passes._plan(step, 1))
    assert_same_run(sft(**options, lora_dropout=0.1, eval_steps=1, output_dir=tmp_path / "in turn"), ahead)
