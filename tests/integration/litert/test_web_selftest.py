"""The self-test of a LiteRT model, in a real browser behind a plain static server."""

import numpy as np
import pytest

from conformance.errors import UnsupportedError
from tests.integration.litert import examples
from tests.integration.litert.examples import X
from tests.support.cli import SCRIPTS
from tests.support.selftest import save_oracle, write_bundle

WASM = "litert-wasm"
WEBGPU = "litert-webgpu"


@pytest.fixture
def write_litert_bundle(session, tmp_path):
    def write_for_model(model, inputs, expected, runtimes=None):
        oracle = save_oracle(tmp_path, inputs, expected)
        write_bundle(session, tmp_path / "site", model.save(tmp_path), oracle, runtimes)
        return tmp_path / "site"

    return write_for_model


def choose_backend_twice(visitor, bundle_directory, **options):
    with visitor.open_page(bundle_directory) as (page, url):
        page.goto(f"{url}library/")
        return page.evaluate((SCRIPTS / "selftest_litert_app.js").read_text(), options)


def test_page_reports_mismatching_backend(visitor, write_litert_bundle):
    x = np.ones(4, np.float32)
    y = np.float32([2, 3, 4, 5])
    visit = visitor.visit(
        write_litert_bundle(examples.build_constant_vector_model(), {"x": x}, {"y": y})
    )
    assert visit.verdict == "fail"
    assert visit.statuses == {WASM: "pass", WEBGPU: "mismatch"}
    assert visit.get_result(WASM)["versions"]["@litertjs/core"]


def test_module_counts_only_compute_dispatches(visitor, write_litert_bundle):
    bundle_directory = write_litert_bundle(examples.build_negation_model(), {"x": X}, {"y": -X})
    for choice in choose_backend_twice(visitor, bundle_directory, backends=["webgl", "webgpu"]):
        summaries = [(result["status"], result["gpuCalls"]) for result in choice["results"]]
        assert choice["backend"] == "webgpu"
        assert summaries == [("unavailable", None), ("pass", 3)]


@pytest.mark.parametrize(
    ("build_model", "expected"),
    [(examples.build_stateful_model, X), (examples.build_quantized_model, X.T)],
    ids=["state", "uint8"],
)
def test_page_passes_stateful_and_quantized_models(
    visitor, write_litert_bundle, build_model, expected
):
    visit = visitor.visit(write_litert_bundle(build_model(), {"x": X}, {"y": expected}, [WASM]))
    assert visit.verdict == "pass"
    assert visit.statuses == {WASM: "pass"}


def test_page_fails_model_that_cannot_be_invoked(visitor, write_litert_bundle):
    visit = visitor.visit(
        write_litert_bundle(examples.build_out_of_bounds_model(), {"x": X}, {"y": X[:1]}, [WASM])
    )
    assert visit.verdict == "fail"
    assert visit.statuses == {WASM: "mismatch"}


def test_selftest_rejects_unsupported_dtype(write_litert_bundle, tmp_path):
    with pytest.raises(UnsupportedError, match="x is int8"):
        write_litert_bundle(examples.build_quantized_model(np.int8), {"x": X}, {"y": X.T}, [WASM])
    assert not (tmp_path / "site").exists()
