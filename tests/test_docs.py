"""Every ```python block of the manual runs, and its links and paths lead somewhere."""

import logging
import pathlib
import re

import pytest
import tensorflow  # noqa: F401  (so that this process gets its logical CPUs)

ROOT = pathlib.Path(__file__).parents[1]
README = ROOT / "README.md"
MANUAL = [ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = pytest.mark.parametrize("page", [README, *MANUAL], ids=lambda page: page.name)


def prose(page):
    """The page without its blocks of code."""
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(encoding="utf-8"), flags=re.S | re.M)


def anchors(page):
    """The names that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def links(page):
    """The file and the anchor of each link within the repository."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / name).resolve() if name else page, anchor) for name, anchor in found]


@PAGES
def test_snippets_run(page, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "tfmulti")  # puts back the level, if a snippet changes it
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TFMULTI_DEVICES", "cpu")
    monkeypatch.setenv("TFMULTI_VIRTUAL_DEVICES", "2")
    text = page.read_text(encoding="utf-8")
    assert text.count("```") % 2 == 0
    names = {"__name__": "manual"}
    for block in re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        lines_before = "\n" * text.count("\n", 0, block.start(1))
        exec(compile(lines_before + block[1], str(page), "exec"), names)


@PAGES
def test_links_lead_somewhere(page):
    broken = [
        f"{target.name}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchors(target).count(anchor) != 1)
    ]
    assert broken == []


@PAGES
def test_paths_of_the_source_exist(page):
    folders = "|".join(path.name for path in (ROOT / "tfmulti").iterdir() if path.is_dir())
    paths = re.findall(rf"`((?:{folders}|tfmulti|tests)/[\w/.]*)`", prose(page))
    roots = (ROOT, ROOT / "tfmulti")
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == []


def test_the_readme_links_every_page():
    assert {page.resolve() for page in MANUAL} <= {target for target, _ in links(README)}
