"""A failed download gives no verdict, and the self-test runs only the bytes that it verified."""

import collections
import json
import re
import threading

import numpy as np
import pytest
from playwright.sync_api import Error as PageError
from playwright.sync_api import expect

from tests.integration.litert import examples
from tests.support.cli import SCRIPTS
from tests.support.models import SAMPLES, generate_floats, write_dense_onnx
from tests.support.selftest import get_saved_oracle, save_oracle, write_bundle

LIBRARIES = ["tfjs", "ort", "litert"]
NO_STORE = {"Cache-Control": "no-store"}


@pytest.fixture(scope="module")
def bundles(session, tmp_path_factory):
    """A self-test directory for each library. The tfjs model is wrong on wasm only."""
    roots = {library: tmp_path_factory.mktemp(library) for library in LIBRARIES}
    sample = SAMPLES / "conv_2x1_h6"
    runtimes = ["tfjs-cpu", "tfjs-wasm"]
    write_bundle(
        session, roots["tfjs"] / "site", sample / "model", get_saved_oracle(sample), runtimes
    )

    x = generate_floats(4, 32)
    weights = generate_floats(32, 20, seed=1)
    model = write_dense_onnx(roots["ort"] / "net" / "dense.onnx", weights, external=True)
    oracle = save_oracle(roots["ort"], {"x": x}, {"y": np.maximum(x @ weights, 0)})
    write_bundle(session, roots["ort"] / "site", model, oracle, ["ort-web-wasm"])

    model = examples.build_negation_model().save(roots["litert"])
    oracle = save_oracle(roots["litert"], {"x": examples.X}, {"y": -examples.X})
    write_bundle(session, roots["litert"] / "site", model, oracle, ["litert-wasm"])
    return {library: root / "site" for library, root in roots.items()}


def replace_responses(pattern, response, *, after=0):
    """Return an interceptor that replaces a matching file's responses, except the first `after`."""
    request_counts = collections.Counter()

    def intercept(path):
        request_counts[path] += 1
        return response if re.search(pattern, path) and request_counts[path] > after else None

    return intercept


def choose_wasm(visitor, bundles, library, intercept, **options):
    options["backends"] = ["wasm"]
    if library != "litert":
        return visitor.choose_backend(
            bundles[library], intercept=intercept, headers=NO_STORE, **options
        )
    with visitor.open_page(bundles[library], intercept=intercept, headers=NO_STORE) as (page, url):
        page.goto(f"{url}library/")
        return page.evaluate((SCRIPTS / "selftest_litert_app.js").read_text(), options)[0]


@pytest.mark.parametrize("library", LIBRARIES)
def test_page_has_no_verdict_when_wasm_download_fails_later(visitor, bundles, library):
    visit = visitor.visit(bundles[library], intercept=replace_responses(r"\.wasm$", 503, after=1))
    assert visit.verdict == "incomplete"
    assert ".wasm: 503" in visit.text
    assert "Not on this device" not in visit.text
    assert visit.report is None


def test_page_rejects_library_that_changes_after_first_download(visitor, bundles):
    intercept = replace_responses("tf-backend-wasm", b"", after=1)
    visit = visitor.visit(bundles["tfjs"], intercept=intercept)
    assert visit.verdict == "incomplete"
    assert ".js is damaged" in visit.text


@pytest.mark.parametrize("library", LIBRARIES)
def test_page_runs_verified_library_without_downloading_it_again(visitor, bundles, library):
    # The page verifies each file once, and so does the frame. Two tfjs frames share some scripts.
    intercept = replace_responses("wasm", 503, after=2)
    visit = visitor.visit(bundles[library], intercept=intercept, headers=NO_STORE)
    assert visit.verdict == ("fail" if library == "tfjs" else "pass")
    assert "unavailable" not in visit.statuses.values()


def test_page_offers_retry_after_going_offline(session, visitor, tmp_path):
    sample = SAMPLES / "outer160"
    runtimes = ["tfjs-webgl", "tfjs-wasm"]
    write_bundle(session, tmp_path / "site", sample / "model", get_saved_oracle(sample), runtimes)
    with visitor.open_page(tmp_path / "site") as (page, url):
        page.goto(url)
        page.wait_for_selector("[data-runtime=tfjs-webgl][data-status=running]")
        page.context.set_offline(True)
        assert page.locator("body[data-verdict]").get_attribute("data-verdict") == "incomplete"
        expect(page.locator("h1")).to_have_text("No verdict")
        expect(page.locator(".fail")).to_have_count(0)
        expect(page.locator("a[download]")).to_have_count(0)

        page.context.set_offline(False)
        page.get_by_role("button", name="Try again").click()
        assert page.locator("body[data-verdict]").get_attribute("data-verdict") == "pass"


def test_page_has_no_verdict_when_policy_blocks_blob_urls(visitor, bundles):
    visit = visitor.visit(bundles["tfjs"], headers={"Content-Security-Policy": "script-src 'self'"})
    assert visit.verdict == "incomplete"
    assert "must allow blob:" in visit.text


@pytest.mark.parametrize("library", LIBRARIES)
def test_module_runs_verified_model_without_downloading_it_again(visitor, bundles, library):
    # The LiteRT app calls the module twice.
    intercept = replace_responses("/model/", 503, after=2 if library == "litert" else 1)
    (result,) = choose_wasm(visitor, bundles, library, intercept)["results"]
    assert result["status"] == ("mismatch" if library == "tfjs" else "pass")


@pytest.mark.parametrize(
    ("library", "pattern", "response"),
    [
        ("tfjs", r"\.wasm$", 503),
        ("tfjs", "selftest.json", b"<html>"),
        ("ort", "threaded.wasm", 503),
        ("ort", "threaded.mjs", 503),
        ("ort", "threaded.mjs", b""),
        ("ort", "threaded.mjs", b"var factory = (() => {"),
        ("ort", "threaded.wasm", b"<html>"),
    ],
)
def test_module_rejects_with_download_error(visitor, bundles, library, pattern, response):
    with pytest.raises(PageError, match="DownloadError"):
        choose_wasm(visitor, bundles, library, replace_responses(pattern, response))


@pytest.mark.parametrize("library", ["tfjs", "ort"])
def test_module_rejects_when_wasm_download_stalls(visitor, bundles, library):
    has_finished = threading.Event()

    def stall(path):
        if not path.endswith(".wasm"):
            return None
        has_finished.wait()
        return b""

    try:
        with pytest.raises(PageError, match="DownloadError: wasm: gave no answer"):
            choose_wasm(visitor, bundles, library, stall, timeout=3)
    finally:
        has_finished.set()


def test_module_falls_back_and_reports_failed_download(visitor, bundles):
    intercept = replace_responses(r"\.wasm$", 503)
    choice = visitor.choose_backend(bundles["tfjs"], intercept=intercept, backends=["wasm", "cpu"])
    assert [result["status"] for result in choice["results"]] == ["download-failed", "pass"]


@pytest.mark.parametrize("library", ["tfjs", "ort"])
def test_module_reports_missing_webassembly_as_unavailable(visitor, bundles, library):
    choice = visitor.choose_backend(bundles[library], "no_webassembly.js", backends=["wasm"])
    assert [result["status"] for result in choice["results"]] == ["unavailable"]


@pytest.mark.parametrize(
    "options", [{"model": "../model/dense.onnx?token=abc"}, {"folder": "/site?token=abc"}], ids=str
)
def test_module_sends_query_token_with_every_model_file(visitor, bundles, options):
    def require_token(path):
        return 403 if "/model/" in path and not path.endswith("?token=abc") else None

    assert choose_wasm(visitor, bundles, "ort", require_token, **options)["backend"] == "wasm"


def test_module_resolves_directory_in_blob_worker(visitor, bundles):
    with visitor.open_page(bundles["ort"]) as (page, url):
        page.goto(f"{url}library/")
        choice = page.evaluate(
            (SCRIPTS / "selftest_worker_app.js").read_text(), {"folder": "/site"}
        )
    assert choice["backend"] == "wasm"


@pytest.mark.parametrize("after", [0, 1])
def test_page_has_no_verdict_when_its_script_is_empty(visitor, bundles, after):
    intercept = replace_responses("page/ort.mjs", b"", after=after)
    visit = visitor.visit(bundles["ort"], intercept=intercept, headers=NO_STORE)
    assert visit.verdict == "incomplete"
    assert "page/ort.mjs is damaged" in visit.text


def test_module_rejects_definition_without_samples(visitor, bundles):
    definition = json.loads((bundles["ort"] / "selftest.json").read_text()) | {"samples": []}
    intercept = replace_responses("selftest.json", json.dumps(definition).encode())
    with pytest.raises(PageError, match=r"DownloadError: .* no samples"):
        choose_wasm(visitor, bundles, "ort", intercept)
