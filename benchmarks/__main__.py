"""The entry point of all benchmarks: `python benchmarks` lists them, and a name runs one."""

import ast
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SCRIPTS = {file.stem: file for file in sorted(Path(__file__).parent.glob("[a-z]*.py"))}


def listing():
    lines = ["usage: python benchmarks NAME [--help | OPTIONS]", ""]
    for name, file in SCRIPTS.items():
        summary = ast.get_docstring(ast.parse(file.read_text(encoding="utf-8"))).splitlines()[0]
        lines.append(f"  {name:<12} {summary}")
    return "\n".join(lines)


def main(name="--help", *options):
    if name in SCRIPTS:  # in a process of its own, since some start more from their own file
        # With the checkout on the path, the package need not be installed.
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        command = [sys.executable, SCRIPTS[name], *options]
        return subprocess.call(command, env={**os.environ, "PYTHONPATH": path})
    is_unknown = name not in ("-h", "--help")
    print(f"There is no benchmark {name!r}.\n{listing()}" if is_unknown else listing())
    return 2 if is_unknown else 0


if __name__ == "__main__":
    raise SystemExit(main(*sys.argv[1:]))
