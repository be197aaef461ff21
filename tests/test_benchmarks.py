"""The benchmarks run, scaled down, and check what they store. Their speeds are not judged here."""

import gzip
import re
import sys
from pathlib import Path

import pytest

from tests.support.checks import PYTHONPATH, ROOT, run_python

BENCHMARKS = ROOT / "benchmarks"


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.setenv("PYTHONPATH", PYTHONPATH)


def run(command, then="benchmark.main()"):
    """Return what a benchmark prints. A wrong value ends it with an error, but a miss does not."""
    name, *arguments = command.split()
    code = f"""
        import dataclasses, sys
        sys.path.insert(0, {str(BENCHMARKS)!r})
        if __name__ == "__main__":
            from rig import jobs
            jobs.SMALL = dataclasses.replace(jobs.SMALL, blocks=1)
            import {name} as benchmark
            {then}
    """
    return run_python(code, *arguments)


def figures_of(label, text):
    """Return the first number in each row of a table that has this label."""
    return [float(found) for found in re.findall(rf"(?m)^ *{re.escape(label)}  +(-?[\d.]+)", text)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "rows"),
    [
        ("overhead --sizes small --steps 2 --rounds 1", ["lightning-tap"]),
        ("steady --sizes small --turns 1", ["lightning-tap", "reduce: moments"]),
        ("reading --scale 0.01 --rounds 1", ["state_dict(step)", "stream[:]"]),
    ],
)
def test_a_benchmark_gives_its_figures(command, rows):
    text = run(f"{command} --folder .")
    assert [len(figures_of(row, text)) for row in rows] == [1] * len(rows), text


@pytest.mark.slow
def test_snapshots_take_a_fraction_of_everything():
    text = run("rerun --steps 6 --every 3 --folder .")
    assert float(re.search(r"Size of everything.*?: (\d+)", text)[1]) > 5, text


@pytest.mark.slow
def test_real_activations_are_stored_as_small_as_the_targets_say():
    text = run("throughput --gigabytes 0.01 --rounds 1 --blocks 1")
    assert len(figures_of("TensorStore", text)) == 2
    assert re.findall(r"size with fast.*: (\w+)", text) == ["met", "met"]


@pytest.mark.slow
def test_the_sweep_of_compare_raises_no_false_alarm():
    text = run("divergence harmless --seeds 100 101 --changes sums --rules fingerprints --steps 2")
    assert text.endswith("{'rounding': 1}): 0; at most 0: met\n")


@pytest.mark.slow
def test_the_gpu_path_goes_through_the_simulated_device():
    then = (
        "import multiprocessing; benchmark.LAYERS = 5; benchmark.COUNTS[benchmark.RECORD] = 10; "
        "benchmark.get_context = lambda _: multiprocessing.get_context('fork'); benchmark.main()"
    )
    row = re.search(r"an output or a gradient .*", run("gpu_path --rounds 1", then))[0]
    assert float(row.split()[-1]) >= 1  # each tensor is copied by a call into the device


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it tunes glibc")
def test_replay_is_timed_beside_its_rivals():
    then = "benchmark.record(here := benchmark.Path(), 2); print(benchmark.rates(here, '1GiB', 1))"
    assert len(re.findall(r"': \[\d+\.\d+\]", run("replay", then))) == 6


def test_the_entry_point_lists_every_benchmark():
    listing = run_python(f"import runpy; runpy.run_path({str(BENCHMARKS)!r}, run_name='__main__')")
    names = [line.split()[0] for line in listing.splitlines()[2:]]
    assert names == sorted(file.stem for file in BENCHMARKS.glob("[a-z]*.py"))


def test_a_median_beyond_its_target_is_a_miss(capsys):
    from rig.rounds import Verdicts

    verdicts = Verdicts()
    verdicts.note("a", [1, 2, 9], at_most=2)
    verdicts.note("b", [1, 3, 9], at_most=2)
    verdicts.note("c", [1, 1, 9], at_least=2)
    assert re.findall(r"(?m)\w+$", capsys.readouterr().out) == ["met", "MISSED", "MISSED"]
    assert verdicts.missed == 2


@pytest.fixture
def gpu_tests(monkeypatch, tmp_path):
    """Give the GPU command a project of three tests, of which one is not marked and one hangs."""
    import gpu

    Path("pytest.ini").write_text("[pytest]\nmarkers = cuda\n")
    Path("test_anywhere.py").write_text(
        "import pytest, time\n"
        "def test_unmarked(): assert False\n"
        "@pytest.mark.cuda\n"
        "def test_hanging(): time.sleep(600)\n"
        "@pytest.mark.cuda\n"
        "def test_passing(): pass\n"
    )
    monkeypatch.setattr(gpu, "ROOT", tmp_path)
    return gpu


@pytest.mark.slow
def test_the_gpu_command_goes_on_after_a_test_that_hangs(monkeypatch, gpu_tests):
    monkeypatch.setattr(gpu_tests, "SECONDS_FOR_A_TEST", 1)
    monkeypatch.setattr(sys, "argv", ["gpu", "--device", "cpu", "--rounds", "1", "--folder", "."])
    assert gpu_tests.main() == 1
    table = Path("gpu-results/table.txt").read_text()
    assert "1 failed, 1 passed" in table
    assert table.count("blocking .cpu() in the hook") == table.count("The tap's steps") == 3
    assert "No time" not in table and "stopped" not in table
    assert b"aten::linear" in gzip.decompress(Path("gpu-results/trace.json.gz").read_bytes())


def test_the_gpu_command_ends_when_its_time_is_up(monkeypatch, gpu_tests):
    monkeypatch.setattr(gpu_tests, "SECONDS_FOR_ALL_TESTS", 0.2)
    monkeypatch.setattr(sys, "argv", ["gpu", "--device", "cpu", "--seconds", "0.3"])
    assert gpu_tests.main() == 1
    table = Path("gpu-results/table.txt").read_text()
    assert "stopped after 0.2 seconds" in table and "the time was up" in table


def test_a_way_that_stores_a_wrong_value_is_caught():
    from rig import jobs, rounds, ways

    class Careless(ways.BlockingSave):
        def take(self, name, tensor):
            super().take(name, tensor.flip(0) if self.number == 1 else tensor)

    with pytest.raises(SystemExit, match="careless has a wrong output/blocks.0.norm1 at step 1"):
        rounds.compare(jobs.Job(2, 4, 8, 1, steps=2), {"careless": Careless}, 1)


def test_after_the_deadline_only_the_main_ways_end_their_round(capsys):
    import gpu
    from rig import jobs, rounds

    job = jobs.Job(2, 4, 8, 1, steps=2)
    timings, size = rounds.compare(job, gpu.WAYS, 6, deadline=0, seldom=gpu.SELDOM)
    assert {way: list(own) for way, own in timings.items() if own} == {w: [0] for w in gpu.ALWAYS}
    gpu.report(job, timings, size, rounds.Verdicts())
    assert "No time was left for blocking .cpu() in the hook, blocking" in capsys.readouterr().out


def test_overlap_counts_the_time_that_copies_share_with_any_kernel():
    from rig.trace import overlap

    spans = [("kernel", "a", 0, 10), ("kernel", "b", 5, 10), ("kernel", "c", 18, 9)]
    spans += [("gpu_memcpy", "Memcpy DtoH", 8, 12), ("gpu_memcpy", "Memcpy DtoD", 0, 5)]
    events = [dict(zip(("cat", "name", "ts", "dur"), span, strict=True)) for span in spans]
    assert overlap([*events, {"name": "process_name"}]) == (12, 7 + 2)


@pytest.mark.slow
def test_one_curve_reads_a_share_of_a_table():
    text = run("tables --streams 600 --steps 8")
    assert 0.1 < float(re.search(r"one curve reads: ([\d.]+)", text)[1]) < 0.4, text
