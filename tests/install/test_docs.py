"""The manual's links lead somewhere, and its commands are ones that the program takes."""

import re
import shlex
from pathlib import Path

import pytest
import typer
from markdown_it import MarkdownIt

from moeverify.cli import app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "reports" / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
COMMANDS = typer.main.get_command(app).commands


def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def links_of(page):
    inline = [child for token in tokens_of(page) for child in token.children or ()]
    return [target for token in inline if (target := token.attrGet("href") or token.attrGet("src"))]


def anchors_of(page):
    """As GitHub makes them."""
    tokens = tokens_of(page)
    headings = [tokens[at + 1].content for at, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def commands_of(page):
    blocks = [token.content for token in tokens_of(page) if token.info == "sh"]
    lines = [shlex.split(line, comments=True) for block in blocks for line in block.replace("\\\n", "").splitlines()]
    return [words[at + 1 :] for words in lines for at, word in enumerate(words) if Path(word).name == "moeverify"]


def test_every_link_leads_to_a_file_and_a_heading():
    links = [(page, *link.partition("#")[::2]) for page in PAGES for link in links_of(page) if "://" not in link]
    targets = [(page.name, (page.parent / path).resolve() if path else page, anchor) for page, path, anchor in links]
    broken = [
        (page, file.name, anchor)
        for page, file, anchor in targets
        if not file.exists() or (anchor and anchor not in anchors_of(file))
    ]
    assert (len(targets) > len(PAGES), broken) == (True, [])


def test_the_readme_leads_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in links_of(ROOT / "README.md")}
    assert set((ROOT / "docs").rglob("*.md")) <= linked


@pytest.mark.parametrize("words", [words for page in PAGES for words in commands_of(page)], ids=" ".join)
def test_a_documented_command_parses(words):
    name, *arguments = words
    with COMMANDS[name].make_context(name, arguments) as context:
        assert context.args == []


KERNEL_FILES = {
    found[1]: token.content
    for page in PAGES
    for token in tokens_of(page)
    if token.info == "python" and (found := re.match(r"# ((?!test_)\w+\.py)\n", token.content))
}


@pytest.mark.parametrize(
    ("spec", "case"),
    [
        ("mine.py:wgrad", "wgrad:"),
        ("grouped.py:wgrad", "wgrad:"),
        ("my_vllm.py:fp8", "gemm:a_format=fp8.1x128,w_format=fp8.128x128"),
    ],
)
def test_a_documented_kernel_passes(moeverify, spec, case):
    name, wheels = spec.partition(":")[0], ROOT / ".venv" / "shipped"
    if "vllm" in name and not (wheels / "vllm").exists():
        pytest.skip("needs `scripts/shipped vllm`")
    (moeverify.folder / name).write_text(KERNEL_FILES[name])
    done = moeverify("run", "--kernel", spec, "--case", case, PYTHONPATH=str(wheels))
    assert done.returncode == 0, done.stdout
