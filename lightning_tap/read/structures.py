"""Finding the records that make up a step's state, its optimizers and its batch."""

from typing import TYPE_CHECKING, Any

from lightning_tap.errors import NotRecordedError
from lightning_tap.format import tagged
from lightning_tap.format.names import IN_WINDOW, STRUCTURE
from lightning_tap.read.stream import Stream, no_such_step

if TYPE_CHECKING:
    from lightning_tap.read.run import Run


def stream_at(run: "Run", kind: str, stage: str, step: int) -> Stream:
    """Return the hidden stream whose record of a step says how a kind's records nest."""
    if not (streams := _streams(run, kind, stage)):
        raise NotRecordedError(f"{run.path} has no {kind} in {stage}: add {kind!r} to record")
    for stream in streams:
        if step in stream.steps:
            return stream
    steps = sorted(s for each in streams for s in each.steps)
    raise no_such_step(f"the {kind}", step, steps, run._withheld(stage))


def optimizer_state(run: "Run", step: int, number: int) -> dict[str, Any]:
    """Rebuild one optimizer's `state_dict`."""
    optimizers = _references(stream_at(run, "optimizer", "train", step), step)["optimizers"]
    if number not in range(len(optimizers)):
        raise NotRecordedError(f"optimizer={number!r}: write one from 0 to {len(optimizers) - 1}")
    if not optimizers[number]["complete"]:
        raise NotRecordedError(
            f"only part of the optimizer's state is recorded at step {step}: read its streams, "
            "or record 'optimizer' with layers: self and no exclude"
        )
    return dict(_resolve(run, optimizers[number]["state_dict"], step))


def beside_optimizer(run: "Run", key: str, step: int) -> Any:
    """Return the state of the "schedulers" or of the "scaler"."""
    references = _references(stream_at(run, "optimizer", "train", step), step)
    if not references.get(key):
        raise NotRecordedError(
            f"step {step} has no state of the {key}: record 'optimizer' with layers: self, "
            f"and give a Recorder {key}="
        )
    return _resolve(run, references[key], step)


def tied_to(run: "Run", name: str) -> str | None:
    """Find the stream that holds a tied tensor, which is stored under its first key alone."""
    stage, found, key = str(name).partition("/state_dict/")
    for structure in _streams(run, "state_dict", stage) if found else ():
        references = _references(structure, structure.steps[-1])
        if key in references:
            return str(references[key].stream)
    return None


def _streams(run: "Run", kind: str, stage: str) -> list[Stream]:
    names = (f"{stage}/{STRUCTURE}/{kind}{ending}" for ending in (IN_WINDOW, ""))
    return [run[name] for name in names if name in run]


def _references(structure: Stream, step: int) -> Any:
    return tagged.loads(structure._records.at(step).array(0).tobytes())


def _resolve(run: "Run", tree: Any, step: int) -> Any:
    if isinstance(tree, tagged.Reference):
        return run[tree.stream].tensor(step)
    return {key: _resolve(run, branch, step) for key, branch in tree.items()}
