"""The manual is true: its examples print what it shows, and it names every setting.

A page with Python is followed as a new user would: from top to bottom, in an empty folder. Its
`python` blocks share one namespace, and the `lightning-tap` and `python` commands of its `sh`
blocks are run. A block whose first line is a comment with a file's name, such as `# tap.yaml`, is
saved as that file instead. A `text title="Output"` block must be whole lines of what the block
before it printed, with `...` for any text.
"""

import ast
import re
import shlex
import shutil
import sys
from contextlib import chdir
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple, get_args

import pytest

import lightning_tap
from lightning_tap import cli
from lightning_tap.cli.arguments import parser
from lightning_tap.config.settings import Rule, RunSettings, Window
from lightning_tap.config.values import KindName, ModeName
from tests.support.checks import ROOT, run_python

README, DOCS = ROOT / "README.md", ROOT / "docs"
PAGES = [README, *sorted(DOCS.rglob("*.md"))]
OUTPUT = 'text title="Output"'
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
def demo_folder(tmp_path_factory):
    """What `lightning-tap demo` leaves, made once for all the pages that start with it."""
    with chdir(tmp_path_factory.mktemp("demo")):
        assert cli.main(["demo"]) == 0
        return Path.cwd()


@pytest.fixture
def fresh_accelerate():
    """Accelerate keeps its settings in the process."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


def commands_of(block):
    """Yield the words of each command, and the exit status that its comment gives."""
    for line in block.text.replace("\\\n", "").splitlines() if block.language == "sh" else ():
        status = re.search(r"# exits with (\d+)", line)
        yield shlex.split(line, comments=True), int(status[1]) if status else 0


def run_command(words, status, request):
    match words:
        case ["lightning-tap", "demo"]:
            shutil.copytree(request.getfixturevalue("demo_folder"), ".", dirs_exist_ok=True)
        case ["lightning-tap", "view", *_]:
            pass  # it serves until Ctrl-C
        case ["lightning-tap", *arguments]:
            assert cli.main(arguments) == status, words
        case ["python", script, *arguments] if script.endswith(".py"):
            run_python(Path(script).read_text(encoding="utf-8"), *arguments)


def is_in_output(shown, printed):
    lines = "\n".join(line.rstrip() for line in printed.splitlines())
    pattern = ".*".join(map(re.escape, shown.rstrip("\n").split("...")))
    return bool(re.search(f"^{pattern}$", lines, re.DOTALL | re.MULTILINE))


def test_output_must_match_in_whole_lines():
    assert is_in_output("7 units\n... in all\n", "Epoch 0\r7 units\n64 in all  \n")
    assert not is_in_output("7 units\n", "17 units\n")
    assert not is_in_output("[0, 5]\n", "[0, 5] and more\n")


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_accelerate")
@each([page for page in PAGES if any(block.language == "python" for block in blocks_of(page))])
def test_the_examples_run(page, request, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    namespace = {"__name__": "__main__"}
    for block in blocks_of(page):
        printed = capsys.readouterr().out
        if named := re.match(r"# ([\w-]+\.(yaml|py))\n", block.text):
            Path(named[1]).write_text(block.text, encoding="utf-8")
        elif block.language == OUTPUT:
            assert is_in_output(block.text, printed), printed
        elif block.language == "python":
            try:
                exec(compiled(page, block), namespace)
            except OSError as error:
                if "from_pretrained" not in block.text:
                    raise
                pytest.skip(f"the model can't be had: {error}")
        for words, status in commands_of(block):
            run_command(words, status, request)


@each(PAGES)
def test_no_block_escapes_checking(page):
    assert "```" not in prose_of(page)
    blocks = blocks_of(page)
    for block, following in zip_longest(blocks, blocks[1:]):
        if block.language.startswith("py"):
            assert block.language == "python"
            if "print(" in block.text:
                assert following and following.language == OUTPUT, f"line {block.line}"
        for words, _ in commands_of(block):
            if words[:1] == ["lightning-tap"]:
                parser().parse_args(words[1:])


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each([*PAGES, ROOT / "CHANGELOG.md"])
def test_links_resolve(page):
    prose = re.sub(r"`[^`]*`", "", prose_of(page))
    for link in re.findall(r'(?:\]\(|<img src=")(?!https?:)([^)"]+)', prose):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


def test_the_pages_that_code_configs_and_notebooks_name_exist():
    files = [
        *(ROOT / "lightning_tap").rglob("*.py"),
        *(ROOT / "configs").iterdir(),
        *(ROOT / "notebooks").glob("*.ipynb"),
    ]
    text = "\n".join(file.read_text(encoding="utf-8") for file in files)
    named = set(re.findall(r"\bdocs/([\w/-]+\.md)(?:#([\w-]+))?", text))
    assert named
    for name, anchor in named:
        assert anchor in {"", *anchors_of(DOCS / name)}, name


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
