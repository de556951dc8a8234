"""Lists and parses the pages of the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
MANUAL_PAGES = [ROOT / "README.md", ROOT / "mltgan/serialization/birds.md", *sorted(ROOT.glob("docs/*.md"))]
ALL_PAGES = [*MANUAL_PAGES, ROOT / "CHANGELOG.md", ROOT / "datasets/README.md", ROOT / "output/README.md"]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def get_page_id(page):
    return str(page.relative_to(ROOT))


def read_code_blocks(page):
    """Return the (language, code) of each fenced block."""
    return CODE_BLOCK.findall(page.read_text("utf-8"))


def read_inline_code(page):
    return re.findall(r"`([^`]+)`", CODE_BLOCK.sub("", page.read_text("utf-8")))


def read_table_rows(page_name, heading):
    """Return the cells of each table row between `heading` and the next heading, without headers."""
    text = (ROOT / page_name).read_text("utf-8")
    section = re.split(r"\n#+ ", text.split(f"# {heading}\n")[1])[0]
    table_bodies = re.findall(r"^\|-[-|]*\n((?:\|.*\n)+)", section, re.MULTILINE)
    rows = [line.strip("| ").split(" | ") for line in "".join(table_bodies).splitlines()]
    assert rows
    return rows
