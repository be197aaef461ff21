"""What snapshots cost in time and space, and how long a rerun takes.

    python benchmarks rerun

A small transformer trains under Lightning in two processes, which take turns of a few steps, so
that both meet the same machine. One only trains. The other records with `snapshot_every`, and later
reruns some of its steps, checking each bit for bit. The exit status is 1 if a target is missed.
"""

import argparse
import logging
import multiprocessing
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import lightning
import torch
from rig.jobs import Job
from rig.rounds import Verdicts, bytes_in

from lightning_tap import ActivationTap, open_run

STEPS_IN_A_TURN = 5
EVERYTHING = [
    {"layers": "**", "record": ["output", "output_grad"]},
    {"layers": "self", "record": ["state_dict", "optimizer", "param_grad"]},
]


class Model(lightning.LightningModule):
    def __init__(self, steps):
        super().__init__()
        job = Job(batch=8, time=64, width=128, blocks=2, steps=steps, learning_rate=1e-3)
        self.net, self.optimizer, self.batches = job.build()

    def training_step(self, text):
        return self.net(text)

    def configure_optimizers(self):
        return self.optimizer


class Turns(lightning.Callback):
    """Hands over to the other process now and then, and adds up the time of its own turns.

    The clock starts at the first batch, unless `begin` is called earlier.
    """

    def __init__(self, pipe, goes_first):
        self.pipe, self.has_turn, self.steps = pipe, goes_first, 0
        self.seconds, self.began, self.first_cpu = 0.0, None, None

    def begin(self):
        if not self.has_turn:
            self.pipe.recv()
        self.has_turn, self.began = True, time.perf_counter()
        self.first_cpu = self.first_cpu or time.process_time()

    def hand_over(self):
        self.seconds += time.perf_counter() - self.began
        self.has_turn, self.began = False, None
        self.pipe.send(None)

    def on_train_batch_start(self, *args):
        if self.steps and self.steps % STEPS_IN_A_TURN == 0:
            self.hand_over()
        if not self.began:
            self.begin()
        self.steps += 1

    def finish(self):
        """Return the seconds of its turns, and the CPU time of all the process's threads."""
        self.hand_over()
        return self.seconds, time.process_time() - self.first_cpu


def train(turns, steps, *taps, counts_start=True):
    model = Model(steps)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        callbacks=[turns, *taps],
        max_epochs=1,
        accelerator="cpu",
        enable_checkpointing=False,
        **quiet,
    )
    if counts_start:
        turns.begin()
    trainer.fit(model, model.batches)
    return turns.finish()


def record(turns, steps, path, every):
    return train(turns, steps, ActivationTap(path, snapshot_every=every, quiet=True))


def rerun(turns, steps, path, every):
    """Ask for the last step before each snapshot, so that all the others must be trained."""
    options = {"path": f"{path}-rerun", "record": "loss", "quiet": True, "callbacks": [turns]}
    result = open_run(path).rerun(Model(1), range(every - 1, steps, every), **options)
    assert turns.steps == steps and not result.rerun_of["approximate"]
    return turns.finish()


def bytes_of_a_step(path, steps):
    """Measure on disk what every tensor and state of a step takes, late in training."""
    late = range(steps - 3, steps)
    open_run(path).rerun(Model(1), late, path=f"{path}-all", rules=EVERYTHING, quiet=True)
    return bytes_in(Path(f"{path}-all")) / len(late)


def prepare():
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", module="lightning[.]")
    logging.disable(logging.INFO)
    Model(1)  # the first optimizer imports much of torch


def beside_training(pool, function, steps, *arguments):
    """Return the times of a function, and of as many plain training steps, taken in turns."""
    ours, theirs = multiprocessing.Pipe()
    plain = pool.submit(train, Turns(theirs, False), steps, counts_start=function is record)
    return function(Turns(ours, True), steps, *arguments), plain.result()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--every", type=int, default=100, help="updates between two snapshots")
    parser.add_argument("--folder", help="where to write; by default the temporary folder")
    arguments = parser.parse_args()
    steps, every, verdicts = arguments.steps, arguments.every, Verdicts()
    repeated = min(3, steps // every) * every
    prepare()
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
    with pool, TemporaryDirectory(dir=arguments.folder) as folder:
        path = Path(folder, "run")
        recording, plain = beside_training(pool, record, steps, path, every)
        again, plain_again = beside_training(pool, rerun, repeated, path, every)
        size, whole = bytes_in(path), steps * bytes_of_a_step(path, steps)
    print(f"{steps} steps of {1000 * plain[0] / steps:.0f} ms, with a snapshot every {every}")
    print(f"The run takes {size / 1e6:.0f} MB, and every tensor and state {whole / 1e6:,.0f} MB")
    print(f"CPU time of all threads: recording {recording[1] / plain[1]:.3f} times training")
    verdicts.note("Time with snapshots, against none", [recording[0] / plain[0]], 1.05, digits=3)
    verdicts.note("Size of everything, against the run's", [whole / size], at_least=50, digits=0)
    what = f"Time to rerun {repeated} steps from the first, against training them"
    verdicts.note(what, [again[0] / plain_again[0]], 1.2, digits=3)
    return int(verdicts.missed > 0)


if __name__ == "__main__":
    raise SystemExit(main())
