"""Tests for report.html, rendered in real Chromium."""

import itertools
import json
import re
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from conformance.commands.merge import combine_reports
from conformance.report import reproducers
from conformance.report.html import to_html
from conformance.resources import BROWSER_DIRECTORY
from conformance.results import Cost, Element, GatedModel, KnownFailure, Report
from conformance.toolchains.installers.chromium import find_or_install_browser
from tests.support.reports import (
    GRADIENT,
    KNOWN_FAILURE,
    MODEL,
    make_gate_report,
    make_mismatch_result,
    make_multi_gate_report,
    make_passing_result,
    make_report,
    make_result_with_error_ratio,
    make_search_report,
    make_unavailable_result,
)

DESKTOP_WIDTH = 1280
PHONE_WIDTH = 390
COST = Cost(bytes=2_500_000, load_seconds=0.25, first_run_seconds=1.5, run_seconds=0.004)
COST_TEXT = "2.5 MB, load 250 ms, first run 1.5 s, warm run 4.0 ms"
INJECTION_TEXT = "</script><!--<img src=x onerror=alert(1)>\"'&amp;$title${script}"
CULPRIT = {
    "op": "Mul",
    "node": "outer/mul",
    "source": "cases.py:8",
    "blame": "tfjs-webgl",
    "message": "Alone, it gives zeros.",
    "reproducer": "repro/outer-160.html",
    "draft": "repro/outer-160.md",
    "confirmed": True,
}
# Reads the color at the corner of each cell, where no stroke is drawn.
CELL_COLORS_SCRIPT = """(canvas, side) => {
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  const step = canvas.width / side;
  return Array.from({ length: side * side }, (_, cell) => {
    const offset = 4 * step * (Math.floor(cell / side) * canvas.width + (cell % side));
    return [...data.slice(offset, offset + 4)];
  });
}"""


@pytest.fixture(scope="module")
def browser_page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_or_install_browser(print))
        yield browser.new_page()
        browser.close()


@pytest.fixture
def open_report(browser_page, tmp_path):
    """A function that opens a `Report` or an HTML file.

    Teardown asserts that no page raised, logged to the console, or requested any other URL.
    """
    opened_urls = []
    requested_urls = []
    page_errors = []
    listeners = {
        "request": lambda request: requested_urls.append(request.url),
        "pageerror": lambda error: page_errors.append(error),
        "console": lambda message: page_errors.append(message.text),
    }

    def open_page(source, output_directory="out", scheme="light", width=DESKTOP_WIDTH):
        if isinstance(source, Report):
            html = to_html(source, Path(output_directory))
            source = tmp_path / "report.html"
            source.write_text(html, encoding="utf-8")
        opened_urls.append(source.as_uri())
        browser_page.emulate_media(color_scheme=scheme)
        browser_page.set_viewport_size({"width": width, "height": 720})
        browser_page.goto(opened_urls[-1])
        return browser_page

    for event, listener in listeners.items():
        browser_page.on(event, listener)
    yield open_page
    for event, listener in listeners.items():
        browser_page.remove_listener(event, listener)
    assert requested_urls == opened_urls
    assert page_errors == []


def get_texts(page, selector):
    return page.locator(selector).filter(visible=True).all_text_contents()


def get_hrefs(page, selector):
    return page.locator(selector).evaluate_all("all => all.map((a) => a.getAttribute('href'))")


def check_in_viewport(page, selector):
    """Return whether each element is fully in the viewport, neither covered nor clipped."""
    return page.locator(selector).evaluate_all(
        """(all) => all.map((element) => {
          const { left, right, top, bottom } = element.getBoundingClientRect();
          const y = (top + bottom) / 2;
          const hits = [left + 2, right - 2].map((x) => document.elementFromPoint(x, y));
          return hits.every((hit) => element.contains(hit));
        })"""
    )


def get_page_width(page):
    return page.evaluate("document.documentElement.scrollWidth")


def get_commands(page):
    return [shlex.split(command)[1:] for command in get_texts(page, ".command code")]


def get_cell_colors(page, plane):
    return list(map(tuple, page.get_by_role("img", name=plane).evaluate(CELL_COLORS_SCRIPT, 32)))


def test_compare_command_writes_html_report(cli, open_report, tmp_path):
    np.savez(tmp_path / "actual.npz", right=GRADIENT, wrong=-GRADIENT)
    np.savez(tmp_path / "expected.npz", right=GRADIENT, wrong=GRADIENT)
    page = open_report(cli("compare", "actual.npz", "expected.npz").directory / "report.html")
    assert get_texts(page, "h1") == ["FAIL 1 failed"]
    assert get_texts(page, ".listing .mark") == ["pass", "WRONG"]
    assert get_texts(page, ".worst td")[:3] == ["[159, 159]", "1.0", "-1.0"]
    assert get_texts(page, ".command") == []


def test_failure_suggests_explain_command(open_report):
    page = open_report(
        make_report(make_passing_result(), make_mismatch_result(), environment={"seed": 0}),
        output_directory="it's here",
    )
    assert get_texts(page, "h1") == ["FAIL 1 failed, 1 passed"]
    assert get_texts(page, "h2") == ["What to do next", "Results", "Failures", "Environment"]
    (command,) = get_texts(page, ".command code")
    assert shlex.split(command) == ["conformance", "explain", "it's here/report.json"]


@pytest.mark.parametrize(
    ("report", "verdict", "advice"),
    [
        (make_report(finished=False), "INCOMPLETE", "still running"),
        (
            make_report(make_passing_result(), finished=False, interrupted=True),
            "INCOMPLETE",
            "interrupted",
        ),
        (
            make_report(make_passing_result(status="unavailable", stage="start")),
            "INCOMPLETE",
            "conformance doctor",
        ),
        (
            make_report(make_passing_result(expectation=KNOWN_FAILURE)),
            "FAIL",
            "--update-expectations",
        ),
        (make_report(make_passing_result(), command="doctor"), "PASS", "Nothing"),
        (
            make_report(
                make_passing_result(),
                command="gate",
                model=GatedModel("m.onnx", "onnx", {}, "e.npz"),
            ),
            "PASS",
            "conformance verify m.onnx --report out/report.json",
        ),
    ],
)
def test_advice_matches_outcome(open_report, report, verdict, advice):
    page = open_report(report)
    assert get_texts(page, "h1 b") == [verdict]
    assert advice in page.inner_text("#next")
    assert "explain" not in page.inner_text("#next")


def test_explained_failure_shows_culprit(open_report):
    page = open_report(
        make_report(
            make_mismatch_result(culprits=[CULPRIT], evidence={"explanation": ["One.", "Two."]})
        )
    )
    assert "Mul at cases.py:8" in page.inner_text("#next")
    assert get_texts(page, ".command") == []
    assert get_texts(page, ".accused") == ["CulpritMul at cases.py:8, a fault in tfjs-webgl"]
    assert "was run, and it fails" in page.inner_text(".culprit")
    assert get_hrefs(page, ".culprit a") == ["repro/outer-160.html", "repro/outer-160.md"]
    assert get_texts(page, ".explanation") == ["One. Two."]


def test_links_allow_only_safe_relative_paths(open_report):
    paths = ["javascript:alert(1)", "//host/a", "/a", "../a", "a/../../b", "%2e%2e/a", "a\\b", " a"]
    culprits = [CULPRIT | {"reproducer": path, "draft": None} for path in paths]
    known = replace(KNOWN_FAILURE, link="javascript:alert(1)")
    page = open_report(make_report(make_mismatch_result(culprits=culprits, expectation=known)))
    assert get_hrefs(page, "a") == []
    for path in paths:
        assert f"Reproducer: {path}" in page.text_content("#failures")


def test_passing_report_shows_expected_failures(open_report):
    page = open_report(
        make_report(
            make_passing_result(), make_mismatch_result(expected=True, expectation=KNOWN_FAILURE)
        )
    )
    assert get_texts(page, "h1") == ["PASS 1 passed, 1 failed as expected"]
    assert get_texts(page, ".matrix .mark") == ["pass", "(wrong)"]
    assert get_texts(page, "#known-failures .reason") == [KNOWN_FAILURE.reason]
    assert get_hrefs(page, "#known-failures a") == [KNOWN_FAILURE.link]
    assert len(get_texts(page, "#known-failures figure")) == 3


def test_filter_selects_by_outcome_and_name(open_report):
    known = make_mismatch_result("old", "tfjs-wasm", expected=True, expectation=KNOWN_FAILURE)
    page = open_report(make_report(make_passing_result(), make_mismatch_result("new"), known))
    for view, cases in (
        ("Failed (1)", ["new"]),
        ("Known (1)", ["old"]),
        ("All (3)", ["fine", "new", "old"]),
    ):
        page.get_by_role("button", name=view).click()
        assert get_texts(page, ".matrix tbody th") == cases
    page.get_by_role("searchbox").fill("WASM")
    assert get_texts(page, ".matrix tbody th") == ["old"]
    assert get_texts(page, "h3") == ["(wrong)old on tfjs-wasm"]
    page.get_by_role("searchbox").fill("absent")
    assert get_texts(page, "#results .note") == ["No case or runtime matches."]


def test_identical_failures_share_one_card(open_report):
    error = {"status": "error", "stage": "build", "message": "NameError"}
    page = open_report(
        make_report(
            make_passing_result("a", "jax-jit", **error),
            make_passing_result("a", "tf-cpu", **error),
        )
    )
    assert get_texts(page, "h3") == ["ERRORa on jax-jit, tf-cpu"]
    assert get_texts(page, "pre") == ["error at build: NameError"]


def test_page_escapes_markup_in_names_and_messages(open_report):
    output = replace(
        make_mismatch_result().outputs[0],
        name=INJECTION_TEXT,
        worst=Element([0], INJECTION_TEXT, INJECTION_TEXT),
    )
    search = make_search_report(
        "bisect", INJECTION_TEXT, ["1", INJECTION_TEXT], [0, 2], case="swept", row=INJECTION_TEXT
    )
    results = [
        make_mismatch_result(
            INJECTION_TEXT,
            INJECTION_TEXT,
            outputs=[output],
            culprits=[dict.fromkeys(CULPRIT, INJECTION_TEXT)],
        ),
        make_passing_result(
            "a\u202eb\ud800", status="error", message=INJECTION_TEXT, toolchain=INJECTION_TEXT
        ),
        make_mismatch_result(
            expected=True, expectation=KnownFailure("mismatch", INJECTION_TEXT, INJECTION_TEXT)
        ),
        make_unavailable_result(INJECTION_TEXT, message=INJECTION_TEXT),
    ]
    page = open_report(
        replace(
            search,
            command=INJECTION_TEXT,
            results=results,
            notes=[INJECTION_TEXT],
            environment={INJECTION_TEXT: {INJECTION_TEXT: INJECTION_TEXT}},
            model=GatedModel(
                INJECTION_TEXT, "onnx", {INJECTION_TEXT: INJECTION_TEXT}, INJECTION_TEXT
            ),
        ),
        output_directory=INJECTION_TEXT,
    )
    assert page.locator("img").count() == 0
    assert page.locator("a").count() == 0
    assert page.locator("script").count() == 2
    assert INJECTION_TEXT in page.title()
    for selector in (
        "header",
        "thead",
        "tbody th",
        "svg",
        ".culprit",
        ".worst",
        "pre",
        ".reason",
        "dd",
    ):
        assert any(INJECTION_TEXT in text for text in get_texts(page, selector)), selector
    assert "a\\u202eb\\ud800" in get_texts(page, ".matrix tbody th")


def compute_luminance(color):
    channels = np.array(re.findall(r"\d+", color)[:3], float) / 255
    linear = np.where(channels <= 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4)
    return linear @ [0.2126, 0.7152, 0.0722]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_meets_minimum_contrast_ratio(open_report, scheme):
    known = make_mismatch_result("old", expected=True, expectation=KNOWN_FAILURE)
    others = [make_passing_result("idle", gpu_calls=0, cost=COST), make_unavailable_result()]
    page = open_report(
        make_report(
            make_passing_result(), make_mismatch_result(culprits=[CULPRIT]), known, *others
        ),
        scheme=scheme,
    )
    pairs = page.locator("main *").evaluate_all(
        """(all) => {
          const getBackground = (element) => {
            const color = getComputedStyle(element).backgroundColor;
            return color.startsWith("rgba") ? getBackground(element.parentElement) : color;
          };
          return all.map((element) => [getComputedStyle(element).color, getBackground(element)]);
        }"""
    )
    assert (compute_luminance(pairs[0][1]) > 0.5) == (scheme == "light")
    for pair in set(map(tuple, pairs)):
        darker, lighter = sorted(map(compute_luminance, pair))
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5, pair


def test_heatmap_renders_zeros_black_and_gradient_increasing(open_report):
    page = open_report(make_report(make_mismatch_result()))
    assert set(get_cell_colors(page, "actual")) == {(0, 0, 0, 255)}
    diagonal = [sum(color[:3]) for color in get_cell_colors(page, "expected")[::33]]
    assert diagonal == sorted(diagonal)
    assert diagonal[-1] - diagonal[0] > 600


def test_heatmap_distinguishes_single_mismatch_nan_and_infinity(open_report):
    actual = GRADIENT.copy()
    actual[0, 0], actual[0, 159], actual[159, 0] = np.nan, np.inf, 0.5
    page = open_report(make_report(make_mismatch_result(actual=actual)))
    painted = {index: rgba for index, rgba in enumerate(get_cell_colors(page, "error")) if rgba[3]}
    assert list(painted) == [0, 31, 31 * 32]
    assert len(set(painted.values())) == 3
    assert get_texts(page, ".pictures .key > span")[2:] == ["NaN", "+\N{INFINITY}"]


def test_malformed_picture_does_not_break_card(open_report):
    output = replace(make_mismatch_result().outputs[0], picture={"width": "wide"})
    page = open_report(make_report(make_mismatch_result(outputs=[output])))
    assert "cannot be read" in page.inner_text("#failures")
    assert get_texts(page, ".worst td")[0] == "[159, 159]"


@pytest.mark.parametrize(
    ("command", "axis", "values", "card"),
    [
        ("sweep", "n", [1, 16, 159, 200, 4096], "WRONGouter n=200 on tfjs-webgl"),
        ("sweep", "n", [0, 1, 2, 3, 4], "WRONGouter n=3 on tfjs-webgl"),
        (
            "bisect",
            "jax",
            ["0.8", "0.9", "0.10", "0.11", "1.0"],
            "WRONGouter on tfjs-webgljax==0.11",
        ),
    ],
)
def test_search_chart_plots_errors_and_threshold(open_report, command, axis, values, card):
    page = open_report(make_search_report(command, axis, values, [0, 0.01, 0.5, 30, 2000]))

    def get_centers(selector):
        boxes = [element.bounding_box() for element in page.locator(f".lane {selector}").all()]
        return [(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2) for box in boxes]

    points = get_centers(".point")
    (threshold,) = get_centers(".threshold line")
    (tolerance_line,) = get_centers("line.tolerance")
    for left, right in itertools.pairwise(points):
        assert left[0] < right[0]
        assert left[1] > right[1]
    assert points[2][0] < threshold[0] < points[3][0]
    assert points[2][1] > tolerance_line[1] > points[3][1]
    assert get_texts(page, ".threshold text") == [f"{values[2]} \N{RIGHTWARDS ARROW} {values[3]}"]
    assert get_texts(page, "#failures h3") == [card]


def test_merged_report_shows_matrix_and_searches(open_report):
    sweep = make_search_report("sweep", "n", [1, 2], [0, 5])
    page = open_report(
        replace(sweep, command="merge", results=[*sweep.results, make_mismatch_result("other")])
    )
    assert get_texts(page, ".matrix tbody th") == ["other"]
    assert page.locator(".lane .point").count() == 2
    assert len(get_texts(page, "#failures h3")) == 2


def test_page_limits_size_with_5000_failures(open_report, tmp_path):
    failure = make_mismatch_result()
    failure = replace(
        failure,
        outputs=[replace(output, also_wrong=[output.worst] * 4) for output in failure.outputs],
    )
    page = open_report(make_report(*(replace(failure, sizes={"n": n}) for n in range(5000))))
    assert (tmp_path / "report.html").stat().st_size < 10_000_000
    assert re.search(r"leaves out [\d,]+ of 5,000 pictures\.", page.inner_text(".left-out"))
    # The page is fast because it renders most elements on demand.
    assert page.locator("*").count() < 3000
    page.locator("#results .more").click()
    page.locator(".matrix button").last.click()
    assert get_texts(page, ".card:focus h3") == ["WRONGouter n=199 on tfjs-webgl"]
    page.get_by_role("searchbox").fill("n=4999")
    assert get_texts(page, "#failures h3") == ["WRONGouter n=4999 on tfjs-webgl"]


def test_page_limits_size_with_long_names_and_messages(open_report, tmp_path):
    long_texts = [f"{n}{'<' * 400}" for n in range(5000)]
    results = (
        make_passing_result(text, status="error", message=text, warnings=[text], cost=COST)
        for text in long_texts
    )
    page = open_report(make_report(*results))
    assert (tmp_path / "report.html").stat().st_size < 10_000_000
    for description in ("failures", "rows of the matrix", "lines under Warnings", "costs"):
        assert f"of 5,000 {description}" in page.inner_text(".left-out")


def test_unavailable_runtime_appears_in_banner_and_filter(open_report):
    results = [
        make_result(f"case{n}")
        for n in range(30)
        for make_result in (make_passing_result, make_unavailable_result)
    ]
    page = open_report(make_report(*results))
    assert get_texts(page, ".verdict p") == ["30 unavailable on jax-cuda: no NVIDIA GPU was found"]
    assert "Not checked, and not required: jax-cuda" in page.inner_text("#next")
    assert get_commands(page) == [["doctor"]]
    assert get_texts(page, "thead th") == ["Case", "tfjs-cpu"]
    for query, columns in (("cuda", ["tfjs-cpu", "jax-cuda"]), ("case7", ["tfjs-cpu"])):
        page.get_by_role("searchbox").fill(query)
        assert get_texts(page, "thead th")[1:] == columns
    page.get_by_role("button", name="Unavailable (30)").click()
    page.get_by_role("button", name="n/a").click()
    assert get_texts(page, ".card:focus pre") == ["no NVIDIA GPU was found"]


def test_passing_gate_reports_strictness(open_report):
    results = [
        make_result_with_error_ratio("tfjs-cpu", 0, unjudged_outputs=["labels"]),
        make_result_with_error_ratio(
            "tfjs-webgl", 0.25, gpu_calls=12, driver="hardware", unjudged_outputs=["labels"]
        ),
        make_result_with_error_ratio("tfjs-webgpu", 0, gpu_calls=0, unjudged_outputs=["labels"]),
    ]
    page = open_report(make_gate_report(*results))
    assert get_texts(page, "#how-strict-the-pass-was li") == [
        "The match was exact (tfjs-cpu, tfjs-webgpu).",
        "The largest error was 25% of its float32 tolerance (tfjs-webgl).",
        "The GPU did work: 12 calls (tfjs-webgl).",
        "The GPU did no work, so the pass says nothing of it (tfjs-webgpu).",
    ]
    assert get_texts(page, "#caveats li") == [
        "No verdict for labels on tfjs-cpu, tfjs-webgl, tfjs-webgpu",
        "No GPU work on tfjs-webgpu",
    ]


def test_caveats_list_init_script_and_flags(open_report):
    result = make_passing_result(flags={"WEBGL_PACK": False})
    page = open_report(make_gate_report(result, environment={"init_script": "patch.js"}))
    assert get_texts(page, "#caveats li") == [
        "The init script patch.js on tfjs-cpu",
        "The flag WEBGL_PACK=false on tfjs-cpu",
    ]


def test_metric_based_pass_is_not_reported_as_exact(open_report):
    model = replace(MODEL, require=["top1>=0.9"])
    page = open_report(
        make_gate_report(make_result_with_error_ratio("onnxruntime", 0, "measures"), model=model)
    )
    assert get_texts(page, "#how-strict-the-pass-was li") == []
    assert get_texts(page, "#caveats li") == [
        "--require top1>=0.9 in place of the elementwise rule on onnxruntime"
    ]


@pytest.mark.parametrize("make_report", [make_gate_report, make_report])
def test_banner_shows_explicit_tolerance(open_report, make_report):
    page = open_report(
        make_report(
            make_result_with_error_ratio("tfjs-cpu", 0.5, "override"),
            environment={"atol": 0.1, "rtol": None},
        )
    )
    expected = "Compared with --atol 0.1, in place of the automatic tolerance."
    assert get_texts(page, ".verdict p")[-1] == expected


def test_phone_layout_labels_every_column(open_report):
    columns = ["tfjs-cpu", "tfjs-wasm", "tfjs-webgl", "tfjs-webgpu", "ort-web-webgpu"]
    page = open_report(
        make_report(*(make_passing_result("a", column, gpu_calls=0) for column in columns)),
        width=PHONE_WIDTH,
    )
    assert check_in_viewport(page, ".matrix .mark") == [True] * len(columns)
    names = page.locator(".matrix td").evaluate_all(
        "all => all.map((cell) => getComputedStyle(cell, '::before').content)"
    )
    assert names == [f'"{column}"' for column in columns]
    assert get_page_width(page) == PHONE_WIDTH


def test_phone_layout_fits_chart_with_legible_text(open_report):
    page = open_report(
        make_search_report("sweep", "n", [1, 16, 159, 4095, 4096], [0, 0.1, 0.5, 0.6, 2000])
    )
    page.set_viewport_size({"width": PHONE_WIDTH, "height": 720})
    page.wait_for_function("() => document.querySelector('.lane svg').viewBox.baseVal.width < 390")
    chart = page.locator(".lane svg").bounding_box()
    assert get_page_width(page) == PHONE_WIDTH
    assert chart["x"] + chart["width"] <= PHONE_WIDTH
    for element in page.locator(".lane text, .lane .point").all():
        box = element.bounding_box()
        assert chart["x"] <= box["x"] <= chart["x"] + chart["width"] - box["width"]
    assert page.locator(".lane .tick").first.bounding_box()["height"] > 11


@pytest.mark.parametrize("column_count", [3, 20])
def test_column_headers_stay_visible_when_scrolled(open_report, column_count):
    cells = itertools.product(range(60), range(column_count))
    page = open_report(
        make_report(
            *(make_passing_result(f"case{row}", f"runtime{column}") for row, column in cells)
        )
    )
    page.locator(".matrix tbody tr").last.scroll_into_view_if_needed()
    assert check_in_viewport(page, ".matrix tbody th")[0] is False
    assert check_in_viewport(page, ".matrix thead th")[:4] == [True] * 4
    assert page.locator(".sideways").is_visible() == (column_count == 20)
    assert get_page_width(page) == DESKTOP_WIDTH


@pytest.mark.parametrize("width", [DESKTOP_WIDTH, PHONE_WIDTH])
def test_back_button_focuses_origin_cell(open_report, width):
    error = {"status": "error", "stage": "build", "message": "NameError"}
    results = [
        make_passing_result(f"case{n}", column, **error)
        for n in range(12)
        for column in ("one", "two")
    ]
    page = open_report(make_report(make_passing_result(), *results), width=width)
    page.locator(".matrix button").last.click()
    page.locator(".card:focus").get_by_role("button", name="Back to its cell").click()
    assert page.locator(".matrix button").last.evaluate("cell => cell.matches(':focus')")
    assert check_in_viewport(page, ":focus") == [True]


def test_back_button_renders_pending_cell(open_report):
    page = open_report(
        make_report(
            *(make_passing_result(f"case{n}") for n in range(150)), make_mismatch_result("last")
        )
    )
    page.get_by_role("button", name="All").click()
    page.get_by_role("button", name="Back to its cell").click()
    assert get_texts(page, "tr:has(:focus) th") == ["last"]


def test_advice_lists_remaining_unexplained_failures(open_report):
    unbuilt = make_passing_result("typo", status="error", stage="build")
    page = open_report(
        make_report(
            make_mismatch_result("done", culprits=[CULPRIT]), make_mismatch_result("-left"), unbuilt
        )
    )
    advice = page.inner_text("#next")
    assert "Mul at" in advice
    assert "1 failure of -left" in advice
    assert "1 failure of typo" in advice
    assert get_commands(page) == [["explain", "out/report.json", "--case=-left"]]


def test_explain_command_selects_unexplained_gate(open_report):
    page = open_report(
        make_multi_gate_report(
            done=[make_mismatch_result(culprits=[CULPRIT])], left=[make_mismatch_result()]
        )
    )
    assert get_commands(page)[0] == ["explain", "out/report.json", "--case=left"]


def test_explained_sweep_suggests_no_further_explain(open_report):
    sweep = make_search_report("sweep", "n", [1, 2, 3], [0, 5, 5])
    sweep.results[1] = replace(sweep.results[1], culprits=[CULPRIT])
    assert get_commands(open_report(sweep)) == []


@pytest.mark.parametrize(("runtime", "remark_count"), [("onnxruntime", 1), ("tfjs-cpu", 0)])
def test_card_notes_pass_in_another_format(open_report, runtime, remark_count):
    explained = make_mismatch_result(
        evidence={"explanation": ["No other runtime of this format gets this model right."]}
    )
    page = open_report(make_report(explained, make_passing_result("outer", runtime)))
    remark = "This case passes on onnxruntime, but in another format, so as another model."
    assert get_texts(page, ".remark") == [remark] * remark_count


def test_filter_counts_results_and_falls_back_to_all(open_report):
    results = [
        make_passing_result(f"case{n}", column) for n in range(30) for column in ("one", "two")
    ]
    page = open_report(
        make_report(
            *results, make_mismatch_result("bad", "one"), make_mismatch_result("bad", "two")
        )
    )
    assert get_texts(page, "h1") == ["FAIL 2 failed, 60 passed"]
    assert get_texts(page, ".views button") == ["All (62)", "Failed (2)"]
    page.get_by_role("searchbox").fill("case17")
    assert get_texts(page, ".matrix tbody th") == ["case17"]
    assert get_texts(page, "[aria-pressed=true]") == ["All (62)"]
    page.get_by_role("searchbox").fill("")
    assert get_texts(page, ".matrix tbody th") == ["bad"]


def test_legend_describes_known_failure_label(open_report):
    known = {"status": "unsupported", "expected": True, "expectation": KNOWN_FAILURE}
    assert get_texts(
        open_report(make_report(make_passing_result(**known))), "#results .key > span"
    ) == ["(unsup)a known failure: the exporter or runtime lacks an op or a dtype"]


def test_sweep_describes_threshold_and_periodic_failure(open_report):
    sweep = make_search_report("sweep", "n", [2, 3, 4, 5, 6], [0, 5, 0, 5, 0])
    threshold = replace(sweep.thresholds[0], changes=["verdict", "device"], pattern="odd sizes")
    page = open_report(replace(sweep, thresholds=[threshold]))
    assert get_texts(page, ".verdict p") == [
        "Threshold on tfjs-webgl, odd sizes: a change in the verdict and the use of the GPU"
    ]
    ranges = "tfjs-webgl: mismatch at 2 of the 3 probes from 3 to 5, in a pattern: odd sizes"
    assert ranges in get_texts(page, ".search li")


def test_merged_gates_with_same_directory_name_get_separate_rows(open_report):
    gates = [
        make_gate_report(
            result, model=GatedModel(f"/srv/{name}/model", "tfjs", {"f": name}, "e.npz")
        )
        for name, result in (
            ("a", make_passing_result("model", "tfjs-webgl")),
            ("b", make_mismatch_result("model")),
        )
    ]
    page = open_report(combine_reports(gates))
    assert get_texts(page, ".matrix tbody tr") == ["a/modelpass", "b/modelWRONG"]


def test_card_abbreviates_large_error_ratio_and_interpreter_path(open_report):
    output = replace(make_mismatch_result().outputs[0], share=3.4e38)
    python = "/home/someone/projects/vision/.venv/bin/python"
    page = open_report(make_report(make_mismatch_result(outputs=[output], toolchain=python)))
    assert "(3.4e+38 times its float32 tolerance)" in page.inner_text(".output")
    assert get_texts(page, ".setting") == [".../vision/.venv"] * 2


@pytest.mark.parametrize("width", [DESKTOP_WIDTH, PHONE_WIDTH])
def test_cell_click_toggles_cost(open_report, width):
    software = make_passing_result(
        "a", "tfjs-webgl", cost=Cost(run_seconds=0.5), driver="swiftshader"
    )
    leaky = make_mismatch_result("b", cost=replace(COST, leaked_tensors=3))
    page = open_report(
        make_report(make_passing_result("a", cost=COST), software, leaky), width=width
    )
    cpu, webgl, _ = page.locator(".matrix button").all()
    cpu.click()
    assert get_texts(page, "tr.cost") == [f"a on tfjs-cpu: {COST_TEXT}"]
    assert check_in_viewport(page, "tr.cost td") == [True]
    cpu.click()
    webgl.click()
    (line,) = get_texts(page, "tr.cost")
    assert line.startswith("a on tfjs-webgl: warm run 500 ms (on a software GPU")
    assert f"Cost on tfjs-webgl: {COST_TEXT}, 3 tensors leaked" in page.inner_text("#failures")
    assert get_page_width(page) == width


def test_cost_list_filters_sweep_results(open_report):
    sweep = make_search_report("sweep", "n", [1, 2, 3], [0, 0, 5])
    page = open_report(
        replace(sweep, results=[replace(result, cost=COST) for result in sweep.results])
    )
    page.locator("#costs summary").click()
    page.get_by_role("searchbox").fill("n=2")
    assert get_texts(page, "#costs li") == [f"outer n=2 on tfjs-webgl: {COST_TEXT}"]


def test_page_summarizes_multiple_passing_gates(open_report):
    loose = make_result_with_error_ratio(
        "onnxruntime", 0.5, "override", settings={"atol": 0.1}, cost=COST
    )
    page = open_report(
        make_multi_gate_report(
            tight=[make_result_with_error_ratio("onnxruntime", 0)], loose=[loose]
        )
    )
    assert get_texts(page, ".verdict p") == [
        "PASS tight, against e.npz",
        "PASS loose, against e.npz",
        "Compared with --atol 0.1 in loose, in place of the automatic tolerance.",
    ]
    assert get_commands(page) == [["verify", "--report", "out/report.json"]]
    assert [line[:12] for line in get_texts(page, "#how-strict-the-pass-was li")] == [
        "tight: The m",
        "loose: The l",
    ]
    assert get_texts(page, "#cost-to-ship li") == [f"loose on onnxruntime: {COST_TEXT}"]
    assert {"loose.onnx", "0.1", "sum of tight", "sum of loose"} <= set(get_texts(page, "dd"))


def test_banner_orders_gates_worst_first(open_report):
    page = open_report(
        make_multi_gate_report(good=[make_passing_result()], empty=[], bad=[make_mismatch_result()])
    )
    assert [line.split(",")[0] for line in get_texts(page, ".verdict p")] == [
        "FAIL bad",
        "INCOMPLETE empty",
        "PASS good",
    ]
    assert "These gates checked nothing: empty." in page.inner_text("#next")
    assert "verify" not in page.inner_text("#next")


def test_page_escapes_markup_in_gate_and_output_names(open_report):
    result = make_result_with_error_ratio(
        INJECTION_TEXT, 0, cost=COST, unjudged_outputs=[INJECTION_TEXT]
    )
    page = open_report(make_multi_gate_report(**{INJECTION_TEXT: [result]}), width=PHONE_WIDTH)
    page.locator(".matrix button").click()
    assert page.locator("img").count() == 0
    assert page.locator("script").count() == 2
    for selector in (".verdict", "#how-strict-the-pass-was", "tr.cost", "#environment h4"):
        assert any(INJECTION_TEXT in text for text in get_texts(page, selector)), selector
    assert get_page_width(page) == PHONE_WIDTH


def test_reproducer_page_shows_graph_and_mismatch(open_report, tmp_path):
    result = make_mismatch_result(versions={"tfjs": "4.22.0"})
    graph = ["x: float32[2]", f"y = Conv2D(x, strides={[1, 5, 2, 1] * 9})"]
    expected = {"y": {"shape": [2], "values": [1, 2], "atol": 0, "rtol": 0}}
    run_statement = (
        "await compareAndShowVerdict(async () => ({ y: { shape: [2], values: [1, 7] } }));"
    )
    file = tmp_path / "reproducer.html"
    file.write_text(
        reproducers.render_template(
            "page.html.jinja",
            diagnosis=reproducers.Diagnosis(CULPRIT, result, result, graph),
            problem=json.dumps({"expected": expected}),
            script=(BROWSER_DIRECTORY / "reproducer_page.mjs").read_text() + run_statement,
            files={},
        )
    )
    page = open_report(file, width=PHONE_WIDTH)
    result_text = page.locator("body[data-verdict] #result").inner_text()
    assert result_text.endswith("y: 1 of 2 values differ\n  at 1: got 7, expected 2")
    assert get_texts(page, "#graph, #environment") == ["\n".join(graph), "tfjs 4.22.0"]
    assert "device-width" in page.get_attribute("meta[name=viewport]", "content")
    assert get_page_width(page) == PHONE_WIDTH
