"""`systrace report --html`, in the Chromium that is on PATH."""

import os
import re
import shutil
from pathlib import Path

import pytest
from harness import samples, systrace
from harness.reports import HOSTILE_NAMES, report, write_profile
from playwright.sync_api import expect, sync_playwright
from systrace import open as open_trace

H100 = samples.FIXTURES / "h100-torch.json.gz"
PARTS = ["Overview", "Timeline", "Operators", "Kernels", "Memory", "Ranks"]


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "install Chromium: apt-get install chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])


def write_page(trace, folder):
    systrace.output("report", trace, "--html", folder / "report.html")
    return folder / "report.html"


@pytest.fixture(scope="module")
def h100_page(tmp_path_factory):
    return write_page(H100, tmp_path_factory.mktemp("page"))


@pytest.fixture
def visit(browser):
    """Opens a page, which must then log nothing and ask for nothing but itself."""
    contexts, complaints = [], []

    def open_page(path, part="", **options):
        contexts.append(browser.new_context(offline=True, **options))
        page, address = contexts[-1].new_page(), path.as_uri()
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", complaints.append)
        page.on("request", lambda it: it.url == address or complaints.append(it.url))
        page.goto(address + part)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert complaints == []


def shown_parts(page):
    return [part for part in PARTS if page.locator(f"#{part.lower()}").is_visible()]


def table(page, title):
    return page.get_by_role("table", name=title, exact=True)


def names(table):
    return table.locator("tbody tr:visible td:first-child").all_text_contents()


def timeline(page):
    return page.locator(".timeline").first


def selected(page):
    """What the first timeline says of its selected bar."""
    facts = timeline(page).locator("dl > *").all_text_contents()
    return dict(zip(facts[::2], facts[1::2], strict=True))


def test_it_opens_on_the_verdict_and_each_tab_has_a_chart_and_a_table(visit, h100_page):
    page = visit(h100_page)
    expect(page.locator("h2").first).to_have_text(report(H100)["verdict"]["headline"])
    for part in PARTS:
        link = page.get_by_role("link", name=part)
        link.click()
        expect(link).to_have_attribute("aria-current", "page")
        assert shown_parts(page) == [part]
        assert page.get_by_role("img").count() > 0 < page.get_by_role("table").count()
    page.go_back()
    expect(page.locator("#memory")).to_be_visible()


def test_columns_sort_by_value_from_the_keyboard(visit, h100_page):
    operators = report(H100)["operators"]["rows"]
    time = {op["name"]: op["total_host_ns"] for op in operators}
    assert len(time) == len(operators) and min(time.values()) < 1e5 < 1e6 < max(time.values())
    rows = table(visit(h100_page, "#operators"), "Operators")
    for descending in (True, False):
        rows.get_by_role("button", name="Host total").press("Enter")
        assert [time[name] for name in names(rows)] == sorted(time.values(), reverse=descending)

    known = {op["name"] for op in operators if op["flops_per_s"]}
    assert 0 < len(known) < len(operators)
    for order in ("descending", "ascending"):
        rows.get_by_role("button", name="FLOP/s").click()
        expect(rows.locator("[aria-sort]")).to_have_attribute("aria-sort", order)
        assert set(names(rows)[: len(known)]) == known


def test_a_filter_searches_whole_kernel_names(visit, h100_page):
    kernels = [kernel["name"] for kernel in report(H100)["kernels"]["rows"]]
    matching = sum("at::native" in name for name in kernels)
    assert 0 < matching < len(kernels)
    page = visit(h100_page, "#kernels")
    page.get_by_label("Filter Kernels").fill("AT::native")
    assert len(names(table(page, "Kernels"))) == matching
    expect(page.get_by_role("status").first).to_have_text(f"{matching} of {len(kernels)} rows")
    page.get_by_label("Filter Kernels").fill("")
    assert len(names(table(page, "Kernels"))) == len(kernels)


def test_a_click_on_a_kernel_leads_to_its_operator_and_line(visit, attached_gpu_capture, tmp_path):
    trace, _ = attached_gpu_capture
    page = visit(write_page(trace.path, tmp_path), "#timeline")
    step = re.search(r"step (\d+),", timeline(page).get_attribute("aria-label"))[1]
    [kernel] = trace.sql(f"""
        SELECT k.stream, k.op_name, source_line, layer,
               (k.start_ns + k.dur_ns / 2.0 - p.start_ns) / p.dur_ns AS place
        FROM kernels k JOIN kernel_sources USING (id), (
          SELECT min(start_ns) AS start_ns, sum(dur_ns) AS dur_ns
          FROM critical_path WHERE step = {step}) p
        WHERE k.step = {step} AND k.op_name = 'aten::addmm' ORDER BY k.start_ns LIMIT 1""")
    lane = timeline(page).get_by_role("img", name=f"GPU 0 stream {kernel['stream']}")
    lane.click(position={"x": kernel["place"] * lane.bounding_box()["width"], "y": 8})
    facts = selected(page)
    assert (facts["Operator"], facts["Line"]) == ("aten::addmm Go to it", kernel["source_line"])
    assert facts["Layer"].endswith(kernel["layer"])

    shown = timeline(page).get_by_label("Shown")
    whole = shown.text_content()
    page.get_by_role("button", name="Go to it").click()
    assert selected(page)["Name"] == "aten::addmm"
    expect(shown).not_to_have_text(whole)
    timeline(page).get_by_role("button", name="Whole step").click()
    expect(shown).to_have_text(whole)


def test_a_gap_has_the_colour_of_its_cause_and_zooms(visit, tmp_path):
    profile = write_profile(tmp_path / "slow.json", ["mm"], loader_us=900)
    page = visit(write_page(profile, tmp_path), "#timeline")
    shown = timeline(page).get_by_label("Shown")
    expect(shown).to_have_text("0 to 1 ms")
    key = timeline(page).locator(".legend .cause-dataloader")
    middle = (
        "it => it.getContext('2d').getImageData(it.width / 2, 1, 1, 1).data.slice(0, 3).join(', ')"
    )
    for name in ("GPU 0 idle", "Critical path"):
        lane = timeline(page).get_by_role("img", name=name)
        assert f"rgb({lane.evaluate(middle)})" == key.evaluate("it => getComputedStyle(it).fill")
    timeline(page).get_by_role("button", name="Zoom in").click()
    expect(shown).to_have_text("250 µs to 750 µs")
    box = lane.bounding_box()
    page.mouse.move(box["x"] + 5, box["y"] + 5)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] - 5, box["y"] + 5)
    page.mouse.up()
    expect(shown).to_have_text("0 to 500 µs")


def test_a_huge_step_with_many_names_stays_under_five_megabytes(visit, tmp_path):
    names = [f'k{number}<"{"x" * 200}">' for number in range(12_000)]
    path = write_page(write_profile(tmp_path / "huge.json", names, shrinks=False), tmp_path)
    assert path.stat().st_size < 5e6
    expect(visit(path, "#timeline").get_by_text("are joined with").first).to_be_visible()


def test_the_roofline_has_a_dot_for_each_operator_with_flops(visit, h100_page):
    rows = report(H100)["roofline"]["operators"]["rows"]
    page = visit(h100_page, "#operators")
    assert page.evaluate("scrollY") == 0
    dots = page.get_by_role("img", name="Roofline").locator("circle")
    assert dots.count() == sum(bool(it["flops"] and it["bytes"]) for it in rows) > 0
    fastest = max(rows, key=lambda it: it["flops_per_s"] or 0)
    top = min(dots.all(), key=lambda it: float(it.get_attribute("cy").rstrip("%")))
    assert top.text_content().startswith(fastest["name"])


def test_names_stay_text(visit, tmp_path):
    profile = write_profile(tmp_path / "<img src=x>.json", HOSTILE_NAMES)
    # Without the policy, so that escaping alone is tested.
    page = visit(write_page(profile, tmp_path), "#operators", bypass_csp=True)
    rows = table(page, "Operators")
    rows.get_by_role("button", name="Device self").click()
    assert names(rows)[:6] == [*HOSTILE_NAMES[:5], r"\u{1b}[2J\u{9b}31m\u{202e}evil\nline"]
    expect(page.locator("h1")).to_contain_text("<img src=x>.json")
    page.get_by_role("link", name="Timeline").click()
    lane = timeline(page).get_by_role("img", name="GPU 0 stream 7")
    for name in HOSTILE_NAMES[:5]:
        lane.press("ArrowRight")
        assert selected(page)["Name"] == name
    assert page.locator("script").count() == 1
    assert page.locator("img, [onerror], [onmouseover]").count() == 0
    assert page.evaluate("window.hacked") is None


def test_the_policy_stops_a_script_that_got_in(browser, h100_page, tmp_path):
    tampered = tmp_path / "tampered.html"
    script = "<script>window.hacked = 1</script>"
    tampered.write_text(h100_page.read_text().replace("<main>", f"<main>{script}"))
    with browser.new_page() as page:
        page.goto(tampered.as_uri())
        assert page.locator("script").count() == 2
        assert page.evaluate("window.hacked") is None


def test_it_follows_the_colour_scheme_fits_a_phone_and_needs_no_script(visit, h100_page):
    def brightness(page):
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(colour.removeprefix("rgb(").split(",")[0])

    phone = {"width": 390, "height": 800}
    page = visit(h100_page, color_scheme="dark", viewport=phone)
    assert brightness(page) < 50
    assert page.evaluate("document.documentElement.scrollWidth") == phone["width"]
    page.emulate_media(color_scheme="light")
    assert brightness(page) > 200
    assert shown_parts(visit(h100_page, java_script_enabled=False)) == PARTS


def test_in_a_notebook_the_tabs_work_and_the_page_stays_in_its_frame(visit, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(systrace.binary()).parent), prepend=os.pathsep)
    shown = open_trace(write_profile(tmp_path / "t.json", HOSTILE_NAMES)).report()._repr_html_()
    (tmp_path / "notebook.html").write_text(f"<meta charset=utf-8><h1>A notebook</h1>{shown}")
    notebook = visit(tmp_path / "notebook.html")
    frame = notebook.frame_locator("iframe")
    for part in ("Kernels", "Timeline"):
        frame.get_by_role("link", name=part).click()
        expect(frame.locator(f"#{part.lower()}")).to_be_visible()
        assert shown_parts(frame) == [part]
    assert notebook.locator("body > *").count() == 2
    assert notebook.evaluate("window.hacked") is None
