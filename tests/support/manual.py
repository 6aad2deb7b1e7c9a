"""Reads the manual, so that tests can run its examples."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]

_BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.M | re.S)


def headings(text):
    """Each heading's match, with its hashes and its words. A comment in an example is none."""
    blanked = _BLOCK.sub(lambda block: " " * len(block[0]), text)
    return list(re.finditer(r"^(#+) (.*)", blanked, re.M))


def read(page, under=None):
    """A page, named by its Path or as in "finance/costs"; or just the section with that heading."""
    text = (page if isinstance(page, Path) else ROOT / "docs" / f"{page}.md").read_text()
    if under is None:
        return text
    found = headings(text)
    [start] = (heading for heading in found if heading[2] == under)
    ends = (h.start() for h in found if h.start() > start.start() and len(h[1]) <= len(start[1]))
    return text[start.start() : next(ends, None)]


def blocks(page, language=None, under=None):
    """The examples in that language, or in any. There must be one, or a test would run nothing."""
    found = [code for kind, code in _BLOCK.findall(read(page, under)) if language in (kind, None)]
    assert found, f"{page} has no {language} example"
    return found


def every_block(language):
    """Those of the whole manual, each after its page's name."""
    found = ((page.name, *block) for page in PAGES for block in _BLOCK.findall(read(page)))
    return [(name, code) for name, kind, code in found if kind == language]


def commands(script):
    """The arguments of each line, without the leading `tierline`."""
    lines = script.replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines]
