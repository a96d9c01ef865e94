"""Every ```python block of the manual runs, and every link between its pages leads somewhere."""

import logging
import pathlib
import re

import pytest
import tensorflow  # noqa: F401  (so that this process gets its logical CPUs)

ROOT = pathlib.Path(__file__).parents[1]
PAGES = pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)


@PAGES
def test_snippets_run(page, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "tfmulti")  # puts back the level, which a snippet changes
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
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
