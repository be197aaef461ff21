"""Permutations, shares and the pool, against plain counting."""

from threading import Event

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_tap import ConfigError
from lightning_tap.replay.order import Permutation, RankSlice
from lightning_tap.replay.shuffle import RowQueue, ShuffleBuffer, SlotSchedule


@pytest.mark.parametrize("size", [0, 1, 2, 17, 255, 256, 257, 1000, 10_007])
def test_a_permutation_has_each_number_once_in_any_stretches(size):
    order = Permutation(size, 3)
    whole = order.take(0, size).tolist()
    assert sorted(whole) == list(range(size))
    assert [n for at in range(0, size, 50) for n in order.take(at, min(size, at + 50))] == whole


def excess(counts):
    """By how many standard deviations chi-squared exceeds that of even counts."""
    return (((counts - counts.mean()) ** 2).sum() / counts.mean() - counts.size) / np.sqrt(
        2 * counts.size
    )


@pytest.mark.parametrize("size", [7, 300])
def test_over_seeds_a_place_gets_each_number_equally_often(size):
    pairs = np.array([Permutation(size, seed).take(0, 2) for seed in range(3000)])
    assert excess(np.bincount(pairs[:, 0], minlength=size)) < 4
    assert excess(np.bincount((pairs[:, 1] - pairs[:, 0]) % size, minlength=size)[1:]) < 4


@pytest.mark.parametrize("lag", [1, 2, 1001])
def test_a_large_order_has_no_pattern(lag):
    size = 1_000_000
    bins = Permutation(size, 0).take(0, size) * 100 // size
    assert abs(excess(np.bincount(bins[:-lag] * 100 + bins[lag:]))) < 4
    assert abs(excess(np.bincount(np.arange(size) * 100 // size * 100 + bins))) < 4


@given(st.integers(0, 90), st.integers(1, 12), st.booleans(), st.integers(1, 5))
def test_ranks_share_the_rows_in_equally_many_batches(total, size, drop_last, ranks):
    if not drop_last and total % ranks and (size == 1 or total < ranks):
        with pytest.raises(ConfigError, match="drop_last=True"):
            RankSlice.of(total, size, drop_last, 0, ranks)
        return
    shares = [RankSlice.of(total, size, drop_last, rank, ranks) for rank in range(ranks)]
    assert len({share.batches for share in shares}) == 1
    batches = [[s.first + n for n in range(*s.span(b))] for s in shares for b in range(s.batches)]
    taken = [row for batch in batches for row in batch]
    assert all(0 < len(batch) <= size for batch in batches)
    if drop_last:
        assert len(taken) == len(set(taken)) == total // (ranks * size) * ranks * size
    else:
        assert taken == list(range(total))


def through_the_pool(rows, size, block, batch, start):
    slots = SlotSchedule(rows, size, (0,))
    first = slots.first_needed(start)
    numbers = np.arange(rows, dtype=np.uint8)[:, None]
    blocks = ({"n": numbers[at : at + block]} for at in range(first, rows, block))
    pool, out = (
        ShuffleBuffer(slots, {"n": 1}, RowQueue(blocks, Event()), first, scratch=300),
        np.zeros_like(numbers),
    )
    for at in range(start, rows, batch):
        pool.take(at, min(rows, at + batch), {"n": out[at : at + batch]})
    return out[start:, 0].tolist()


@given(st.integers(1, 120), st.integers(1, 50), st.integers(1, 30), st.integers(1, 70), st.data())
def test_the_pool_gives_each_row_once_and_resumes_anywhere(rows, size, block, batch, data):
    whole = through_the_pool(rows, size, block, batch, 0)
    assert sorted(whole) == list(range(rows))
    start = data.draw(st.integers(0, rows - 1))
    assert through_the_pool(rows, size, 7, 5, start) == whole[start:]
