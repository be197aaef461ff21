"""The manual is true: its examples run, its links resolve, and it names every setting.

A page's `python` blocks run from top to bottom in one namespace, in an empty folder where `model`,
`loader` and the run `demo.zarr` exist. A `yaml` block whose first line is a comment with a file's
name, such as `# tap.yaml`, is in the folder as that file. `python notest` blocks are only compiled.
"""

import re
import shutil
from contextlib import chdir
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple, get_args

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_tap import demo
from lightning_tap.config.settings import Rule, RunSettings, Window
from lightning_tap.config.values import KindName, ModeName
from tests.support.checks import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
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


@pytest.mark.slow
@each([page for page in PAGES if any(block.language == "python" for block in blocks_of(page))])
def test_the_examples_run(page, demo_run):
    shutil.copytree(demo_run, demo.PATH)
    namespace = {"__name__": "__main__", "model": demo.ByteModel(), "loader": text_loader()}
    for block in blocks_of(page):
        if block.language == "yaml" and (named := re.match(r"# ([\w-]+\.yaml)\n", block.text)):
            Path(named[1]).write_text(block.text, encoding="utf-8")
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
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", re.sub(r"`[^`]*`", "", prose_of(page))):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


def test_the_readme_lists_every_page():
    listed = re.findall(r"(?m)^\| \[.*?\]\(docs/(.*?)\) \|", prose_of(PAGES[0]))
    assert sorted(listed) == [page.name for page in PAGES[1:]]


def test_the_settings_page_has_a_row_for_every_key_and_kind():
    rows = re.findall(r"(?m)^\| ([^|]*)\|", prose_of(ROOT / "docs/settings.md"))
    named = set(re.findall(r"`(\w+)`", "".join(rows)))
    keys = {key for model in (Rule, RunSettings, Window) for key in model.model_fields}
    assert keys.union(get_args(KindName), get_args(ModeName)) - named == set()


def test_the_files_that_the_contributors_page_names_exist():
    named = re.findall(r"`([\w./]+(?:\.py|/))`", prose_of(ROOT / "docs/contributing.md"))
    folders = ROOT, ROOT / "lightning_tap", ROOT / "tests"
    assert len(named) > 30
    assert [name for name in named if not any((f / name).exists() for f in folders)] == []
