"""The benchmarks of recording still run, scaled down. Their figures are not judged here."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.checks import ROOT

BENCHMARKS = ROOT / "benchmarks"


def run(name, *arguments):
    command = [sys.executable, BENCHMARKS, name.removesuffix(".py"), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=500, check=False)
    assert done.returncode == ("MISSED" in done.stdout and name != "gpu.py"), done.stderr
    assert "Traceback" not in done.stderr and "has a wrong" not in done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_gpu_command_on_a_cpu():
    assert "Seconds in all" in run("gpu.py", "--device", "cpu", "--rounds", "1")
    table = Path("gpu-results/table.txt").read_text()
    assert table.count("blocking .cpu() in the hook") == table.count("The tap's steps") == 3
    assert "No time" not in table
    assert "aten::linear" in Path("gpu-results/trace.json").read_text()


@pytest.mark.slow
def test_the_breakdown_has_a_line_for_each_stage():
    lines = run("breakdown.py", "--steps", "8", "--sizes", "small").splitlines()
    assert sum(line.lstrip().startswith("+ ") for line in lines) == 6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "verdicts"),
    [
        ("overhead.py --sizes small --steps 2 --rounds 1 --all --chart chart.png", 1),
        ("gpu_path.py --against HEAD --rounds 1", 2),
        ("summaries.py --sizes small --steps 1 --rounds 1", 1),
        ("bookkeeping.py --streams 20 --steps 30 --rounds 1", 9),
    ],
)
def test_the_others(command, verdicts):
    lines = run(*command.split()).splitlines()
    assert sum(line.endswith((": met", ": MISSED")) for line in lines) == verdicts


def test_the_entry_point_lists_every_benchmark():
    names = [line.split()[0] for line in run("--help").splitlines()[2:]]
    assert {"overhead", "throughput", "gpu"} < set(names)
    assert all((BENCHMARKS / f"{name}.py").exists() for name in names)


@pytest.mark.slow
def test_the_writers_side_by_side():
    sizes = "--gigabytes 0.01 --rounds 1 --blocks 1 --frozen-steps 3"
    lines = run("throughput.py", *sizes.split()).splitlines()
    assert sum(line.endswith((": met", ": MISSED")) for line in lines) >= 12
    assert all(line.endswith(": met") for line in lines if "size" in line.lower() and ";" in line)


def test_a_way_that_stores_a_wrong_value_is_caught(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    from rig import jobs, rounds, ways

    class Careless(ways.BlockingSave):
        def take(self, name, tensor):
            super().take(name, tensor.flip(0) if self.number == 1 else tensor)

    with pytest.raises(SystemExit, match="careless has a wrong output/blocks.0.norm1 at step 1"):
        rounds.compare(jobs.Job(2, 4, 8, 1, steps=2), {"careless": Careless}, 1)


def test_after_the_deadline_only_the_main_ways_end_their_round(monkeypatch, capsys):
    monkeypatch.syspath_prepend(BENCHMARKS)
    import gpu
    from rig import jobs, rounds

    job = jobs.Job(2, 4, 8, 1, steps=2)
    timings, size = rounds.compare(job, gpu.WAYS, 6, deadline=0, seldom=gpu.SELDOM)
    assert {way: list(own) for way, own in timings.items() if own} == {w: [0] for w in gpu.ALWAYS}
    gpu.report(job, timings, size, rounds.Verdicts())
    assert "No time was left for blocking .cpu() in the hook, blocking" in capsys.readouterr().out


def test_overlap_counts_the_time_that_copies_share_with_any_kernel(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    from rig.trace import overlap

    spans = [("kernel", "a", 0, 10), ("kernel", "b", 5, 10), ("kernel", "c", 18, 9)]
    spans += [("gpu_memcpy", "Memcpy DtoH", 8, 12), ("gpu_memcpy", "Memcpy DtoD", 0, 5)]
    events = [dict(zip(("cat", "name", "ts", "dur"), span, strict=True)) for span in spans]
    assert overlap([*events, {"name": "process_name"}]) == (12, 7 + 2)
