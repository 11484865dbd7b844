"""report.html, in a browser."""

import shutil
from dataclasses import replace

import pytest

from moeverify.outcome import Status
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
        page.on("request", lambda request: request.url.partition("#")[0] == address or complaints.append(request.url))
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
    for text in ("since yesterday", "3 failing with no earlier verdict", "1 fixed", "1 slower"):
        expect(page.locator("#changed")).to_contain_text(text)
    cells = {arch: page.locator(f"#matrix td[data-arch={arch}]") for arch in ("sm_90", "gfx950", "gfx942", "gfx1250")}
    expect(cells["sm_90"]).to_have_text(["not checked", "device 40 passed"])
    expect(cells["gfx950"]).to_have_text(["interpreted 3 failed 1 not run 1 passed 1 unsupported", "not checked"])
    expect(cells["gfx942"]).to_have_text(["not checked", "compiled 2 built spills"])
    expect(cells["gfx1250"]).to_have_text(["not checked"] * 2)
    expect(page.locator("#matrix")).to_be_in_viewport(ratio=1)
    cells["gfx950"].locator("a").click()
    expect(page.locator("#results output")).to_have_text("1 to 6 of 6, from 48 in all")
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
    # No menu holds that case, so a chip must.
    page.get_by_role("button", name="case: wgrad:T=3,").click()
    expect(page.locator("#results output")).to_contain_text("of 40,")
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
    expect(page.locator("#results output")).to_have_text("1 to 25 of 2,500, from 5,000 in all")
    page.locator("#results").get_by_role("searchbox").fill("T=5000")
    expect(page.locator("#results .opened code")).to_have_text(results[-1].repro)


def filters_shown(page):
    menus = [menu.input_value() for menu in page.locator("#results select").all()]
    return sorted([*filter(None, menus), *page.locator("#results .chips button").all_text_contents()])


def test_every_filter_that_a_link_sets_can_be_seen_and_removed(visit, make):
    other_formats = [replace(make.result(f"T={n}", "mismatch"), formats="gfx942") for n in (3, 4)]
    page = visit(Report(make.run([make.result("T=1", "mismatch"), make.result("T=2"), *other_formats])))
    page.locator("#matrix .entry", has_text="gfx942 formats").click()
    assert tokens(page) == [3, 4]
    assert filters_shown(page) == ["arch: sm_90", "evidence: device", "formats: gfx942", "kernel: mine", "op: wgrad"]
    while page.locator("#results .chips button").count():
        page.locator("#results .chips button").first.click()
    page.locator("#results").get_by_label("status").select_option("mismatch")
    assert (tokens(page), filters_shown(page)) == ([1, 3, 4], ["mismatch"])


def test_a_reload_a_shared_link_and_the_back_button_show_the_same_rows(visit, make):
    page = visit(Report(make.everything()))
    results, timings = page.locator("#results"), page.locator("#arch-0-timing")
    timings.get_by_role("searchbox").fill("T<4")
    page.locator("#arch-0 .accuracy").get_by_label("size").select_option("T")
    results.get_by_label("evidence").select_option("device")
    results.get_by_role("searchbox").fill("T>2")
    results.get_by_role("button", name="error / bound").click()
    results.get_by_role("button", name="Next").click()
    results.locator("tbody tr").nth(2).click()
    page.locator(".tabs a", has_text="gfx950").click()

    def view():
        controls = [control.input_value() for control in page.locator("select, input").all()]
        shown = page.locator(".panel:visible").get_attribute("id")
        return results.inner_text(), column(page, "case", "#arch-0-timing"), controls, shown

    before, address = view(), page.url
    assert (tokens(page), results.locator(".opened").count()) == (list(range(15, 2, -1)), 1)
    assert (len(before[1]), before[3]) == (3, "arch-1")
    page.goto("about:blank")
    page.goto(address)
    assert view() == before
    page.locator("#matrix .entry", has_text="failed").click()
    assert view() != before
    page.go_back()
    assert view() == before


def test_a_regression_leads_the_page_and_each_row_has_its_earlier_status(visit, make):
    failures = [make.result(f"T={n}", "mismatch") for n in range(1, 8)]
    run = make.run([*failures, make.result("T=9", "error", message="raised")])
    page = visit(with_past(run, {"yesterday": make.run([make.result("T=9"), make.result("T=7", "mismatch")])}))
    tiles = ["1 newly failing", "6 failing with no earlier verdict", "1 still failing"]
    expect(page.locator("#changed .tiles a")).to_have_text(tiles)
    expect(page.locator("#lead")).to_contain_text("raised 1 passed before")
    assert (tokens(page)[0], column(page, "before")) == (9, ["passed", *["not run"] * 6, "mismatch"])


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("layout=contiguous", [1, 3, 19]),
        ("-layout=contiguous", [2]),
        ("gated=false", [3]),
        ("gated=1 -T=1", [2, 19]),
        ("failed", [2, 3]),
        ("-failed", [1, 19]),
        ("status=mismatch", [2]),
        ("status=failed T>=3", [3]),
        ("status=passed|invalid", [1, 19]),
        ('"failed to load"', [19]),
        ("wgrad:T=19,E=4", [19]),
        ("error_bound>1", [2]),
        ("layuot=padded", []),
    ],
)
def test_a_filter_goes_by_fields_and_not_by_the_text_of_the_id(visit, make, text, kept):
    failed = [make.result("T=2,layout=padded", "mismatch", 9), make.result("T=3,gated=0", "error")]
    page = visit(
        Report(make.run([make.result("T=1"), *failed, make.result("T=19", "invalid", message="failed to load")]))
    )
    page.evaluate("text => location.hash = `results?${new URLSearchParams({ text })}`", text)
    expect(page.locator("#results").get_by_role("searchbox")).to_have_value(text)
    assert sorted(tokens(page)) == kept
    assert ("no field layuot" in page.locator("#results output").text_content()) == (not kept)


def test_the_keyboard_follows_a_link_and_opens_a_row(visit, make):
    page = visit(Report(make.everything()))
    page.locator("#matrix .entry", has_text="failed").press("Enter")
    page.keyboard.press("Tab")
    expect(page.locator("#results").get_by_role("searchbox")).to_be_focused()
    row = page.locator("#results tbody tr").first
    row.focus()
    for key, opened in ((" ", 1), (" ", 0), ("Enter", 1)):
        page.keyboard.press(key)
        expect(page.locator("#results .opened")).to_have_count(opened)
        expect(row).to_be_focused()
    page.locator("#lead p a").first.press("Enter")
    expect(page.locator("#group-1 > summary")).to_be_focused()


OVERFLOWING = """selector => [...document.querySelectorAll(selector)].filter((node) => {
    const [own, cell] = [node, node.closest("td")].map((one) => one.getBoundingClientRect());
    return own.right > Math.min(cell.right, innerWidth) + 1;
}).map((node) => node.textContent)"""


@pytest.mark.parametrize("width", [390, 705, 800, 880, 900, 1100])
def test_nothing_overprints_or_is_cut_off_at_any_width(visit, make, width):
    page = visit(Report(make.everything()), width=width)
    failed, passed = (page.locator(f"#results tr[data-status={status}]").first for status in ("mismatch", "passed"))
    failed.click()
    assert page.evaluate(OVERFLOWING, "#matrix td *, #results .opened td *, #results td[data-label=status]") == []
    look = "row => getComputedStyle(row).backgroundColor"
    page.mouse.move(0, 0)
    assert failed.evaluate(look) != passed.evaluate(look)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_a_compiled_cell_leads_to_its_flagged_launches(visit, make):
    page = visit(Report(make.everything()))
    page.locator("#matrix .entry", has_text="spills").click()
    expect(page.locator("#arch-2-launches")).to_be_in_viewport()
    assert (column(page, "spills", "#arch-2-launches"), column(page, "kernel", "#arch-2-launches")) == (["7"], ["mine"])


def test_a_kernel_that_was_not_timed_is_listed_as_untested(visit, make):
    page = visit(Report(make.run([make.result("T=1", time=9), make.result("T=1", kernel="other")])))
    untested = zip(*(column(page, name, "#arch-0-untested") for name in ("kernel", "untested")), strict=True)
    assert [kernel for kernel, what in untested if what == "speed"] == ["other"]


def test_speed_charts_tell_dots_ceilings_and_routings_apart_and_show_the_slowest(visit, make):
    times = {"T=8": 20, "T=8,routing=skewed": 20, "T=64": 90, "T=999,routing=skewed": 30}
    page = visit(Report(make.run([make.result(fields, time=time) for fields, time in times.items()])))
    roofline, curves = (page.locator("figure", has_text=title) for title in ("roofline", "time against"))
    roofline = roofline.first
    x, y = map(int, roofline.locator("svg > path.dots").get_attribute("d")[1:].split("h0")[0].split())
    roofline.locator("svg").hover(position={"x": x, "y": y})
    for routing in ("uniform", "skewed"):
        expect(page.locator("#tip")).to_contain_text(f"T=8,E=4,top_k=2,N=64,K=64,dtype=bf16,routing={routing}")
    lines = [float(line.get_attribute("d").split()[-1]) for line in roofline.locator("path.limit").all()]
    bf16, fp8 = (float(label.get_attribute("y")) for label in roofline.locator("text.limit").all())
    assert fp8 < lines[1] < lines[0] < bf16
    assert curves.locator("option").all_text_contents() == ["routing=uniform", "routing=skewed"]
    curves.get_by_label("shape").select_option("routing=skewed")
    expect(curves.locator("> .note")).to_contain_text("routing=skewed; E=4")
    assert column(page, "time, us", "#arch-0-timing")[0] == "90.0"
    expect(page.locator(".slowest").first).to_contain_text("Furthest from the roofline, at 6%: mine on wgrad:T=64,")
    roofline.locator("svg").click(position={"x": x, "y": y})
    assert column(page, "time, us", "#arch-0-timing") == ["20.0", "20.0"]


def test_many_kernels_and_formats_keep_a_panel_short_and_can_be_told_apart(visit, make):
    pairs = ("dtype=bf16", "dtype=fp16")
    results = [make.result(pair, kernel=f"kernel{n}", on="gfx950 simulated") for n in range(20) for pair in pairs]
    results[-1] = replace(results[-1], status=Status.ERROR)
    page = visit(Report(make.run(results)))
    expect(page.locator("#matrix tbody th").first).to_contain_text("kernel19")
    expect(page.locator("#arch-0 .accuracy").first).to_be_hidden()
    page.locator("#results").get_by_label("operands").select_option("fp16 x fp16")
    assert ["dtype=fp16" in case for case in column(page, "case")] == [True] * 20
