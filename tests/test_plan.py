import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from shardtune.data.plan import StepOrder, plan_step
from shardtune.data.prefixes import Prefix, pack, shared_prefixes
from shardtune.engine.budget import Budget


def padded(lengths):
    return len(lengths) * max(lengths)


@given(st.lists(st.integers(1, 300), min_size=1, max_size=40), st.integers(1, 9), st.integers(1, 600), st.booleans())
def test_every_row_is_dealt_once_within_the_budget(lengths, ranks, budget, pad):
    footprint = padded if pad else sum
    plan = plan_step(lengths, ranks, budget, footprint)
    assert sorted(row for batches in plan for batch in batches for row in batch) == list(range(len(lengths)))
    assert [len(batches) for batches in plan] == [len(plan[0])] * ranks
    for batches in plan:
        assert all(len(batch) < 2 or footprint([lengths[row] for row in batch]) <= budget for batch in batches)
        assert all(batches) or all(len(batch) < 2 for batch in batches)  # empty only when nothing is left to split
    assert len(plan[0]) <= math.ceil(len(plan_step(lengths, 1, budget, footprint)[0]) / ranks)


@given(st.lists(st.integers(1, 300), min_size=1, max_size=40), st.integers(1, 9))
def test_no_rank_has_more_than_a_row_above_its_share(lengths, ranks):
    loads = [sum(lengths[row] for row in batch) for (batch,) in plan_step(lengths, ranks, 10**6)]
    assert max(loads) <= sum(lengths) / ranks + max(lengths) * (1 - 1 / ranks) + 1e-9


@given(st.integers(1, 60), st.integers(1, 20), st.integers(0, 2**32 - 1))
def test_an_epoch_has_every_row_once(rows, batch_size, seed):
    order = StepOrder(rows, batch_size, seed, shuffle=True)
    for epoch in map(order.epoch, range(2)):
        assert sorted(row for step in epoch for row in step) == list(range(rows))
        assert all(len(step) == batch_size for step in epoch[:-1])


def test_order_depends_on_the_seed_and_the_epoch():
    (first,), (second,) = map(StepOrder(20, 20, 1, shuffle=True).epoch, range(2))
    assert first != second
    assert [first] != StepOrder(20, 20, 2, shuffle=True).epoch(0)
    assert first[:7] == StepOrder(20, 7, 1, shuffle=True).epoch(0)[0]
    assert StepOrder(3, 2, 1, shuffle=False).epoch(1) == [[0, 1], [2]]


blocks = st.lists(st.tuples(st.integers(0, 2), st.sampled_from([1, 9, 20])), min_size=1, max_size=5)
token_rows = st.lists(
    blocks.map(lambda row: np.repeat(*zip(*row, strict=True)).astype(np.int32)), min_size=1, max_size=14
)


@given(token_rows, st.integers(1, 4), st.integers(1, 200))
def test_packing_with_prefixes_keeps_every_row_and_the_budget(rows, ranks, budget):
    prefixes = shared_prefixes(rows)
    packed = pack(rows, prefixes)
    for row, places in zip(rows, packed.places, strict=True):
        assert packed.ids[places].tolist() == row.tolist() and packed.positions[places].tolist() == [*range(len(row))]
    assert len(packed.ids) == sum(map(len, rows)) - sum(p.length * (len(p.rows) - 1) for p in prefixes)
    plan = plan_step([*map(len, rows)], ranks, budget, sum, prefixes)
    assert sorted(row for batches in plan for batch in batches for row in batch) == [*range(len(rows))]
    for batch in ([rows[index] for index in batch] for batches in plan for batch in batches if len(batch) > 1):
        assert len(pack(batch, shared_prefixes(batch)).ids) <= budget


def test_each_prefix_stays_on_one_rank_where_that_is_cheaper():
    rows = [np.array([number % 2] * 500 + [number + 2] * 10, np.int32) for number in range(16)]
    plan = plan_step([510] * 16, 2, 600, sum, shared_prefixes(rows))
    assert sorted(sorted(batch) for (batch,) in plan) == [[*range(0, 16, 2)], [*range(1, 16, 2)]]
    plan = plan_step([510] * 8, 4, 600, sum, shared_prefixes(rows[::2]))
    assert [len(batch) for (batch,) in plan] == [2] * 4


def test_ranks_are_balanced_by_work_and_not_by_length():
    costs = [9, 3, 3, 3]
    assert plan_step([10] * 4, 2, 100, work=lambda row, _: costs[row]) == [[[0]], [[1, 2, 3]]]


def test_a_light_prefix_does_not_put_the_long_rows_on_one_rank():
    lengths = [400, 390, 380, 370, 40, 40, 40, 40]
    plan = plan_step(lengths, 2, 1000, sum, [Prefix(20, tuple(range(8)))])
    assert [20 + sum(lengths[row] - 20 for row in batch) for (batch,) in plan] == [790, 790]


def test_the_fewest_micro_batches_are_made_equal_so_that_no_rank_waits():
    plan = plan_step([100] * 22, 2, 1000)
    assert [[len(batch) for batch in batches] for batches in plan] == [[6, 5], [6, 5]]


def test_the_default_budget_makes_room_for_a_long_prefix_and_a_given_one_does_not():
    prefixes = [Prefix(3000, (0, 1)), Prefix(20, (2, 3))]
    assert [Budget(1024, is_exact=False).beside(some) for some in (prefixes, prefixes[1:], [])] == [3512, 1024, 1024]
    assert Budget(1024).beside(prefixes) == 1024


def test_the_rank_with_a_very_long_row_gets_little_else():
    lengths = [1900, *[100] * 23]
    plan = plan_step(lengths, 2, 2000)
    assert [sum(lengths[row] for batch in batches for row in batch) for batches in plan] == [2100, 2100]


def test_planning_does_not_grow_with_the_square_of_the_batch():
    def visited(count):
        seen = []
        lengths = np.random.RandomState(0).randint(30, 400, count).tolist()
        plan_step(lengths, 64, 2048, lambda pieces: seen.append(len(pieces)) or sum(pieces))
        return sum(seen)

    assert visited(4096) < 5 * visited(1024)
