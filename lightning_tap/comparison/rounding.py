"""The precision that a run computed in, as far as it says or shows."""

from lightning_tap.comparison.measurement import ROLES
from lightning_tap.format.precision import FINGERPRINTS, PRECISION, rounding_of
from lightning_tap.read.reader import RunReader


class RunPrecision:
    """The formats that one run's results may have been rounded to."""

    def __init__(self, reader: RunReader) -> None:
        extras = [marker.extra for ranks in reader.view.markers for marker in ranks]
        self._sources = {
            name: source for extra in extras for name, source in extra.get(FINGERPRINTS, {}).items()
        }
        facts = [extra[PRECISION] for extra in extras if PRECISION in extra]
        self.is_recorded = bool(facts)
        formats = {name for fact in facts for names in fact.values() for name in names}
        # A float32 tensor may have been computed in less, which the other activations can show.
        for name in reader.streams:
            kind = reader.stream_name(name).kind
            if len(facts) < len(extras) and ROLES.get(kind, "forward") == "forward":
                formats.add(reader.scan(name).part(0).info.torch_dtype or "")
        self.lowest = max(sorted(formats), key=rounding_of, default="")
        self.rounding = rounding_of(self.lowest)

    def source(self, stream: str) -> tuple[str, int] | None:
        """Return the dtype and the size of the samples that a stream's fingerprints are of."""
        source = self._sources.get(stream)
        return (source[0], source[1]) if source else None
