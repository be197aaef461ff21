"""The measurements and errors of a comparison, in a temporary database on disk.

Streams are measured one after the other, and judged step by step. The database sorts from the one
order to the other, in memory that does not grow with the runs.
"""

import pickle
import sqlite3
import weakref
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from lightning_tap.comparison.measurement import Judgement, Measurement

# What a step starts from goes first, whenever it was recorded.
_START = {"data": 0, "rng": 1, "weights": 2, "optimizer": 3}

COLUMNS = ("stream", "stage", "kind", "name", "step", "call", "repeat", "error", "expected")


class ErrorTable:
    """Holds what was measured until it is judged, and then each record's error."""

    def __init__(self) -> None:
        # Without a name, SQLite makes a private file and deletes it when the connection closes.
        self._database = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._database.close)
        self._database.executescript(
            "CREATE TABLE measured (attempt, updates, is_training, stage, step, phase, position,"
            "  is_noise, measurement);"
            f"CREATE TABLE errors ({', '.join(COLUMNS)});"
        )

    def add_measurements(self, measurements: Iterable[Measurement], is_noise: bool) -> bool:
        """Store measurements, in any order. Return whether any is of more than a random state."""
        rows = (
            (
                *(each.attempt, each.updates, each.stream.stage == "train"),
                *(each.stream.stage, each.step, _START.get(each.role, len(_START)), each.order),
                *(is_noise, pickle.dumps(each)),
            )
            for each in measurements
        )
        self._database.executemany("INSERT INTO measured VALUES (?,?,?,?,?,?,?,?,?)", rows)
        query = "SELECT 1 FROM measured WHERE is_noise = ? AND phase != ?"
        return bool(self._database.execute(query, (is_noise, _START["rng"])).fetchone())

    def steps(self) -> Iterator[tuple[list[Measurement], list[Measurement]]]:
        """Yield each step's measurements, and those of the noise, in the order of execution."""
        rows = self._database.execute(
            "SELECT stage, step, is_noise, measurement FROM measured "
            "ORDER BY attempt, updates, is_training, stage, step, phase, position, rowid"
        )
        for _, group in groupby(rows, itemgetter(0, 1)):
            measurements: list[Measurement] = []
            noise: list[Measurement] = []
            for *_, is_noise, stored in group:
                (noise if is_noise else measurements).append(pickle.loads(stored))
            if measurements:
                yield measurements, noise

    def add_judgements(self, judgements: Sequence[Judgement]) -> None:
        """Store the errors of the next step."""
        rows = (
            (
                *(str(each.stream), each.stream.stage, each.stream.kind, each.stream.name),
                *(each.step, each.call, each.repeat, each.difference.error, expected),
            )
            for each, expected, _ in judgements
        )
        self._database.executemany("INSERT INTO errors VALUES (?,?,?,?,?,?,?,?,?)", rows)

    def rows(self) -> Iterator[tuple[Any, ...]]:
        """Yield the `COLUMNS` of every judged record, in the order of execution."""
        return self._database.execute("SELECT * FROM errors ORDER BY rowid")

    def stages(self) -> list[str]:
        """List the stages that have errors."""
        query = "SELECT stage FROM errors GROUP BY stage ORDER BY stage != 'train', MIN(rowid)"
        return [stage for (stage,) in self._database.execute(query)]

    def streams(self, stage: str) -> list[str]:
        """List a stage's streams, in the order in which they first ran."""
        query = "SELECT stream FROM errors WHERE stage = ? GROUP BY stream ORDER BY MIN(rowid)"
        return [stream for (stream,) in self._database.execute(query, (stage,))]

    def largest(self, stage: str, most_columns: int) -> Iterator[tuple[int, str, float, float]]:
        """Pool a stage's steps into columns.

        Yields for each column and stream: the column's first step, the stream, its largest error,
        and the largest multiple of the expected error.
        """
        query = """
            WITH steps AS (SELECT DISTINCT step FROM errors WHERE stage = :stage),
            numbered AS (SELECT step, NTILE(:most) OVER (ORDER BY step) AS n FROM steps),
            pooled AS (SELECT step, MIN(step) OVER (PARTITION BY n) AS first FROM numbered)
            SELECT first, stream, MAX(error), MAX(error / MAX(expected, 1e-300))
            FROM errors JOIN pooled USING (step) WHERE stage = :stage
            GROUP BY first, stream ORDER BY first
        """
        return self._database.execute(query, {"stage": stage, "most": most_columns})
