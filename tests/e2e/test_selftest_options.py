"""The self-test's module applies the app's runtime options, and reports what it cannot check."""

import numpy as np
import pytest
from onnx import helper

from conformance.gating.oracle import Oracle
from tests.integration.litert import examples
from tests.support.cli import SCRIPTS
from tests.support.models import generate_floats, write_dense_onnx, write_onnx_graph
from tests.support.selftest import save_oracle, write_bundle

GRAPH_CAPTURE = {"enableGraphCapture": True, "executionProviders": [{"name": "webgpu"}]}


@pytest.fixture(scope="module")
def bundle(session, tmp_path_factory):
    root = tmp_path_factory.mktemp("negation")
    x = generate_floats(4, 32)
    nodes = [helper.make_node("Neg", ["x"], ["y"], name="negate")]
    model = write_onnx_graph(root / "negation.onnx", nodes, {"x": x})
    oracle = save_oracle(root, {"x": x}, {"y": -x})
    write_bundle(session, root / "site", model, oracle, ["ort-web-webgpu"])
    return root / "site"


def check_backend(visitor, bundle, backend="webgpu", session_options=None, **app_options):
    options = {"backends": [backend], "sessionOptions": session_options}
    with visitor.open_page(bundle) as (page, url):
        page.goto(f"{url}library/")
        app = (SCRIPTS / "selftest_ort_app.js").read_text()
        return page.evaluate(app, {"options": options, **app_options})


@pytest.mark.parametrize(
    "session_options", [{"enableGraphCapture": True}, GRAPH_CAPTURE], ids=["plain", "provider"]
)
def test_graph_capture_passes_on_webgpu(visitor, bundle, session_options):
    result = check_backend(visitor, bundle, session_options=session_options)
    assert result["status"] == "pass", result["message"]
    assert result["gpuCalls"] >= 3
    assert result["caveats"] == []


def test_graph_capture_does_not_fail_wasm_fallback(visitor, bundle):
    result = check_backend(visitor, bundle, backend="wasm", session_options=GRAPH_CAPTURE)
    assert result["status"] == "pass", result["message"]


@pytest.mark.slow
def test_graph_capture_passes_with_samples_of_two_sizes(session, visitor, tmp_path):
    model = write_dense_onnx(tmp_path / "net" / "dense.onnx", generate_floats(32, 20))
    write_bundle(
        session, tmp_path / "site", model, Oracle(reference="onnxruntime"), ["ort-web-webgpu"]
    )
    result = check_backend(visitor, tmp_path / "site", session_options=GRAPH_CAPTURE)
    assert result["status"] == "pass", result["message"]
    assert result["sample"] > 0


def test_execution_provider_options_apply(visitor, bundle):
    providers = [{"name": "webgpu", "forceCpuNodeNames": ["negate"]}, "wasm"]
    result = check_backend(visitor, bundle, session_options={"executionProviders": providers})
    assert result["gpuCalls"] == 0
    assert "stayed on the CPU" in result["caveats"][0]


def test_custom_device_is_used_and_guarded(visitor, bundle):
    result = check_backend(visitor, bundle, usesCustomDevice=True)
    assert result["status"] == "pass", result["message"]
    assert result["submitCount"] > 0
    assert result["gpuCalls"] > 0
    assert result["caveats"] == []


def test_proxy_worker_pass_has_caveat(visitor, bundle):
    result = check_backend(visitor, bundle, usesProxy=True)
    assert result["status"] == "pass", result["message"]
    assert "env.wasm.proxy" in result["caveats"][0]


def test_litert_environment_option_applies(session, visitor, tmp_path):
    oracle = save_oracle(tmp_path, {"x": examples.X}, {"y": np.negative(examples.X)})
    write_bundle(
        session,
        tmp_path / "site",
        examples.build_negation_model().save(tmp_path),
        oracle,
        ["litert-wasm"],
    )
    with visitor.open_page(tmp_path / "site") as (page, url):
        page.goto(f"{url}library/")
        choice = page.evaluate((SCRIPTS / "selftest_litert_environment_app.js").read_text())
    assert [result["status"] for result in choice["results"]] == ["unavailable", "pass"]
