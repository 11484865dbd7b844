"""report.html, in a browser."""

import shutil

import pytest

from moeverify.reports.files import write_report
from moeverify.reports.loading import with_past
from moeverify.reports.report import Report
from moeverify.reports.text import printable

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not program:
        pytest.skip("needs Chromium on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser, make):
    """Whatever a test does, the page must log nothing and fetch nothing."""
    complaints, contexts = [], []

    def visit(report, width=1400, **options):
        address = write_report(make.stored(report.run), report).as_uri()
        permissions = ["clipboard-read", "clipboard-write"]
        contexts.append(
            browser.new_context(viewport={"width": width, "height": 900}, permissions=permissions, **options)
        )
        page = contexts[-1].new_page()
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", complaints.append)
        page.on("request", lambda request: request.url == address or complaints.append(request.url))
        page.goto(address)
        return page

    yield visit
    for context in contexts:
        context.close()
    assert complaints == []


def column(page, name, table="#results"):
    names = page.locator(f"{table} th").all_text_contents()
    return page.locator(f"{table} tbody tr:not(.opened) td:nth-child({names.index(name) + 1})").all_text_contents()


def tokens(page):
    return [int(case.partition("T=")[2].partition(",")[0]) for case in column(page, "case")]


def test_the_first_screen_tells_the_verdict_the_change_and_each_cells_evidence(visit, make):
    earlier = make.run([make.result("T=1", "mismatch"), make.result("T=2", time=6)])
    page = visit(with_past(make.everything(), {"yesterday": earlier}))
    expect(page.locator("h1")).to_contain_text("FAILED: 41 passed, 2 mismatch, 1 error, 1 unsupported")
    for text in ("since yesterday", "3 newly failing", "1 fixed", "1 slower"):
        expect(page.locator("#changed")).to_contain_text(text)
    cells = {arch: page.locator(f"#matrix td[data-arch={arch}]") for arch in ("sm_90", "gfx950", "gfx942", "gfx1250")}
    expect(cells["sm_90"]).to_have_text(["not checked", "device 40 passed"])
    expect(cells["gfx950"]).to_have_text(["interpreted 3 failed 1 not run 1 passed 1 unsupported", "not checked"])
    expect(cells["gfx942"]).to_have_text(["not checked", "compiled 2 built spills"])
    expect(cells["gfx1250"]).to_have_text(["not checked"] * 2)
    expect(page.locator("#matrix")).to_be_in_viewport(ratio=1)
    cells["gfx950"].locator("a").click()
    expect(page.locator("#results output")).to_have_text("1 to 6 of 6")
    assert sorted(tokens(page)) == [7, 8, 9, 10, 11, 12]


def test_tables_sort_filter_and_turn_their_pages(visit, make):
    page = visit(Report(make.everything()))
    results = page.locator("#results")
    results.get_by_role("button", name="error / bound").click()
    assert column(page, "error / bound")[:4] == ["1e+03", "1e+03", "0.5", "0.4"]
    results.get_by_role("button", name="error / bound").click()
    assert column(page, "error / bound")[:2] == ["0.01", "0.02"]
    results.get_by_label("evidence").select_option("device")
    results.get_by_role("button", name="case", exact=True).click()
    assert tokens(page) == list(range(1, 26))
    results.get_by_role("button", name="Next").click()
    assert tokens(page) == list(range(26, 41))
    results.get_by_role("searchbox").fill("t=1")
    assert tokens(page) == [1]
    results.get_by_role("button", name="Clear").click()
    results.get_by_role("searchbox").fill("interpreted -mismatch -top_k=2")
    assert tokens(page) == [7, 12]
    results.get_by_role("searchbox").fill("nowhere")
    expect(results.locator("output")).to_have_text("No row matches")


def test_a_command_is_copied_with_or_without_the_clipboard_interface(visit, make):
    run = make.everything()
    page = visit(Report(run))
    smallest = next(result for result in run.failures if "T=10," in result.case)
    page.locator("#lead").get_by_role("button", name="Copy").click()
    expect(page.locator("#lead button")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == smallest.repro
    page.evaluate("navigator.clipboard.writeText = undefined")
    page.locator("#group-1 .copy").nth(1).click()
    assert page.evaluate("navigator.clipboard.readText()") == smallest.repro.replace(" repro ", " shrink ")


def test_hostile_text_stays_text_even_with_no_security_policy(visit, make):
    run = make.everything()
    page = visit(with_past(run, {make.hostile: run}), width=390, bypass_csp=True)
    text = printable(make.hostile)
    for tab in page.locator(".tabs a").all():
        tab.click()
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    page.locator("#results").get_by_label("status").select_option("error")
    assert column(page, "kernel") == [text]
    assert page.locator("#results .opened code").text_content() == text
    assert page.locator("#group-2 pre").text_content() == text
    assert page.locator("#matrix tbody small").first.text_content() == text
    assert page.locator("img").count() == 0
    assert page.evaluate("window.hacked") is None


def test_charts_plot_each_case_and_lead_to_its_result(visit, make):
    run = make.everything()
    page = visit(with_past(run, {"yesterday": run}))
    charts = {
        "wgrad: mine": ["realistic data", "limit"],
        "roofline": ["mine", "PyTorch", "bf16 ceiling", "FP8 ceiling"],
        "time against tokens": ["mine", "PyTorch", "roofline"],
        "geometric mean": ["mine", "01-01"],
    }
    for title, names in charts.items():
        chart = page.locator("#arch-0 figure", has=page.locator("figcaption", has_text=title))
        for name in names:
            expect(chart).to_contain_text(name)
    chart = page.locator("#arch-0 .accuracy")
    chart.get_by_label("size").select_option("T")
    path = chart.locator("path.dots").get_attribute("d")
    dots = [tuple(map(int, dot.split())) for dot in path.removeprefix("M").removesuffix("h0").split("h0M")]
    assert len(dots) == 40
    assert (dots, [y for _, y in dots]) == (sorted(dots), sorted((y for _, y in dots), reverse=True))
    chart.locator("svg").hover(position={"x": dots[2][0], "y": dots[2][1]})
    expect(page.locator("#tip")).to_contain_text("0.03 wgrad:T=3,")
    chart.locator("svg").click(position={"x": dots[2][0], "y": dots[2][1]})
    assert (tokens(page), column(page, "evidence")) == ([3], ["device"])
    page.locator(".tabs a", has_text="gfx950").click()
    expect(page.locator("#arch-0")).to_be_hidden()
    expect(page.locator("#arch-1 .accuracy")).to_contain_text("failed")


def test_without_scripts_the_page_still_tells_what_failed(visit, make):
    page = visit(Report(make.everything()), java_script_enabled=False)
    for selector in ("#matrix", "#group-1 svg", "#arch-0", "#arch-2 table >> nth=0", "#results table"):
        expect(page.locator(selector)).to_be_visible()
    assert column(page, "status")[:3] == ["mismatch", "mismatch", "error"]


def test_the_document_does_not_grow_with_the_results(visit, make):
    results = [make.result(f"T={n}", "passed" if n % 2 else "mismatch", share=n / 2500) for n in range(1, 5001)]
    page = visit(Report(make.run(results)))
    expect(page.locator("#arch-0 path.dots")).to_have_count(2)
    assert page.locator("*").count() < 2000
    page.get_by_text("Show all 2500 in the table").click()
    expect(page.locator("#results output")).to_have_text("1 to 25 of 2,500")
    page.locator("#results").get_by_role("searchbox").fill("T=5000")
    expect(page.locator("#results .opened code")).to_have_text(results[-1].repro)
