"""The `cuda` tests, and then what each way of recording costs on a GPU.

    python benchmarks gpu

Run it in a checkout, with the dependencies of the `dev` extra. It runs every test marked `cuda`.
Then a model of GPT-2's size, with random weights in bfloat16, trains while about 0.25, 1 and 4 GB/s
are recorded. It ends within eight minutes, even if something hangs, and writes under 10 MB:
tests.txt, table.txt, and trace.json.gz for https://ui.perfetto.dev. With `--device cpu` all of it
is scaled down, which shows only that it runs.
"""

import argparse
import gzip
import json
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from io import StringIO
from pathlib import Path

import torch
from rig import ways
from rig.jobs import KINDS, Job
from rig.rounds import Verdicts, compare, ratios, show, spread, train
from rig.trace import overlap

ROOT = Path(__file__).resolve().parents[1]
RATES = (0.25e9, 1e9, 4e9)
TARGET = 1.03  # step time against no recording, as long as storage keeps up
SECONDS_FOR_A_TEST, SECONDS_FOR_ALL_TESTS = 90, 200
SECONDS_IN_ALL = 450  # from after the imports, so that the command ends within eight minutes
LARGEST_LOG, LARGEST_TRACE = 1_000_000, 8_000_000
KEEPS_UP = 0.005  # the share of the steady time that training may wait for storage
LONGEST_DRAIN = 1.25  # and the time until all is stored, against no recording
ALWAYS = (ways.NO_RECORDING, ways.FLOOR, ways.TAP, ways.THREADED)
# In the order in which they get their first turn. If time runs out, the last ones have none.
WAYS = dict.fromkeys(ALWAYS) | {"blocking .cpu() in the hook": ways.BlockingCpu} | ways.WAYS
SELDOM = WAYS.keys() - ALWAYS
JOBS = {
    # The weights stay as they are, or two runs would drift apart and nothing could be checked.
    "cuda": Job(8, 1024, 768, 12, 20, 50304, "cuda", torch.bfloat16, learning_rate=0),
    "cpu": Job(2, 32, 64, 2, 5, dtype=torch.bfloat16),
}
LIMITS = {  # a rate's factor, and the most seconds and bytes of one way's turn
    "cuda": (1, 2.5, 4e9),
    "cpu": (0.002, 0.1, 1e6),
}


def run_tests(log, workers):
    """Run the tests marked `cuda`, and return whether they passed, and pytest's last line."""
    command = [sys.executable, "-u", "-m", "pytest", "-m", "cuda", "-v", "--tb=short"]
    command += ["--continue-on-collection-errors", f"-n{workers}"]
    # No signal ends a test that hangs inside CUDA. This ends its worker, and another takes over.
    command += [f"--timeout={SECONDS_FOR_A_TEST}", "--timeout-method=thread"]
    with log.open("w") as file:
        tests = subprocess.Popen(command, cwd=ROOT, stdout=file, stderr=file, process_group=0)
    try:
        status = tests.wait(SECONDS_FOR_ALL_TESTS)
    except subprocess.TimeoutExpired:
        status = None
    finally:
        with suppress(ProcessLookupError):  # with all that they have started and left behind
            os.killpg(tests.pid, signal.SIGKILL)
        tests.wait()
    log.write_bytes(log.read_bytes()[-LARGEST_LOG:])
    if status is None:
        return False, f"stopped after {SECONDS_FOR_ALL_TESTS} seconds"
    return status == 0, log.read_text(errors="replace").splitlines()[-1].strip("= ")


def job_for(base, step_seconds, rate, seconds):
    """Choose as many layers as give a rate, or else one layer on every so many steps."""
    layer_bytes = len(KINDS) * base.batch * base.time * base.width * base.dtype.itemsize
    wanted = rate * step_seconds / layer_bytes
    every = max(1, round(1 / wanted))
    narrow = [name for name in base.layers if name.endswith(("norm1", "proj", "norm2", "down"))]
    count = min(len(narrow), max(1, round(wanted)))
    chosen = tuple(narrow[:: len(narrow) // count][:count])
    steps = max(2 * every, round(seconds / step_seconds))
    warm_up = every * max(2, steps // every // 3)  # until the streams and the buffers are made
    return replace(base, chosen=chosen, every=every, steps=warm_up + steps, warm_up=warm_up)


def report(job, timings, recorded, verdicts):
    plain = timings[ways.NO_RECORDING]
    seconds = statistics.median(timing.total for timing in plain.values())
    title = (
        f"{recorded / seconds / 1e9:.3g} GB/s: {len(job.layers)} layers at every {job.every} of "
        f"{job.steps} steps of {1000 * seconds / job.steps:.1f} ms"
    )
    rows = [
        (
            label,
            *(spread(ratios(own, plain, field), 3) for field in ("loop", "total")),
            str(len(own)),
        )
        for label, own in timings.items()
        if own
    ]
    show(
        title, ["way", "steady steps, against no recording", "until all is stored", "rounds"], rows
    )
    if left_out := [label for label, own in timings.items() if not own]:
        print(f"No time was left for {', '.join(left_out)}: raise --seconds")
    steady = ratios(timings[ways.TAP], plain, "loop")
    waits = [timing.waited / timing.loop for timing in timings[ways.TAP].values()]
    drains = ratios(timings[ways.TAP], plain)
    print(f"Share of the time that the tap waited for storage: {spread(waits, 3)}")
    # Buffers can hide slow storage for a whole turn, but then the backlog takes long to write.
    if statistics.median(waits) <= KEEPS_UP and statistics.median(drains) <= LONGEST_DRAIN:
        verdicts.note("The tap's steps", steady, TARGET, digits=3)
    else:
        print(f"The tap's steps: {spread(steady, 3)}; not judged, since storage doesn't keep up")


def write_trace(job, file, where):
    with tempfile.TemporaryDirectory(dir=where) as folder, torch.profiler.profile() as profile:
        train(replace(job, steps=max(8, 3 * job.every)), ways.Tap, Path(folder))
    profile.export_chrome_trace(str(file))
    copying, hidden = overlap(json.loads(gzip.decompress(file.read_bytes()))["traceEvents"])
    if file.stat().st_size > LARGEST_TRACE:
        file.unlink()
        print(f"\n{file.name} was too large to keep")
    if not copying:
        return print(f"\n{file.name} has no copy from a GPU")
    print(
        f"\nIn {file.name}, copies to the host take {copying / 1000:.1f} ms, and "
        f"{hidden / copying:.0%} of that overlaps kernels"
    )


def measure(arguments, folder, end):
    """Add each rate to the table, and exit with 1 if a GPU misses the target."""
    torch.set_num_threads(1)
    base, (factor, most_seconds, most_bytes) = JOBS[arguments.device], LIMITS[arguments.device]
    train(replace(base, steps=3), ways.NoRecording, None)  # warms up
    step_seconds = train(base, ways.NoRecording, None)[1].total / base.steps
    verdicts = Verdicts()
    for number, rate in enumerate(rate * factor for rate in RATES):
        job = job_for(base, step_seconds, rate, min(most_seconds, most_bytes / rate))
        deadline = time.monotonic() + (end - time.monotonic()) / (len(RATES) - number)
        with redirect_stdout(text := StringIO()):
            report(job, *compare(job, WAYS, arguments.rounds, folder, deadline, SELDOM), verdicts)
            if number == 1:
                write_trace(job, arguments.out / "trace.json.gz", folder)
        add_to_table(arguments.out, text.getvalue())
    sys.exit(int(verdicts.missed > 0 and base.device == "cuda"))


def add_to_table(out, text):
    print(text, end="", flush=True)
    with (out / "table.txt").open("a") as table:
        table.write(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=JOBS, default="cuda")
    parser.add_argument("--out", type=Path, default=Path("gpu-results"), help="for the results")
    parser.add_argument("--folder", help="where to record; by default the temporary folder")
    parser.add_argument("--seconds", type=float, default=SECONDS_IN_ALL, help="stop after so many")
    parser.add_argument("--rounds", type=int, default=6, help="at most, for each rate")
    arguments = parser.parse_args()
    end, has_gpu, out = (
        time.monotonic() + arguments.seconds,
        arguments.device == "cuda",
        arguments.out,
    )
    if has_gpu and not torch.cuda.is_available():
        parser.error("torch sees no GPU: install its CUDA build, or write --device cpu")
    out.mkdir(parents=True, exist_ok=True)
    for name in ("table.txt", "trace.json.gz"):
        (out / name).unlink(missing_ok=True)
    hardware = torch.cuda.get_device_name() if has_gpu else "CPU, scaled down"
    add_to_table(out, f"{hardware}, torch {torch.__version__}\n")

    have_passed, summary = run_tests(out / "tests.txt", workers=6 if has_gpu else 1)
    add_to_table(out, f"The cuda tests (see tests.txt): {summary}\n")

    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        # The rounds are paced to end a minute early. The process is for what hangs all the same.
        given = arguments, folder, end - 60
        process = multiprocessing.get_context("spawn").Process(target=measure, args=given)
        process.start()
        process.join(max(0, end - time.monotonic()))
        if process.is_alive():
            process.kill()
            process.join()
            add_to_table(out, "\nThe measurements were stopped, since the time was up\n")
    return int(not have_passed or process.exitcode != 0)


if __name__ == "__main__":
    raise SystemExit(main())
