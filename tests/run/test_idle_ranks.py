"""More ranks than a step has rows."""

import pytest
from runs import ROOT, sft

from shardtune.options.submission import Submission, standing_in


@pytest.fixture
def checked_for(capsys):
    """The warnings of the check that `submit` makes for so many ranks."""

    def check(ranks, **options):
        capsys.readouterr()
        with standing_in(Submission(nodes=ranks, gpus_per_node=1)):
            sft(**options)
        return capsys.readouterr().err

    return check


def test_a_dry_run_warns_once_with_the_numbers(job, capsys):
    job["dataset"] = ROOT / "examples/tickets_train.jsonl"
    sft(**job, dry_run=True, nodes=8, gpus_per_node=8)
    (warning,) = capsys.readouterr().err.splitlines()
    assert "A step has 16 rows, so 48 of the 64 ranks" in warning and "global_batch_size to 64 or more" in warning
    sft(**job, dry_run=True, nodes=2, gpus_per_node=8)
    assert not capsys.readouterr().err


def test_a_larger_batch_is_not_advised_for_too_few_rows(job, checked_for):
    (warning,) = checked_for(8, **job, global_batch_size=64).splitlines()
    assert "1 of the 8 ranks" in warning and "only 7 rows, so use at most 7 ranks" in warning


def test_a_resumed_run_is_judged_by_the_batch_that_it_keeps(job, checked_for):
    job |= {"per_device_train_batch_size": 2, "zero_stage": 0}
    assert "ranks" not in checked_for(3, **job, max_steps=1)
    sft(**job, max_steps=1)
    (warning,) = checked_for(3, **job, max_steps=2, resume_from_checkpoint="auto").splitlines()
    assert "A step has 2 rows, so 1 of the 3 ranks" in warning and "keeps its global_batch_size" in warning
