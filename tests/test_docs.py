"""The manual's links and source paths lead somewhere, and its Python runs, each page from top to bottom.

A block that needs the reader's files is marked `py`, and does not run.
"""

import re
import sys
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
SOURCE_PATH = re.compile(r"(?:(?<=`)|(?:[\w.]+/)+)\w+\.(?:py|c|h)\b")  # with a folder, or at the start of a code span
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = [page for page in MANUAL if BLOCK.search(page.read_text("utf-8"))]


def test_the_source_paths_exist():
    named = [(page, path) for page in MANUAL for path in SOURCE_PATH.findall(page.read_text("utf-8"))]
    bases = [ROOT, ROOT / "docs", ROOT / "docs/guides", ROOT / "fei", ROOT / "fei/backend/cpu"]
    missing = [f"{page.name}: {path}" for page, path in named if not any((base / path).is_file() for base in bases)]
    assert named
    assert not missing


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def links(page):
    """The file and the anchor of each link that stays in the repository."""
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        yield (page.parent / path if path else page).resolve(), anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_links_lead_somewhere():
    found = [(page, file, anchor) for page in MANUAL for file, anchor in links(page)]
    broken = [
        f"{page.name}: {file.name}#{anchor}"
        for page, file, anchor in found
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert found
    assert not broken


def test_the_readme_lists_every_page():
    assert {page.resolve() for page in MANUAL[1:]} <= {file for file, _ in links(MANUAL[0])}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    module = types.ModuleType(f"manual_{page.stem}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for block in BLOCK.findall(page.read_text()):
        exec(compile(block, str(page), "exec"), vars(module))
