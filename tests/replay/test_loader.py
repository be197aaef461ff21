"""What holds for every kind of data: rows, ranks, order, state and threads."""

import gc
import pickle
import threading
from itertools import islice

import pytest
import torch
from tensordict import TensorDict

from lightning_tap import ConfigError, ReplayLoader
from lightning_tap.replay.order import RankSlice
from tests.support.checks import assert_same_tree
from tests.support.storage import eventually

SMALL = {"memory": "256KiB"}  # a third of the rows
both_orders = pytest.mark.parametrize("shuffle", [False, True])


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


def joined(batches):
    return [row for batch in ids(batches) for row in batch]


def readers():
    return [thread for thread in threading.enumerate() if thread.name.startswith("tap-read")]


@both_orders
def test_an_epoch_has_every_row_once_and_kept_batches_stay(data, rows, shuffle):
    loader = ReplayLoader(data, batch_size=128, shuffle=shuffle, **SMALL)
    batches = list(loader)
    list(loader)
    assert len(loader) == len(batches) == 24
    assert [batch.batch_size for batch in batches] == [(128,)] * 23 + [(56,)]
    assert sorted(joined(batches)) == list(range(3000))
    assert (joined(batches) == list(range(3000))) != shuffle
    for batch in batches:
        assert type(batch) is TensorDict
        assert_same_tree(batch.to_dict(), rows[batch["id"]].to_dict())


def test_changing_a_batch_leaves_the_data_alone(data, rows):
    before = rows.clone()
    loader = ReplayLoader(data, batch_size=50)
    for batch in loader:
        batch.zero_()
    assert_same_tree(torch.cat(list(loader)).to_dict(), before.to_dict())


@both_orders
@pytest.mark.parametrize(("ranks", "size"), [(2, 128), (7, 107), (7, 4000)])
def test_ranks_take_disjoint_rows_in_equally_many_batches(data, shuffle, ranks, size):
    # Seven ranks have 428 or 429 rows, and 428 is just four batches of 107.
    given = {"shuffle": shuffle, "world_size": ranks, **SMALL}
    loaders = [ReplayLoader(data, size, rank=rank, **given) for rank in range(ranks)]
    epochs = [[list(loader) for loader in loaders] for _ in range(2)]
    for epoch in epochs:
        assert {len(batches) for batches in epoch} == {len(loader) for loader in loaders}
        assert len({len(batches) for batches in epoch}) == 1
        assert sorted(row for batches in epoch for row in joined(batches)) == list(range(3000))
    assert (set(joined(epochs[0][0])) != set(joined(epochs[1][0]))) == shuffle


def test_drop_last_gives_full_batches_alone(data):
    given = {"shuffle": True, "drop_last": True, "world_size": 2, **SMALL}
    batches = [b for rank in range(2) for b in ReplayLoader(data, 128, rank=rank, **given)]
    assert [len(batch) for batch in batches] == [128] * 22
    assert len(set(joined(batches))) == 22 * 128
    assert list(ReplayLoader(data, 4000, drop_last=True)) == []


def test_the_seed_alone_fixes_the_order_and_epochs_differ(data):
    def two_epochs(**given):
        loader = ReplayLoader(data, 100, shuffle=True, **SMALL, **given)
        return joined(loader), joined(loader)

    state = torch.get_rng_state()
    first, second = two_epochs(threads=1, prefetch=1)
    assert two_epochs(threads=5, prefetch=7) == (first, second)
    assert len({tuple(order) for order in (first, second, *two_epochs(seed=1))}) == 4
    assert torch.equal(torch.get_rng_state(), state)


@both_orders
@pytest.mark.parametrize("taken", [0, 1, 7, 14, 15])
def test_a_state_resumes_in_the_same_order_on_every_rank(data, shuffle, taken):
    def make(rank, **given):
        return ReplayLoader(data, 100, shuffle=shuffle, rank=rank, world_size=2, **SMALL, **given)

    whole, stopped, resumed = make(1, seed=5), make(0, seed=5), make(1, prefetch=4)
    expected = ids(whole) + ids(whole) + ids(whole)
    list(stopped)
    list(islice(stopped, taken))
    resumed.load_state_dict(stopped.state_dict())
    assert resumed.state_dict() == stopped.state_dict()
    rest = ids(resumed) + (ids(resumed) if taken < 15 else [])
    assert rest == expected[15 + taken :]


def test_a_state_of_another_layout_is_refused_in_mid_epoch(streams):
    loader = ReplayLoader(streams, 100, shuffle=True, **SMALL)
    next(iter(loader))
    for other, named in [
        ({"batch_size": 50, **SMALL}, "batch_size was 100"),
        ({"batch_size": 100, "rank": 0, "world_size": 2, **SMALL}, "world_size was 1"),
        ({"batch_size": 100}, "memory"),
    ]:
        with pytest.raises(ConfigError, match=f"{named}.*end of an epoch"):
            ReplayLoader(streams, shuffle=True, **other).load_state_dict(loader.state_dict())
    list(loader)
    other = ReplayLoader(streams, 50, shuffle=True)
    other.load_state_dict(loader.state_dict())
    assert other.state_dict()["epoch"] == 2
    with pytest.raises(ConfigError, match="not a state of a ReplayLoader"):
        other.load_state_dict({"epoch": 1})


def test_leaving_early_ends_the_threads_and_the_epoch(data):
    loader, whole = (ReplayLoader(data, 100, shuffle=True, **SMALL) for _ in range(2))
    gc.disable()
    try:
        for _ in loader:
            assert readers()
            break
        assert not readers()
        with pytest.raises(ZeroDivisionError):
            for batch in loader:
                len(batch) / 0
        assert not readers()
    finally:
        gc.enable()
    assert ids(loader) == [ids(whole) for _ in range(3)][2]


def test_the_last_batch_ends_the_threads(data):
    loader = ReplayLoader(data, 1000)
    batches = iter(loader)
    assert len(list(islice(batches, len(loader)))) == 3
    assert not readers()


@pytest.mark.parametrize("prefetch", [1, 3])
def test_readers_stay_prefetch_batches_ahead(monkeypatch, data, prefetch):
    begun, span = set(), RankSlice.span
    monkeypatch.setattr(RankSlice, "span", lambda self, n: begun.add(n) or span(self, n))
    batches = iter(ReplayLoader(data, 100, prefetch=prefetch))
    for taken in range(1, 5):
        next(batches)
        eventually(lambda wanted=taken + prefetch: len(begun) >= wanted)
        assert begun == set(range(taken + prefetch))


def test_a_loader_can_be_pickled_in_mid_epoch(data):
    loader = ReplayLoader(data, 100, shuffle=True, **SMALL)
    batches = iter(loader)
    next(batches)
    assert ids(pickle.loads(pickle.dumps(loader))) == ids(loader)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"batch_size": 0}, "batch_size=0"),
        ({"batch_size": 1.5}, "batch_size=1.5: write a whole number"),
        ({"prefetch": 0}, "prefetch=0"),
        ({"threads": 0}, "threads=0"),
        ({"seed": -1}, "seed=-1"),
        ({"shuffle": "random"}, "shuffle='random'"),
        ({"memory": "lots"}, "memory='lots'.*512MiB"),
        ({"device": "gpu"}, "device='gpu'.*'cuda'"),
        ({"rank": 1}, "give both"),
        ({"world_size": 2}, "give both"),
        ({"rank": 2, "world_size": 2}, "from 0 to 1"),
        ({"data": "acts/"}, "data is a str.*load_memmap"),
        ({"data": {"x": "train/output/fc"}}, r"'x' is a str.*run\["),
        ({"data": {}}, "give tensors"),
        ({"coordinates": True}, "for streams"),
    ],
)
def test_a_bad_argument_is_named(rows, given, message):
    with pytest.raises(ConfigError, match=message):
        ReplayLoader(**{"data": rows, "batch_size": 10, **given})


def test_a_gpu_that_is_not_there_is_named(rows):
    with pytest.raises(ConfigError, match="device='cuda:99', but torch sees"):
        next(iter(ReplayLoader(rows, 10, device="cuda:99")))


def test_batches_go_to_any_other_device(data):
    batch = next(iter(ReplayLoader(data, 10, device="meta")))
    assert (batch.device.type, batch["x"].is_meta, batch["x"].shape) == ("meta", True, (10, 64))
