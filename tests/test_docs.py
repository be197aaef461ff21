"""The manual is true: its examples run, its links resolve, and it names every setting.

A page's `python` blocks run from top to bottom in one namespace, in an empty folder. A block whose
first line is a comment with a file's name, such as `# tap.yaml`, is saved as that file instead.
`python notest` blocks are only compiled. A `text title="Output"` block must be in what the block
before it printed, with `...` for any text.

The README, the tutorial and the recipes are followed as a new user would: nothing is prepared, and
their `lightning-tap` and `python` commands are run too. On the other pages, `model`, `loader` and
the run `demo.zarr` exist.
"""

import ast
import re
import shlex
import shutil
import sys
from contextlib import chdir
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple, get_args

import pytest
import torch
from torch.utils.data import DataLoader

import lightning_tap
from lightning_tap import cli, demo
from lightning_tap.config.settings import Rule, RunSettings, Window
from lightning_tap.config.values import KindName, ModeName
from tests.support.checks import ROOT, run_python

README, DOCS = ROOT / "README.md", ROOT / "docs"
PAGES = [README, *sorted(DOCS.rglob("*.md"))]
SELF_CONTAINED = [README, DOCS / "index.md", DOCS / "tutorial.md", *DOCS.glob("recipes/*.md")]
FENCE = re.compile(r"(?ms)^(?P<indent> *)```(?P<language>[^\n]*)\n(?P<text>.*?)^(?P=indent)```$")


class Block(NamedTuple):
    language: str
    text: str
    line: int


def blocks_of(page):
    text = page.read_text(encoding="utf-8")
    return [
        Block(
            found["language"].strip(),
            re.sub(f"(?m)^{found['indent']}", "", found["text"]),
            text.count("\n", 0, found.start("text")),
        )
        for found in FENCE.finditer(text)
    ]


def prose_of(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def compiled(page, block):
    """Compile a block so that a traceback points at its line in the page."""
    return compile("\n" * block.line + block.text, page, "exec")


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture(scope="module")
def demo_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    torch.set_num_threads(1)
    with chdir(folder):
        demo.train()
    return folder / demo.PATH


def text_loader():
    """64 batches of the demo's text, in order."""
    text = torch.tensor(list("\n".join(topics.values()).encode()))
    return DataLoader(list(text.unfold(0, 65, 64)[: 64 * 16]), batch_size=16)


@pytest.fixture
def fresh_accelerate():
    """Accelerate keeps its settings in the process."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


def run_commands(text):
    for line in text.splitlines():
        program, *arguments = shlex.split(line, comments=True)
        status = re.search(r"# exits with (\d+)", line)
        if program == "lightning-tap":
            assert cli.main(arguments) == (int(status[1]) if status else 0), line
        elif program == "python":
            run_python(Path(arguments[0]).read_text(encoding="utf-8"), *arguments[1:])


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_accelerate")
@each([page for page in PAGES if any(block.language == "python" for block in blocks_of(page))])
def test_the_examples_run(page, request, capsys):
    namespace = {"__name__": "__main__"}
    if page not in SELF_CONTAINED:
        shutil.copytree(request.getfixturevalue("demo_run"), demo.PATH)
        namespace.update(model=demo.ByteModel(), loader=text_loader())
    for block in blocks_of(page):
        printed = capsys.readouterr().out
        if named := re.match(r"# ([\w-]+\.(yaml|py))\n", block.text):
            Path(named[1]).write_text(block.text, encoding="utf-8")
        elif block.language == 'text title="Output"':
            pieces = [re.escape(piece.strip()) for piece in block.text.split("...")]
            assert re.search(".*".join(pieces), printed, re.DOTALL), printed
        elif block.language == "sh" and page in SELF_CONTAINED:
            run_commands(block.text)
        elif block.language == "python":
            try:
                exec(compiled(page, block), namespace)
            except OSError as error:
                if "from_pretrained" not in block.text:
                    raise
                pytest.skip(f"the model can't be had: {error}")


@each(PAGES)
def test_no_python_block_escapes_checking(page):
    assert "```" not in prose_of(page)
    for block in blocks_of(page):
        if block.language.startswith("py"):
            assert block.language in ("python", "python notest")
            compiled(page, block)


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each(PAGES)
def test_links_resolve(page):
    prose = re.sub(r"`[^`]*`", "", prose_of(page))
    for link in re.findall(r'(?:\]\(|<img src=")(?!https?:)([^)"]+)', prose):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


def test_the_index_lists_every_page():
    linked = {DOCS / link for link in re.findall(r"\]\(([^)#]+)", prose_of(DOCS / "index.md"))}
    assert set(PAGES) - linked == {README, DOCS / "index.md"}


def test_the_api_reference_has_every_public_name():
    named = re.findall(r"(?m)^::: lightning_tap\.(\S+)", prose_of(DOCS / "api.md"))
    assert {*lightning_tap.__all__, "huggingface.TapCallback"} - set(named) == set()


def texts_in(node):
    """Yield the strings of some code, without its docstrings. A formatted value becomes `…`."""
    if isinstance(node, ast.JoinedStr):
        yield "".join(part.value if isinstance(part, ast.Constant) else "…" for part in node.values)
    elif isinstance(node, ast.Constant):
        yield str(node.value)
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from texts_in(child)


def test_the_messages_under_troubleshooting_are_in_the_source():
    files = (ROOT / "lightning_tap").rglob("*.py")
    source = "\n".join(text for file in files for text in texts_in(ast.parse(file.read_bytes())))
    messages = re.findall(r"(?m)^\| `([^`]+)` \|", prose_of(DOCS / "troubleshooting.md"))
    assert messages
    assert [message for message in messages if message.strip("… ") not in source] == []


def test_the_settings_page_has_a_row_for_every_key_and_kind():
    rows = re.findall(r"(?m)^\| ([^|]*)\|", prose_of(ROOT / "docs/settings.md"))
    named = set(re.findall(r"`(\w+)`", "".join(rows)))
    keys = {key for model in (Rule, RunSettings, Window) for key in model.model_fields}
    assert keys.union(get_args(KindName), get_args(ModeName)) - named == set()


def test_the_files_that_the_contributors_page_names_exist():
    named = re.findall(r"`([\w./]+(?:\.py|/))`", prose_of(ROOT / "docs/contributing.md"))
    folders = ROOT, ROOT / "lightning_tap", ROOT / "tests"
    assert named
    assert [name for name in named if not any((f / name).exists() for f in folders)] == []
