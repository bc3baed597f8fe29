"""The docs agree with the code."""

import re
from pathlib import Path

import pytest

from docs.generate import regenerate

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


@pytest.mark.parametrize("name", ["settings.md", "architecture.md"])
def test_generated_parts_are_current(name):
    text = (ROOT / "docs" / name).read_text()
    assert "<!-- generated" in text
    assert regenerate(text) == text, "Run `make docs`."


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
            path, _, anchor = target.partition("#")
            file = page.parent / path if path else page
            assert file.exists(), f"{page.name}: {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", file.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
                assert anchor in anchors, f"{page.name}: {target}"


def test_the_architecture_s_map_names_every_file_of_the_core():
    page = (ROOT / "docs/architecture.md").read_text()
    names = {file.name for file in ROOT.glob("src/baton/core/*/*.py")} - {"__init__.py"}
    assert len(names) > 40 and [name for name in names if f"`{name}`" not in page] == []
