"""Putting a step's state, optimizers and batch together again from their records."""

from typing import Any

from lightning_tap._compat.containers import with_metadata
from lightning_tap.errors import NotRecordedError, warn
from lightning_tap.format import tagged
from lightning_tap.format.names import STATE_METADATA
from lightning_tap.read.decoding import as_numpy
from lightning_tap.read.reader import RunReader
from lightning_tap.read.records import Records
from lightning_tap.read.stream import (
    Stream,
    layout_at,
    no_such_step,
    records_at,
    records_of,
    state_from,
    value_with_arrays,
)

_GONE = "was removed from the run, or not copied to it"
_STATE_FOLDERS = ("train/state_dict/", "train/optimizer/")


def structure_at(reader: RunReader, kind: str, stage: str, step: int) -> Stream:
    """Return the hidden stream whose record of a step says how a kind's records nest."""
    if not (streams := reader.structures(kind, stage)):
        raise NotRecordedError(f"{reader.path} has no {kind} in {stage}: add {kind!r} to record")
    for stream in streams:
        if len(records_of(stream).at(step)):
            return stream
    steps = sorted(each for stream in streams for each in stream.steps)
    raise no_such_step(f"the {kind}", step, steps, reader.withheld_steps(stage))


def rank_if_it_has_state(reader: RunReader, rank: int) -> int | None:
    """Return a rank, or None if it has stored nothing of the model's or the optimizers' state."""
    paths = (path for ranks in reader.view.markers for m in ranks[rank:][:1] for path in m.parts)
    return rank if any(path.startswith(_STATE_FOLDERS) for path in paths) else None


def _of_one_rank(structure: Stream, step: int, rank: int | None) -> tuple[Records, int]:
    """Choose whose state to rebuild. By default, the ranks must have one model between them."""
    records = records_of(structure).at(step)
    if rank is None and len(records) > 1:
        structure.read(step)  # raises if they differ
    rank = int(records.table["rank"][0]) if rank is None else rank
    return records_at(structure, step, rank) if records.part(0).info.group else records, rank


def state_dict(
    reader: RunReader, step: int, stage: str = "train", rank: int | None = None
) -> dict[str, Any]:
    """Rebuild the model's `state_dict`."""
    structure = structure_at(reader, "state_dict", stage, step)
    records, rank = _of_one_rank(structure, step, rank)
    state = dict(state_from(structure, records, rank))
    if reader.view.removed and state:
        for key, reference in tagged.loads(records.array(0).tobytes()).items():
            if records.refers_to_removed(0, reference.stream):
                del state[key]
        if not state:
            raise NotRecordedError(f"the state_dict of step {step} {_GONE}")
    for key, value in list(state.items()):
        if type_name := tagged.placeholder_in(value):
            del state[key]
            warn(
                f"The state_dict of step {step} leaves out {key!r}, since the {type_name} in it "
                "can't be rebuilt: load the rest with strict=False"
            )
    for stream in reader.structures(STATE_METADATA, stage):
        if len(records_of(stream).at(step)):
            return with_metadata(state, state_from(stream, *_of_one_rank(stream, step, rank)))
    return state


def batch(
    reader: RunReader, step: int, rank: int | None = None, stage: str = "train", numpy: bool = False
) -> Any:
    """Rebuild one rank's batch, by default that of the lowest rank that recorded one."""
    stream = structure_at(reader, "batch", stage, step)
    if rank is None:
        rank = int(records_of(stream).at(step).table["rank"][0])
    return value_with_arrays(stream, step, rank) if numpy else stream.tensor(step, rank)


def optimizer_state(
    reader: RunReader, step: int, number: int, rank: int | None = None
) -> dict[str, Any]:
    """Rebuild one optimizer's `state_dict`."""
    references, rank = _optimizer_references(reader, step, rank)
    optimizers = references["optimizers"]
    if number not in range(len(optimizers)):
        raise NotRecordedError(f"optimizer={number!r}: write one from 0 to {len(optimizers) - 1}")
    if not optimizers[number]["complete"]:
        raise NotRecordedError(
            f"only part of the optimizer's state is recorded at step {step}: read its streams, "
            "or record 'optimizer' with layers: self and no exclude"
        )
    return dict(_resolve(reader, optimizers[number]["state_dict"], step, rank))


def state_beside_optimizer(reader: RunReader, key: str, step: int, rank: int | None = None) -> Any:
    """Return the state of the "schedulers" or of the "scaler"."""
    references, rank = _optimizer_references(reader, step, rank)
    if not references.get(key):
        raise NotRecordedError(
            f"step {step} has no state of the {key}: record 'optimizer' with layers: self, "
            f"and give a Recorder {key}="
        )
    return _resolve(reader, references[key], step, rank)


def _optimizer_references(reader: RunReader, step: int, rank: int | None) -> tuple[Any, int]:
    records, rank = _of_one_rank(structure_at(reader, "optimizer", "train", step), step, rank)
    return tagged.loads(records.array(0).tobytes(), array=lambda array: array), rank


def _resolve(reader: RunReader, tree: Any, step: int, rank: int) -> Any:
    if isinstance(tree, tagged.Array):
        return as_numpy(_resolve(reader, tree.data, step, rank))
    if isinstance(tree, tagged.Reference):
        if tree.stream in reader.view.removed and not (
            tree.stream in reader and len(reader.records(tree.stream).at(step))
        ):
            raise NotRecordedError(f"the optimizer's state needs {tree.stream}, which {_GONE}")
        stream = reader[tree.stream]
        return value_with_arrays(stream, step, None if layout_at(stream, step) == "shard" else rank)
    return {key: _resolve(reader, branch, step, rank) for key, branch in tree.items()}
