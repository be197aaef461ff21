"""Starting a script without the seconds that it takes to import torch and Lightning.

A server imports them once, and forks for each script. The script's process then becomes a child of
the test's process. So it is signalled, killed and waited for like any other, and it ends as Python
always does, with its exit handlers. The server never imports lightning_tap.
"""

import atexit
import ctypes
import gc
import importlib
import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import torch

PRELOADED = (
    *("lightning", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor"),
    *("pandas", "pydantic.main", "pytest", "tensordict", "zarr"),
)
PR_SET_CHILD_SUBREAPER = 36
# Popen makes the pipes for this small program, which passes them on to the server and ends.
COURIER = "import socket, sys; socket.send_fds(socket.socket(fileno={}), [b'.'], [0, 1, 2])"


def can_start(options):
    """Say whether a script with these options of `Popen` can be forked. CUDA doesn't allow it."""
    only_pipes = options.keys() <= {"stdin", "stdout", "stderr", "text"}
    return only_pipes and sys.platform == "linux" and not torch.cuda.is_available()


def start(command, environment, **options):
    """Return the `Popen` of a script with its arguments, which runs in the current folder."""
    server = _connection(environment["PYTHONPATH"])
    courier = [sys.executable, "-I", "-S", "-c", COURIER.format(server.fileno())]
    process = subprocess.Popen(courier, pass_fds=[server.fileno()], **options)
    assert os.waitpid(process.pid, 0)[1] == 0
    with _adopting_orphans(), server.makefile() as answers:
        server.sendall(json.dumps([command, environment, str(Path.cwd())]).encode() + b"\n")
        process.pid, process.args = int(answers.readline()), command
    return process


@cache
def _connection(python_path):
    ours, theirs = socket.socketpair()
    with theirs:
        server = subprocess.Popen(
            [sys.executable, "-c", f"__import__({__name__!r}, fromlist=['serve']).serve()"],
            stdin=theirs,
            stdout=subprocess.PIPE,  # so that sys.stdout is made for a pipe, as a script's is
            stderr=subprocess.PIPE,
            cwd=Path(__file__).parent,
            env={**os.environ, "PYTHONPATH": python_path, "OMP_NUM_THREADS": "1"}
            | {"PYTHONSAFEPATH": "1"},
        )
    atexit.register(lambda: (server.kill(), server.wait()))
    assert ours.recv(1), server.stderr.read().decode()
    return ours


@contextmanager
def _adopting_orphans():
    prctl = ctypes.CDLL(None).prctl
    assert prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    try:
        yield
    finally:
        prctl(PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def serve():
    """Fork for each request on the standard input, which is a socket."""
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()  # or each script would copy all of this memory when it collects garbage
    client = socket.socket(fileno=os.dup(0))
    client.sendall(b".")  # ready
    while pipes := socket.recv_fds(client, 1, 3)[1]:
        with client.makefile() as requests:
            request = json.loads(requests.readline())
        # The process in the middle ends at once, which leaves the script's to be adopted.
        if not (middle := os.fork()):
            middle = os.getpid()
            if not (script := os.fork()):
                client.close()
                while os.getppid() == middle:
                    time.sleep(0.001)
                return _run(pipes, *request)
            client.sendall(b"%d" % script)
            os._exit(0)
        os.waitpid(middle, 0)
        for pipe in pipes:
            os.close(pipe)
        client.sendall(b"\n")


def _run(pipes, command, environment, folder):
    """Make this process what `python script.py` would have started, and run the script."""
    for number, pipe in enumerate(pipes):
        os.dup2(pipe, number)
        os.close(pipe)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    torch.default_generator.seed()
    np.random.seed()
    script, main = Path(command[0]).absolute(), sys.modules["__main__"]
    sys.argv[:], main.__file__ = command, str(script)
    sys.path.insert(0, str(script.parent))
    exec(compile(script.read_bytes(), script, "exec"), vars(main))
