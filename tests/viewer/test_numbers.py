"""What the viewer computes, at sizes and in numbers that would take a browser too long."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_tap import DataSaver, open_run
from lightning_tap.analysis.measures import Wanted
from lightning_tap.analysis.report import catalog
from lightning_tap.read.reader import open_reader
from lightning_tap.read.step_array import StepArray
from lightning_tap.viewer import slices
from lightning_tap.viewer.following import Follower
from lightning_tap.viewer.series import Series
from tests.support.handmade import count_decoded_chunks, write_run


def ignore(_):
    pass


def row_of(run, view=catalog.ALL_STEPS):
    return Series.of("x", "custom", run.sums(["x"], Wanted(), ignore), catalog.size, view)


@pytest.fixture(scope="module")
def tensor(tmp_path_factory):
    path, random = tmp_path_factory.mktemp("tensor") / "run.zarr", np.random.default_rng(0)
    values = random.normal(size=(13, 3, 29))
    values.flat[random.choice(values.size, 30)] = [np.nan, np.inf, -np.inf] * 10
    write_run(path, [{"x": [values]}], chunk_bytes=500)
    return StepArray(open_reader(path).records("x")), values


@settings(max_examples=40)
@given(data=st.data())
def test_each_pixel_is_what_stands_out_most_in_its_block(tensor, data):
    (array, values), axes = tensor, data.draw(st.permutations(range(3)))
    position = [data.draw(st.integers(0, length - 1)) for length in values.shape]
    matrix = values.transpose(axes)[:, :, position[axes[2]]]
    window = tuple(range(data.draw(st.integers(0, 2)), length) for length in matrix.shape)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(slices, "MOST_PIXELS", (4, 5))
        patch.setattr(slices, "_AT_ONCE", data.draw(st.sampled_from([1, 40, 10**6])))
        picture = slices.picture_of(array, slices.Plane(*axes[:2], position), window, ignore)

    high, wide = picture.block
    rows, columns = window[0][::high], window[1][::wide]
    assert len(rows) <= 4 and len(columns) <= 5
    expected = [
        [
            max(
                matrix[row : row + high, column : column + wide].flat,
                key=lambda value: (np.isnan(value), value == np.inf, np.nan_to_num(abs(value))),
            )
            for column in columns
        ]
        for row in rows
    ]
    np.testing.assert_array_equal(picture.values, expected)
    np.testing.assert_array_equal(matrix[picture.rows, picture.columns], expected)
    assert picture.nonfinite == (~np.isfinite(matrix[np.ix_(*window)])).sum()


def test_a_unit_has_no_value_at_steps_that_are_too_short_for_it(path):
    arrays = [np.random.default_rng(n).normal(size=(2, n, 3)) for n in (4, 2, 5)]
    write_run(path, [{"x": arrays}], folded=2)
    plane = slices.Plane(1, 2, (1, 3, 2))
    _, unit = slices.unit_of(open_reader(path).records("x"), plane, (0, 1), ignore)
    np.testing.assert_array_equal(unit["value"], [arrays[0][1, 3, 2], np.nan, arrays[2][1, 3, 2]])
    assert unit["max"].tolist() == [array[:, :, 2].max() for array in arrays]
    assert not unit["nonfinite"].any()


def test_columns_of_many_steps_are_the_reports_and_a_click_finds_the_spike(path):
    values = np.random.default_rng(0).normal(size=(1000, 2, 3))
    values[613] *= 9
    write_run(path, [{"x": list(values)}], steps=range(0, 3000, 3))
    run = Follower(open_reader(path)).latest
    (drawn,) = open_run(path).plot("custom").axes[0].images[0].get_array()
    assert row_of(run).values.tolist() == drawn.tolist()
    assert row_of(run).step_at(3 * 610, reach=15) == 3 * 613
    zoomed = row_of(run, range(300, 330)).values
    assert zoomed == pytest.approx(np.sqrt((values[100:110] ** 2).mean((1, 2))))


def test_only_new_steps_are_read_until_a_run_is_replaced(path, monkeypatch):
    def record(saver, sizes):
        for size in sizes:
            saver.save({"x": np.full((1, 1 << 20), size, np.float32)})
        saver.flush()

    with DataSaver(path) as saver:
        record(saver, [1, 2, 3, 4])
        follower, counts = Follower(open_reader(path)), count_decoded_chunks(monkeypatch)
        assert row_of(follower.latest).values.tolist() == [1, 2, 3, 4]
        for_four = counts.total()
        assert row_of(follower.refresh(), range(1, 3)).values.tolist() == [2, 3]
        assert counts.total() == for_four
        record(saver, [5])
        assert row_of(follower.refresh()).values.tolist() == [1, 2, 3, 4, 5]
        assert counts.total() <= 1.5 * for_four
    with DataSaver(path, mode="overwrite") as saver:
        record(saver, [9] * 5)
    assert row_of(follower.refresh()).values.tolist() == [9] * 5
