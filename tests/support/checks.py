"""Comparisons, and running code in another process."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import torch

from tests.support import fork_server

ROOT = Path(__file__).parents[2]
PYTHONPATH = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))


def bits(tensor):
    plain = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    return plain.reshape(-1).view(torch.uint8)


def same_bits(got, expected):
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return False
    return got.numel() == 0 or torch.equal(bits(got), bits(expected))


def assert_same(got, expected, what=""):
    """Assert equal dtype, shape and bits, so that NaNs and signed zeros count too."""
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), what
    assert same_bits(got, expected), f"{what}: {got} != {expected}"


def assert_same_tree(got, expected, what=""):
    if isinstance(expected, torch.Tensor):
        assert_same(got, expected.cpu(), what)
    elif isinstance(expected, dict):
        assert got.keys() == expected.keys(), what
        for key in expected:
            assert_same_tree(got[key], expected[key], f"{what}.{key}")
    elif isinstance(expected, list | tuple):
        assert isinstance(got, list) == isinstance(expected, list), what
        for place, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
            assert_same_tree(ours, theirs, f"{what}.{place}")
    else:
        assert (got, type(got)) == (expected, type(expected)), what


def files_of(folder):
    """Return every file's content, to show that nothing changed."""
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def start_python(code, *arguments, fresh=False, **options):
    """Start a script, which can import `tests.support`, and return its `Popen`.

    Its process is forked from one that has imported torch and Lightning already. Pass `fresh=True`
    for a new interpreter, where a test is about imports or about what is read while importing.
    """
    script = Path(f"script{len(list(Path().glob('script*.py')))}.py")
    script.write_text(textwrap.dedent(code))
    command = [str(script), *map(str, arguments)]
    environment = {**os.environ, "PYTHONPATH": PYTHONPATH, "OMP_NUM_THREADS": "1"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
    if fresh or not fork_server.can_start(options):
        return subprocess.Popen([sys.executable, *command], env=environment, **options)
    return fork_server.start(command, environment, **options)


def run_python(code, *arguments, status=0, fresh=False):
    """Run a script to its end, and return what it printed."""
    with start_python(code, *arguments, fresh=fresh) as process:
        try:
            out, err = process.communicate(timeout=300)
        finally:
            process.kill()
    assert process.returncode == status, err
    return out
