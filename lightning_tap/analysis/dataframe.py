"""`Run.to_pandas`: the moments of every record, in one table."""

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
    names, frames = reader.match(streams), []
    with progress_bar("Reading", sum(map(reader.recorded_bytes, names)), progress) as advance:
        for name in names:
            source, records = Source.of(reader, name), reader.scan(name)
            labels = (name, source.stream.stage, source.stream.kind, source.name)
            columns = {
                **dict(zip(_NAMES, labels, strict=True)),
                **{key: np.array(records.table[key]) for key in (*_INDEX, "repeat")},
                **moments_of(records, advance),
            }
            frames.append(pd.DataFrame(columns, columns=_COLUMNS))
    return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(columns=_COLUMNS)
