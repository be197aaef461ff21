"""The tools that make the tests cheap don't change what a test sees."""

import itertools
import os
import signal

import pytest

from tests.support.checks import run_python, start_python

ENDINGS = {
    "pass": (0, "True\n"),
    "sys.exit(3)": (3, "True\n"),
    "1 / 0": (1, "True\n"),
    "os.kill(os.getpid(), 2)": (-signal.SIGINT, "True\n"),
    "os.kill(os.getpid(), 9)": (-signal.SIGKILL, ""),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_forked_script_ends_as_a_fresh_one_does(ending):
    code = f"import atexit, os, sys; atexit.register(print, __name__ == '__main__'); {ending}"
    status, printed = ENDINGS[ending]
    assert run_python(code, status=status) == printed
    assert run_python(code, status=status, fresh=True) == printed


def test_a_forked_script_is_our_child_with_our_surroundings(monkeypatch, tmp_path):
    monkeypatch.setenv("COLOR", "red")
    code = """
        import os, sys
        print(os.getppid(), os.getpid(), os.getcwd(), os.environ["COLOR"], sys.argv[1], input())
    """
    with start_python(code, "given", stdin=-1) as script:
        out, _ = script.communicate("typed\n")
    assert out == f"{os.getpid()} {script.pid} {tmp_path} red given typed\n"


def test_a_sweep_leaves_no_stretch_out(sweep, pytestconfig):
    cases = list(itertools.takewhile(lambda n: n < 80, sweep(itertools.count(), 8, always=[5, 6])))
    if pytestconfig.getoption("--full-sweeps"):
        assert cases == list(range(80))
    else:
        assert {5, 6} < set(cases) and len(cases) <= 12
        assert {case // 8 for case in cases} == set(range(10))
