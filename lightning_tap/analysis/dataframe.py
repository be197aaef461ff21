"""`Run.to_pandas`: the moments of every record, in one table."""

from collections import defaultdict
from collections.abc import Collection

import numpy as np
import pandas as pd

from lightning_tap.analysis.measures import Source, moments_of
from lightning_tap.format.summary_fields import MOMENTS_FIELDS
from lightning_tap.read.progress_bar import progress_bar
from lightning_tap.read.reader import RunReader

_NAMES = ("stream", "stage", "kind", "name")
_INDEX = ("step", "rank", "call", "epoch", "global_step")
_COLUMNS = (*_NAMES, *_INDEX, *MOMENTS_FIELDS, "finite", "repeat")


def to_pandas(
    reader: RunReader, streams: str | Collection[str] | None, progress: bool
) -> pd.DataFrame:
    """Return a row for each record of the streams that match."""
    if not (names := reader.match(streams)):
        return pd.DataFrame(columns=_COLUMNS)
    labels, pieces = [], defaultdict(list)
    with progress_bar("Reading", sum(map(reader.recorded_bytes, names)), progress) as advance:
        for name in names:
            source, records = Source.of(reader, name), reader.scan(name)
            labels.append((name, source.stream.stage, source.stream.kind, source.name))
            index = {key: np.array(records.table[key]) for key in (*_INDEX, "repeat")}
            for key, values in (index | moments_of(records, advance)).items():
                pieces[key].append(values)
    # One frame for all: making one takes longer than reading a stream of statistics.
    owners = np.repeat(np.arange(len(names)), list(map(len, pieces["step"])))
    frame = pd.DataFrame(labels, columns=_NAMES).take(owners).reset_index(drop=True)
    for key in _COLUMNS[len(_NAMES) :]:
        frame[key] = np.concatenate(pieces.pop(key))
    return frame
