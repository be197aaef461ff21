"""The benchmark runs, scaled down. Its targets are for the full size, on a quiet machine."""

import re
import subprocess
import sys

import pytest

from tests.support.checks import PYTHONPATH, ROOT


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_benchmark_measures_every_target(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", PYTHONPATH)
    command = [sys.executable, ROOT / "benchmarks/replay.py", "--batches=8", "--rounds=1"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    verdicts = re.findall(r"\d\.\d\d +at (?:least|most) [\d.]+ +(yes|NO)", done.stdout)
    assert len(verdicts) == 5, done.stderr
    assert done.returncode == ("NO" in verdicts)
