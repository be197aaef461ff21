"""Markers and roots are written key by key, so that their classes can grow."""

import json
from dataclasses import dataclass

import pytest

from lightning_tap.format.attempts import Attempt
from lightning_tap.format.markers import Marker
from tests.format.reader import MARKER, digest


def test_a_new_field_changes_neither_what_is_written_nor_what_is_read():
    @dataclass(frozen=True)
    class LaterMarker(Marker):
        mood: str = "good"

    @dataclass(frozen=True)
    class LaterAttempt(Attempt):
        mood: str = "good"

    stored = Marker("id", 0, 1, steps={"train": 3}).attributes()
    assert LaterMarker.from_attributes(stored).attributes() == stored
    assert LaterAttempt.from_json(Attempt(0, 2).to_json()) == LaterAttempt(0, 2)


def test_extra_facts_have_a_checksum_of_their_own():
    stored = json.loads(json.dumps(Marker("id", 0, 1, extra={"seed": [1]}).attributes()))
    assert stored["checksum"] == digest({key: stored[key] for key in MARKER})
    assert Marker.from_attributes(stored).extra == {"seed": [1]}
    for extra in ({"seed": [2]}, {}):
        with pytest.raises(ValueError, match="extra"):
            Marker.from_attributes({**stored, "extra": extra})
