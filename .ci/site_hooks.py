"""What MkDocs needs to build a site from pages and docstrings that are written as plain text."""

import os
import re
from pathlib import Path
from typing import Any

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
LINK = re.compile(r"(?<=\]\()\.\./[^)#]*")
SHOWN_AS_TEXT = {".json", ".py", ".toml", ".yaml", ".yml"}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the files and folders outside docs/ that the pages link to."""
    for page in files.documentation_pages():
        for link in LINK.findall(page.content_string):
            if target := outside_target(page, link):
                add_to_site(target, files, config)
    return files


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    """Point the links that leave docs/ at what `on_files` added."""

    def redirect(link: re.Match[str]) -> str:
        if target := outside_target(page.file, link[0]):
            return relative_link(site_path(target), page.file.src_uri)
        return link[0]

    return LINK.sub(redirect, markdown)


def outside_target(page: File, link: str) -> Path | None:
    """Return what a link names outside docs/. MkDocs itself reports one that names nothing."""
    target = (DOCS / page.src_uri).parent.joinpath(link).resolve()
    return target if target.exists() and not target.is_relative_to(DOCS) else None


def site_path(target: Path) -> str:
    path = f"repository/{target.relative_to(ROOT).as_posix()}"
    return f"{path}.md" if target.is_dir() or target.suffix in SHOWN_AS_TEXT else path


def relative_link(path: str, page: str) -> str:
    return Path(os.path.relpath(path, Path(page).parent)).as_posix()


def add_to_site(target: Path, files: Files, config: MkDocsConfig) -> None:
    """Add a folder as a list of its files, source code as a page, and the rest as downloads."""
    path = site_path(target)
    if files.get_file_from_path(path):
        return
    title = f"# {target.relative_to(ROOT).as_posix()}\n\n"
    content: str | bytes
    if target.is_dir():
        content = title
        for child in sorted(target.glob("[!._]*")):
            if child.is_file():
                add_to_site(child, files, config)
                content += f"- [{child.name}]({relative_link(site_path(child), path)})\n"
    elif target.suffix in SHOWN_AS_TEXT:
        content = f"{title}````{target.suffix[1:]}\n{target.read_text('utf-8')}````\n"
    else:
        content = target.read_bytes()
    files.append(File.generated(config, path, content=content, inclusion=InclusionLevel.NOT_IN_NAV))


class Docstrings(griffe.Extension):
    """Turns the pages that a docstring names into links."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            text = obj.docstring.value
            obj.docstring.value = re.sub(r"\bdocs/([\w-]+\.md)", r"[\g<0>](\1)", text)
