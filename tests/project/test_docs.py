"""The manual against the code."""

import re

import pytest

from scripts import reference, suitespec
from scripts.tools import ROOT
from vllm_tracing import simulator
from vllm_tracing.schema import settings

PAGES = [ROOT / name for name in suitespec.files() if name.endswith(".md")]


@pytest.mark.parametrize("path", reference.PAGES, ids=lambda path: path.name)
def test_generated_pages_are_current(path):
    assert path.read_text("utf-8") == reference.PAGES[path](), "run scripts/reference.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_and_variables_exist(page):
    text = page.read_text("utf-8")
    links = re.findall(r"\]\((?!https?:)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []
    named = set(re.findall(r"\bTRACE_VLLM_[A-Z_]*[A-Z]\b", text))
    unknown = named - {setting.variable for setting in settings.ALL}
    assert [name for name in unknown if not name.startswith(simulator.SWITCH)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_to_headings(page):
    def anchors(target):
        headings = re.findall(r"^#+ (.+)", target.read_text("utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    links = re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)", page.read_text("utf-8"))
    targets = [(page.parent / name if name else page, anchor) for name, anchor in links]
    assert [(path.name, anchor) for path, anchor in targets if anchor not in anchors(path)] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    pages = [page.name for page in PAGES if page.parent.name == "docs"]
    assert [name for name in pages if f"docs/{name}" not in readme] == []
