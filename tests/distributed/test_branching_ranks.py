"""Parameters that only some ranks use, in every stage. Each launch also compares every collective across the ranks."""

import pytest
from branching import assert_like_the_plain_loop
from runs import launch_cases

STAGES = [0, 1, 2, 3]
SMALL = {"reduce_bucket_size": 40}
RELEASING = {"stage": 3, "param_persistence_threshold": 0, "stage3_max_reuse_distance": 0, **SMALL}
ROUTED = {f"stage{stage}": {"zero": {"stage": stage}} for stage in STAGES} | {
    "overlap1": {"zero": {"stage": 1, "overlap_comm": True, **SMALL}},
    "buckets2": {"zero": {"stage": 2, **SMALL}, "micro_batch_tokens": 2},
    "offload2": {"zero": {"stage": 2, "offload_optimizer": {"device": "cpu"}, **SMALL}},
    "reentrant2": {"zero": {"stage": 2, **SMALL}, "checkpoints": True},
    "releasing3": {"zero": RELEASING | {"stage3_prefetch_bucket_size": 50}},
    "offload3": {"zero": RELEASING | {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}},
    "checkpoints3": {"zero": RELEASING, "checkpoints": False, "micro_batch_tokens": 2},
    "reentrant3": {"zero": RELEASING, "checkpoints": True},
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    cases = {name: ("routed", settings) for name, settings in ROUTED.items()}
    for stage in STAGES:
        for order in ((0, 1), (1, 0)):
            cases[f"by-hand{stage}{order}"] = "two_experts", {"zero_stage": stage, "order": order}
    cases |= {f"waiting{stage}": ("most_waiting", {"zero_stage": stage}) for stage in (2, 3)}
    cases |= {f"detached{stage}": ("detached", {"zero_stage": stage}) for stage in (0, 3)} | {"twice": ("twice", {})}
    cases |= {f"unfixed{stage}": ("without_the_fix", {"zero_stage": stage}) for stage in STAGES[1:]}
    return launch_cases(tmp_path_factory.mktemp("branching"), cases, script="branching.py")


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.parametrize("stage", STAGES)
def test_two_experts_by_hand(results, stage, order):
    for rank in results[f"by-hand{stage}{order}"]:
        assert rank["weights"] == [[[-0.5, -1]], [[-5, -10]]] and rank["compared"] > 2


@pytest.mark.parametrize("name", ROUTED)
def test_rows_that_choose_their_modules_give_a_plain_loops_weights(results, name):
    assert_like_the_plain_loop(results[name])


@pytest.mark.parametrize("stage", [2, 3])
def test_no_gradient_waits_for_a_layer_that_the_pass_skipped(results, stage):
    assert max(results[f"waiting{stage}"]) <= 2


@pytest.mark.parametrize("stage", STAGES[1:])
def test_the_signature_check_fails_without_the_fix(results, stage):
    assert all("The ranks' collectives differ" in str(rank) for rank in results[f"unfixed{stage}"])


@pytest.mark.parametrize("stage", [0, 3])
def test_a_loss_that_reaches_no_trained_weight_is_refused(results, stage):
    assert results[f"detached{stage}"] == [{"error": "The loss of step 1 depends on no trained weight."}] * 2


def test_a_gradient_that_comes_again_after_it_was_sent_is_refused(results):
    assert all("came twice" in rank["error"] and "use_reentrant=False" in rank["error"] for rank in results["twice"])
