"""Questions about a run. This package uses only the public side of `read`."""
