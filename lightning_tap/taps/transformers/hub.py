"""Keeping a run, which holds training data, out of what `push_to_hub` uploads."""

import os
import re
from pathlib import Path

from lightning_tap.errors import ConfigError

# A push skips `_*` and `checkpoint-*`, but the Trainer's own checkpoints can be pushed separately.
_NEVER_PUSHED = re.compile(r"_|checkpoint-(?!\d+$)")


def refuse_upload(path: str, output_dir: str) -> None:
    """Raise if a push of the Trainer's folder would take the run with it."""
    if "://" in path:
        return
    for locate in (os.path.abspath, os.path.realpath):  # a link can lead into the folder, or out
        run, folder = Path(locate(path)), Path(locate(output_dir))
        if not run.is_relative_to(folder):
            continue
        if run == folder or not _NEVER_PUSHED.match(run.relative_to(folder).parts[0]):
            raise ConfigError(
                f"push_to_hub would upload {path}, with any training data that it holds. Put the "
                f"run outside {output_dir}, or start its name with an underscore, as in "
                f"{folder / ('_' + run.name)}. If the run exists already, move it there"
            )
