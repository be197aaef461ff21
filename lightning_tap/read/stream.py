"""`Stream`: the records of one name."""

import hashlib
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from lightning_tap.errors import (
    NotRecordedError,
    TapError,
    escape_controls,
    require_extra,
    require_torch,
)
from lightning_tap.format import tagged
from lightning_tap.format.dtypes import DTYPES
from lightning_tap.read import html, lazy
from lightning_tap.read.decoding import decode
from lightning_tap.read.records import Records
from lightning_tap.read.rows import Rows, rows_of
from lightning_tap.read.sample_ids import rows_of_sample

if TYPE_CHECKING:
    import dask.array
    import torch
    import xarray

INCOMPLETE = (
    "some ranks lag, or died before they committed it. For the records of the others, "
    "write open_run(path, incomplete=True)"
)


class Stream:
    """All records of one name in a run, such as `run["train/output/blocks.0"]`.

    There are two ways to read a stream. `read` and `tensor` return the record of one step. Slicing,
    `len` and `shape` treat all records as one array of rows, ordered by step, rank, call and
    repeat. A row of an activation is one sample.

    Attributes:
        name: The stream's name.

    Examples:
        >>> stream = run["train/output/blocks.0"]
        >>> one_step = stream.read(2)
        >>> first_rows = stream[:10]
    """

    def __init__(
        self,
        name: str,
        records_of: Callable[[str], Records],
        filters: tuple[Mapping[str, Any], ...] = (),
    ) -> None:
        self.name = name
        self._records_of = records_of
        self._filters = filters
        self._source: Records | None = None
        self._selected: Records

    @property
    def _records(self) -> Records:
        source = self._records_of(self.name)  # another one after run.refresh()
        if source is not self._source:
            selected = source
            for columns in self._filters:
                selected = selected.select(**columns)
            self._source, self._selected = source, selected
        return self._selected

    @property
    def _as_rows(self) -> Rows:
        return rows_of(self._records)

    @property
    def steps(self) -> list[int]:
        """The steps that have a record, sorted and unique."""
        return list(np.unique(self._records.step_column).tolist())

    @property
    def index(self) -> NDArray[Any]:
        """A structured array with a row for each record. The value -1 means unknown.

        Its columns include `step`, `rank`, `call`, `repeat`, `attempt`, `epoch`, `batch_idx`,
        `dataloader_idx` and `global_step`.
        """
        return self._records.table.copy()

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of rows, followed by the shape of one row."""
        return (len(self._as_rows), *self._as_rows.row_shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy dtype of the rows. For bfloat16 and float8, it is float32."""
        return self._as_rows.dtype

    @property
    def reduction(self) -> str | None:
        """How the tensors were reduced, such as "mean:2,3" or a function's name, or None."""
        return self._records.parts[-1].info.reduce

    @property
    def fields(self) -> tuple[str, ...]:
        """For `stats` and `moments`, the names of the numbers in a record. Otherwise empty."""
        return self._records.parts[-1].info.fields

    def select(self, **columns: int | Iterable[int]) -> "Stream":
        """Select records by the columns of `index`.

        Args:
            **columns: For each column, the value that a record must have, or several to allow.

        Returns:
            A stream of the records that match all columns.

        Raises:
            ConfigError: The index has no such column.

        Examples:
            >>> early = run["train/output/blocks.0"].select(rank=0, step=range(3))
        """
        fixed = {
            name: v if isinstance(v, range) or not isinstance(v, Iterable) else list(v)
            for name, v in columns.items()
        }
        stream = Stream(self.name, self._records_of, (*self._filters, fixed))
        stream._selected, stream._source = self._records.select(**fixed), self._source
        return stream

    def read(
        self, step: int, rank: int | None = None, call: int | None = None, repeat: int | None = None
    ) -> Any:
        """Return the record of one step.

        Args:
            step: The step.
            rank: The rank whose record to return. By default the batches of all ranks are joined,
                a replicated tensor is returned once, and a sharded tensor is assembled.
            call: Which call of the layer, from 0. Needed only if the step has several.
            repeat: Which gradient of the same tensor, from 0. Needed only if the step has several.

        Returns:
            A NumPy array in the original shape, with float32 in place of bfloat16 and float8. A
            value that was not a tensor is returned as it was given.

        Raises:
            NotRecordedError: There is no record of that step, rank, call or repeat.
            TapError: The step has several calls or repeats and none was chosen, or the ranks'
                shapes can't be joined.
            DamageError: A file of the record is missing or damaged.

        Examples:
            >>> array = run["train/output/blocks.0"].read(2)
        """
        return self._value(self._find(step, rank, call, repeat), rank, as_torch=False)

    def tensor(
        self, step: int, rank: int | None = None, call: int | None = None, repeat: int | None = None
    ) -> "torch.Tensor":
        """Return the record of one step as a torch tensor.

        Args:
            step: The step.
            rank: The rank whose record to return. By default all ranks are joined, as in `read`.
            call: Which call of the layer, from 0. Needed only if the step has several.
            repeat: Which gradient of the same tensor, from 0. Needed only if the step has several.

        Returns:
            A CPU tensor in the original shape and dtype, equal bit for bit to what was recorded.

        Raises:
            NotRecordedError: There is no record of that step, rank, call or repeat.
            TapError: As in `read`, or torch is not installed.
            DamageError: A file of the record is missing or damaged.

        Examples:
            >>> tensor = run["train/output/blocks.0"].tensor(2)
        """
        require_torch("Reading tensors")
        return self._value(self._find(step, rank, call, repeat), rank, as_torch=True)

    def sample(self, id: int | str) -> dict[int, Any]:
        """Follow one sample through training, on whichever rank and in whichever batch it was.

        Args:
            id: The sample's id, as the setting `sample_id` recorded it.

        Returns:
            For each recorded step that the sample was in, its row as a NumPy array. If a sampler
            put it into one step several times, those rows are stacked along a new first axis.

        Raises:
            NotRecordedError: The run has no ids, or none of this stream's steps has this one.
            TapError: The stream has no row for each sample, or has several calls in a step.

        Examples:
            >>> rows = run["train/output/head"].sample(7)
            >>> {step: row.argmax() for step, row in rows.items()}
        """
        return rows_of_sample(self._records, self._records_of, id)

    def to_dask(self, block_size: int | str | None = None) -> "dask.array.Array":
        """Return the rows as a Dask array, which reads nothing until it is computed.

        Args:
            block_size: The largest size of a Dask block, in bytes or as text such as "64MiB". By
                default Dask's `array.chunk-size`. Blocks end where stored chunks end, and a row is
                never split.

        Returns:
            An array of the rows that the stream has now. A later `run.refresh()` doesn't change it.

        Raises:
            TapError: Dask is not installed.
            ConfigError: `block_size` is not a size.

        Examples:
            >>> mean = run["train/output/blocks.0"].to_dask().mean(axis=0).compute()
        """
        return lazy.to_dask(self._as_rows, block_size)

    def to_xarray(self) -> "xarray.DataArray":
        """Return the records as one labeled array, which reads only what is selected from it.

        The axes are `step`, `sample`, `axis1` and so on. A tensor without a batch axis starts at
        `axis0`, and statistics have `field`. The axes `call` and `repeat` follow `step` if the
        records differ in them. The ranks are joined as in `read`, except that those without a batch
        axis lie along `rank`. Where a record is shorter than others, or missing, the value is NaN.

        Returns:
            An array of the records that the stream has now. Its coordinates include `step`,
            `epoch`, `global_step` and, if the run has them, `sample_id`.

        Raises:
            TapError: The extra `xarray` is not installed, the records are not arrays, or they
                differ in their number of axes.

        Examples:
            >>> array = run["train/output/blocks.0"].to_xarray()
            >>> first_unit = array.isel(axis1=0).mean("sample")
        """
        require_extra("to_xarray", "xarray", "xarray")
        from lightning_tap.read.labeled import to_xarray

        return to_xarray(self._records, self._records_of)

    def __len__(self) -> int:
        return len(self._as_rows)

    def __bool__(self) -> bool:
        return len(self._records) > 0

    def __getitem__(self, rows: Any) -> NDArray[Any]:
        """Index the rows as NumPy does. Only the chunks that hold the result are read.

        Args:
            rows: Any NumPy index, on any axis.

        Returns:
            The values, as a NumPy array.

        Raises:
            IndexError: The index is out of range.
            DamageError: A file that is needed is missing or damaged.

        Examples:
            >>> first_unit = run["train/output/blocks.0"][:, 0]
        """
        return self._as_rows[rows]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[:], dtype)

    def __repr__(self) -> str:
        name = escape_controls(self.name)
        return f"<Stream {name}: {len(self._records)} records, {_span(self.steps)}>"

    def _repr_html_(self) -> str:
        heading = f"{self.name}: {len(self._records)} records, {_span(self.steps)}"
        return html.of_records(self._records, heading)

    def _find(self, step: int, rank: int | None, call: int | None, repeat: int | None) -> Records:
        step = operator.index(step)
        found = self._records.at(step)
        if not len(found):
            raise no_such_step(self.name, step, self.steps, self._records.withheld_steps)
        info = found.part(0).info
        replicated = info.layout == "replica" and not info.group
        wanted = {"rank": None if replicated else rank, "call": call, "repeat": repeat}
        for column, value in wanted.items():
            there = sorted(set(found.table[column].tolist()))
            if value is not None and value not in there:
                raise NotRecordedError(
                    f"{self.name} has no {column} {value} at step {step}: write one of {there}"
                )
            if value is not None and len(there) > 1:
                found = found[found.table[column] == value]
            elif len(there) > 1 and column != "rank":
                raise TapError(
                    f"{self.name} has the {column}s {there} at step {step}: choose one, "
                    f"as in {column}={there[0]}"
                )
        return found

    def _value(
        self, found: Records, rank: int | None, as_torch: bool, keep_arrays: bool = False
    ) -> Any:
        info = found.part(0).info
        if info.torch_dtype:
            array = found.joined() if rank is None else found.array(0)
            return DTYPES[info.torch_dtype].to_tensor(array) if as_torch else array
        if len(found) > 1 and found.needs_equal_ranks:
            found = found.one_of_each_group(partial(self._digest, found))
        if len(found) == 1 or info.layout == "replica":
            return self._json(found, 0, as_torch, keep_arrays)
        each = [self._json(found, index, as_torch, keep_arrays) for index in range(len(found))]
        is_batch = all(isinstance(value, list | tuple) for value in each)
        return [item for value in each for item in value] if is_batch else each

    def _digest(self, found: Records, index: int) -> bytes:
        """Sum up a value that is not a tensor, with the arrays that it refers to."""

        def of_array(array: Any, _: object) -> object:
            array = np.asarray(array)
            data = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
            return [str(array.dtype), array.shape, hashlib.sha256(data).hexdigest()]

        return tagged.dumps(self._json(found, index, False, False), of_array)

    def _json(
        self, found: Records, index: int, as_torch: bool, keep_arrays: bool, rank: int | None = None
    ) -> Any:
        """Decode a record. Where each rank has its own parameter, `rank` says whose to put in."""
        row = found.table[index]
        own_rank = int(row["rank"]) if found.part(index).info.layout == "batch" else None
        state_rank = int(row["rank"]) if rank is None else rank
        values: dict[str, Any] = {}  # tied tensors come as one

        def record(name: str) -> Any:
            if found.refers_to_removed(index, name):
                return None
            if name not in values:
                other = sibling(self, name)
                step = int(row["step"])
                whose = {"batch": own_rank, "replica": state_rank}.get(layout_at(other, step))
                records = other._find(step, whose, int(row["call"]), int(row["repeat"]))
                values[name] = other._value(records, whose, as_torch, keep_arrays)
            return values[name]

        return decode(found.array(index).tobytes(), record, as_torch, keep_arrays)


def value_with_arrays(stream: Stream, step: int, rank: int | None = None) -> Any:
    """As `Stream.tensor`, but the NumPy arrays inside a value come back as arrays."""
    require_torch("Reading tensors")
    return stream._value(stream._find(step, rank, None, None), rank, True, keep_arrays=True)


def records_of(stream: Stream) -> Records:
    """Return the records that a stream has selected."""
    return stream._records


def state_from(structure: Stream, record: Records, rank: int) -> Any:
    """As `value_with_arrays` for a state's structure, with one rank's own parameters put in."""
    require_torch("Reading tensors")
    return structure._json(record, 0, True, True, rank)


def records_at(stream: Stream, step: int, rank: int | None) -> Records:
    """Return the records that `read` would make its result of."""
    return stream._find(step, rank, None, None)


def layout_at(stream: Stream, step: int) -> str:
    """Say how the ranks' records of a step relate. A resumed job may have other ranks."""
    records = stream._records.at(step)
    return records.part(0).info.layout if len(records) else ""


def sibling(stream: Stream, name: str) -> Stream:
    """Return another stream of the same run, with all its records."""
    return Stream(name, stream._records_of)


def no_such_step(
    what: str, step: int, steps: list[int], withheld: Sequence[int] = ()
) -> NotRecordedError:
    """Make the error for a step that has no record, naming the nearest that have."""
    near = [s for s in steps if s < step][-1:] + [s for s in steps if s > step][:1]
    hint = f"the nearest are {near}" if near else "it has no records"
    if step in withheld:
        hint = INCOMPLETE
    return NotRecordedError(f"{what} is not recorded at step {step}: {hint}")


def _span(steps: list[int]) -> str:
    return f"steps {steps[0]} to {steps[-1]}" if steps else "no steps"
