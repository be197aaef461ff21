"""The package's layers import one way, and its light parts stay light."""

import ast
import re
from graphlib import CycleError, TopologicalSorter

import lightning
import pytest

import lightning_tap
from tests.support.checks import ROOT, run_python

PACKAGE = ROOT / "lightning_tap"
LAYERS = [
    *("__main__", "cli", "demo", "__init__", "huggingface", "run", "viewer", "rerun", "taps"),
    *("capture", "comparison", "analysis", "housekeeping", "replay", "write", "read", "tensors"),
    *("format", "store", "config", "_compat", "errors"),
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
            assert layer in ("rerun", "taps", "demo", "_compat")
    if file != PACKAGE / "write" / "transfer.py":
        assert "torch.cuda." not in file.read_text()
        assert "pin_memory" not in file.read_text()


def import_cycle(folder):
    """Return modules that import each other in a circle, if only for types or inside functions."""
    files = {
        ".".join(file.relative_to(folder.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): file
        for file in folder.rglob("*.py")
    }
    graph = {}
    for module, file in files.items():
        # `from a import b` names the module a.b if there is one, and otherwise a.
        names = {name if name in files else name.rpartition(".")[0] for name in imports_of(file)}
        graph[module] = (names & files.keys()) - {module}
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1]
    return None


def test_no_modules_import_each_other_in_a_circle():
    assert import_cycle(PACKAGE) is None


def test_a_cycle_inside_a_folder_is_seen(tmp_path):
    (folder := tmp_path / "package" / "inner").mkdir(parents=True)
    (folder / "a.py").write_text("from package.inner import b")
    (folder / "b.py").write_text("def late():\n    from package.inner.a import name")
    assert set(import_cycle(folder.parent)) == {"package.inner.a", "package.inner.b"}


@pytest.mark.parametrize("layer", ["analysis", "comparison", "housekeeping", "replay", "cli"])
def test_only_the_public_side_of_reading_is_used(layer):
    private = {
        node.attr
        for file in [*(PACKAGE / "read").glob("*.py"), PACKAGE / "run.py"]
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Attribute) and re.fullmatch("_[a-z].*", node.attr)
    } - {"_replace", "_asdict", "_fields", "_make"}  # which are public on a named tuple
    for file in (PACKAGE / layer).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls"):
                assert node.attr not in private, f"{file}: {ast.unparse(node)}"
        assert not [name for name in imports_of(file) if re.search(r"\.read\..*\._", name)]


def test_reading_loads_neither_torch_nor_lightning():
    code = """
        import sys
        from lightning_tap import Run, Stream, cli, open_run
        print(sorted({"torch", "lightning"} & sys.modules.keys()))
    """
    assert run_python(code, fresh=True) == "[]\n"


@pytest.mark.parametrize("name", lightning_tap.__all__)
def test_each_public_name_is_documented(name):
    public = getattr(lightning_tap, name)
    assert public.__doc__
    for member, value in vars(public).items() if isinstance(public, type) else ():
        is_ours = not member.startswith("_") and not hasattr(lightning.Callback, member)
        if is_ours and hasattr(value, "__get__"):
            assert getattr(value, "__func__", value).__doc__, member
