import gc
import math
import sys

import numpy as np
import planning
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from shardtune.engine.budget import Budget
from shardtune.packing.plan import StepOrder, plan_step
from shardtune.packing.prefixes import Prefix, pack, saved_tokens, shared_prefixes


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
    assert len(packed.ids) == sum(map(len, rows)) - saved_tokens(len(rows), prefixes)
    histories = {tuple(row[:end]) for row in rows for end in range(1, len(row) + 1)}
    assert len(histories) <= len(packed.ids) <= len(histories) * 13 / 12
    plan = plan_step([*map(len, rows)], ranks, budget, sum, prefixes)
    assert sorted(row for batches in plan for batch in batches for row in batch) == [*range(len(rows))]
    for batch in ([rows[index] for index in batch] for batches in plan for batch in batches if len(batch) > 1):
        assert len(pack(batch, shared_prefixes(batch)).ids) <= budget * 13 / 12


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
    assert Budget(1024, is_exact=False, is_roomy=True).beside(prefixes) == 6000
    assert Budget(1024).beside(prefixes) == 1024


def test_the_rank_with_a_very_long_row_gets_little_else():
    lengths = [1900, *[100] * 23]
    plan = plan_step(lengths, 2, 2000)
    assert [sum(lengths[row] for batch in batches for row in batch) for batches in plan] == [2100, 2100]


@given(st.lists(st.integers(1, 12), min_size=1, max_size=400), st.integers(1, 1500), st.booleans(), st.integers(0, 200))
@example([*range(1, 13)] * 30, 700, False, 0)
@example([*range(1, 13)] * 30, 700, True, 0)
@example([*range(1, 13)] * 30, 900, False, 5)
@example([*range(1, 13)] * 30, 500, False, 130)
def test_packing_is_what_placing_one_row_at_a_time_gives(own, budget, pad, group):
    """Each `group` of rows has a prefix of 20 tokens."""
    footprint, rows = padded if pad and not group else sum, range(len(own))
    groups = [rows[start : start + (group or 1)] for start in rows[:: group or 1]]

    def size(batch):
        return footprint([own[row] for row in batch] + [20] * len({row // group for row in batch if group}))

    batches = []
    for members in sorted(
        (sorted(members, key=lambda row: -own[row]) for members in groups),
        key=lambda members: (-sum(own[row] for row in members), -own[members[0]], members[0]),
    ):
        for row in members:
            holders = [batch for batch in batches if batch[-1] in members]
            others = [batch for batch in batches if batch not in holders]
            tried = [
                (min(some, key=size), room)
                for some, room in ((holders, 0), (others, 20 * (row != members[-1])))
                if some
            ]
            if fitting := [batch for batch, room in tried if size([*batch, row]) + room <= budget]:
                fitting[0].append(row)
            else:
                batches.append([row])
    prefixes = [Prefix(20, tuple(members)) for members in groups if group]
    assert plan_step([length + 20 * bool(group) for length in own], 1, budget, footprint, prefixes) == [batches]


def test_prefixes_nest_and_one_that_saves_next_to_nothing_is_left_out():
    def prefixes(inner, own):
        rows = [[0] * 20 + [number // 2 + 1] * inner + [number + 9] * own for number in range(4)]
        return sorted((prefix.length, prefix.rows) for prefix in shared_prefixes([*map(np.int32, rows)]))

    assert prefixes(16, 500) == [(20, (0, 1, 2, 3)), (36, (0, 1)), (36, (2, 3))]
    assert prefixes(9, 500) == [(20, (0, 1, 2, 3))]
    assert prefixes(9, 1) == [(20, (0, 1, 2, 3)), (29, (0, 1)), (29, (2, 3))]


def turns(conversation, count):
    """Each has the 50 tokens of every turn so far, and 100 of its own."""
    return [np.int32([conversation] * 50 * turn + [-turn] * 100) for turn in range(1, count + 1)]


def computed(rows, plan):
    batches = [[[rows[index] for index in batch] for batch in own if batch] for own in plan]
    return [sum(len(pack(batch, shared_prefixes(batch)).ids) for batch in own) for own in batches]


@pytest.mark.parametrize(("ranks", "budget"), [(1, 1800), (2, 1800), (4, 10**6), (2, 10**6)])
def test_whole_trees_go_to_ranks_and_micro_batches_that_can_hold_them(ranks, budget):
    rows = [row for conversation in range(4) for row in turns(conversation, 12)]
    plan = plan_step([*map(len, rows)], ranks, budget, sum, shared_prefixes(rows))
    assert computed(rows, plan) == [4 * 12 * 150 // ranks] * ranks


def test_one_large_tree_is_divided_among_the_ranks():
    rows = turns(0, 40)
    loads = computed(rows, plan_step([*map(len, rows)], 4, 10**6, sum, shared_prefixes(rows)))
    assert max(loads) <= 40 * 50 + 10 * 100  # the whole trunk, and a quarter of the branches


def lines_run(call):
    """How many lines of Python it takes, which unlike its time does not depend on the machine."""
    lines, before = 0, sys.gettrace()

    def trace(*_):
        nonlocal lines
        lines += 1
        return trace

    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(before)
    return lines


@pytest.mark.parametrize("group", [1, 4, 10**6], ids=["no prefix", "small groups", "one prefix"])
@pytest.mark.parametrize("footprint", [sum, padded])
@pytest.mark.parametrize("grown", ["ranks", "rounds", "micro-batches"])
def test_planning_does_not_grow_with_the_square_of_the_batch(group, footprint, grown):
    def operations(scale):
        random, read = np.random.RandomState(0), []
        lengths = random.randint(5, 60, 400 * scale)
        rows = [np.int32([n // group] * 40 + [*random.randint(9, size=length)]) for n, length in enumerate(lengths)]
        ranks = 128 * scale if grown == "ranks" else 2
        budget = 4000 * scale if grown == "micro-batches" else 200

        def measure(pieces):
            read.append(len(pieces))
            return footprint(pieces)

        lines = lines_run(lambda: plan_step([*map(len, rows)], ranks, budget, measure, shared_prefixes(rows)))
        return np.array([lines, sum(read)])

    assert (operations(8) < 16 * operations(1)).all()  # a square would make it 64


def test_planning_does_not_grow_with_the_square_of_a_trees_depth():
    def lines(turns):
        rows = [np.arange(20 * turn, dtype=np.int32) for turn in range(1, turns)]
        return lines_run(lambda: plan_step([*map(len, rows)], 4, 10**6, sum, shared_prefixes(rows)))

    assert lines(400) < 16 * lines(50)


@pytest.mark.parametrize("collects", [True, False])
def test_planning_leaves_the_garbage_collector_as_it_was_also_after_an_error(collects):
    (gc.enable if collects else gc.disable)()
    try:
        with pytest.raises(ZeroDivisionError):
            plan_step([1, 2], 1, 5, lambda _: 1 / 0)
        assert gc.isenabled() == collects
    finally:
        gc.enable()


def test_the_benchmark_plans_every_kind_of_step(capsys):
    planning.main(rows=40, ranks=(1, 8), budgets=(1024,), repeats=1)
    table = [line.split("|")[3:-1] for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
    assert np.array(table[1:], float).shape == (5, 2)
