"""Holds the manual to the code, and checks its links."""

import re
import shlex
import tomllib

import click
import pytest

from scripts.lib import reference
from tests.support import manual
from tierline.cli.main import cli


@pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", manual.read(page)):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            titles = [heading[2].lower() for heading in manual.headings(manual.read(linked))]
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


def test_the_readme_lists_every_page():
    readme = manual.ROOT / "README.md"
    for page in set(manual.PAGES) - {readme}:
        assert f"]({page.relative_to(manual.ROOT)})" in manual.read(readme)


def test_the_generated_pages_are_current():
    for page, text in reference.pages().items():
        assert manual.read(page) == text, "run scripts/write-reference"


def test_the_map_has_the_layers_of_the_contracts():
    linter = tomllib.loads((manual.ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    layers = {c["containers"][0]: c["layers"] for c in linter["contracts"] if "containers" in c}
    assert set(layers) == set(linter["root_packages"])
    for package, wanted in layers.items():
        cells = re.findall(r"^\| (`.*?) \|", manual.read("architecture", f"`{package}`"), re.M)
        assert [" | ".join(re.findall(r"`(\w+)`", cell)) for cell in cells] == wanted


def test_every_command_and_flag_that_is_named_exists():
    lines = [line for _, script in manual.every_block("sh") for line in script.splitlines()]
    lines += [code for page in manual.PAGES for code in re.findall(r"`(.*?)`", manual.read(page))]
    for line in (line for line in lines if re.match(r"tierline [a-z]", line)):
        command, words = cli, shlex.split(line.rstrip("\\"), comments=True)[1:]
        while isinstance(command, click.Group) and words and words[0].islower():
            command = command.commands[words.pop(0)]
        flags = {"--help", *(flag for parameter in command.params for flag in parameter.opts)}
        assert {word for word in words if word.startswith("--")} <= flags, line
