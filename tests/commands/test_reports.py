from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from moeverify.errors import UsageError
from moeverify.outcome import Accuracy, Status
from moeverify.records.folder import RunFolder, load_run
from moeverify.records.kernel_info import KernelInfo
from moeverify.records.machine import Machine
from moeverify.records.result import Result
from moeverify.records.run import Run
from moeverify.records.timing import Timing
from moeverify.reports.html import html
from moeverify.reports.junit import junit
from moeverify.reports.markdown import markdown
from moeverify.reports.terminal import closing_lines

HOSTILE = "<script>x</script> | [a](http://b) ``` \x1b[2J\x00\n# title"


def result(tokens, status, **more):
    return Result(f"wgrad:T={tokens}", "wgrad", HOSTILE, "sm_90", "gfx942", "device", status, HOSTILE, **more)


@pytest.fixture
def run():
    results = [
        result(1, Status.PASSED, accuracy=Accuracy(9, 0, 0.5, 0.25, 0.125, 1e-3), timing=Timing(10, 10**9, "b", 25)),
        result(2, Status.MISMATCH, repro=HOSTILE),
        result(3, Status.UNSUPPORTED, notes=[HOSTILE]),
    ]
    planned = [f"wgrad:T={tokens}" for tokens in (1, 2, 3, 4)]
    machine = Machine("host", 2, 1, [], {"torch": "2"})
    return Run(HOSTILE, "now", None, machine, {"wgrad": KernelInfo(HOSTILE)}, planned, [HOSTILE], results=results)


def tags_of(page):
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append(tag)
    parser.feed(page)
    return tags


def test_users_text_stays_text(run):
    rendered = MarkdownIt().enable("table").render(markdown(run))
    assert not {"script", "a"} & set(tags_of(rendered))
    assert "<script>x" not in html(run)
    for page in (html(run), rendered):
        assert tags_of(page).count("h1") == 1
        assert "&lt;script&gt;" in page
    assert "<script>" in ElementTree.fromstring(junit(run)).find(".//failure").get("message")
    assert not {"\x1b", "\x00"} & set("".join([*closing_lines(run), html(run), markdown(run)]))


def test_the_report_labels_its_figures(run):
    text = markdown(run).replace("\\", "")
    assert text.startswith("# moeverify: FAILED: 1 passed, 1 mismatch, 1 unsupported, 1 not run\n")
    assert "## sm_90, device, with the formats of gfx942" in text
    assert " | normal | 1 | 0.5 | 0.25 | 0.125 | 0.001 |" in text
    assert "| 10.0 | - | 100.0 | - | - | 25.0 | 2.50 | eager |" in text


def test_a_folder_gives_its_run_back_and_has_one_writer(run, tmp_path):
    folder = RunFolder(tmp_path)
    folder.save(run)
    with pytest.raises(UsageError, match="another run is writing"):
        RunFolder(tmp_path)
    folder.close()
    assert load_run(tmp_path) == run


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("run.json", '"format_version": 1', '"format_version": 2', "format version 2"),
        ("run.json", '"planned"', '"plan', "run.json is damaged"),
        ("results.jsonl", '"mismatch"', '"other"', "line 2, is damaged"),
    ],
)
def test_a_damaged_or_newer_folder_is_refused(run, tmp_path, name, old, new, cause):
    RunFolder(tmp_path).save(run)
    (tmp_path / name).write_text((tmp_path / name).read_text().replace(old, new))
    with pytest.raises(UsageError, match=cause):
        load_run(tmp_path)
