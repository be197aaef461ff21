"""The package's layers import one way, and its light parts stay light."""

import ast

import lightning
import pytest

import lightning_tap
from tests.support.checks import ROOT, run_python

PACKAGE = ROOT / "lightning_tap"
LAYERS = [
    *(
        "__main__",
        "cli",
        "demo",
        "__init__",
        "callback",
        "capture",
        "write",
        "tensors",
        "sink",
        "replay",
        "read",
    ),
    *("transfer", "format", "store", "config", "bars", "cleanup", "errors"),
]


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("file", sorted(PACKAGE.rglob("*.py")), ids=lambda file: file.name)
def test_imports_point_down(file):
    layer = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
    for name in imports_of(file):
        package, _, inner = name.partition(".")
        if package == "lightning_tap":
            other = inner.partition(".")[0]
            assert LAYERS.index(other if other in LAYERS else "__init__") >= LAYERS.index(layer)
        if package in ("lightning", "pytorch_lightning"):
            assert layer in ("callback", "demo")
    if layer != "transfer":
        assert "torch.cuda." not in file.read_text()
        assert "pin_memory" not in file.read_text()


def test_reading_loads_neither_torch_nor_lightning():
    code = """
        import sys
        from lightning_tap import Run, Stream, cli, open_run
        print(sorted({"torch", "lightning"} & sys.modules.keys()))
    """
    assert run_python(code) == "[]\n"


@pytest.mark.parametrize("name", lightning_tap.__all__)
def test_each_public_name_is_documented(name):
    public = getattr(lightning_tap, name)
    assert public.__doc__
    for member, value in vars(public).items() if isinstance(public, type) else ():
        is_ours = not member.startswith("_") and not hasattr(lightning.Callback, member)
        if is_ours and hasattr(value, "__get__"):
            assert getattr(value, "__func__", value).__doc__, member
