"""Sweeps and bisections, on real runtimes."""

import numpy as np
import pytest

import conformance
from tests.support.cli import MODELS, SCRIPTS, write_cases
from tests.support.models import SAMPLES, generate_floats, write_dense_onnx, write_square_model

FAULT_INJECTION_OPTIONS = [
    "--init-script",
    SCRIPTS / "wrong_by_size.js",
    "--reference",
    "node-wasm",
]


def list_thresholds(outcome, change="verdict"):
    records = outcome.report["thresholds"]
    return [(t["runtime"], t["below"], t["above"]) for t in records if change in t["changes"]]


def get_probed_sizes(outcome):
    return {size for line in outcome.report["lines"] for size in line["probed"]}


@pytest.mark.slow
def test_sweep_finds_step_and_parity_in_converted_model(cli, tmp_path):
    model = write_square_model(tmp_path / "model", [-1])
    sizes = ["--shape", "x=n", "--size", "n=1..4096"]
    outcome = cli(
        "sweep", model, *sizes, "--runtimes", "tfjs-webgl,node-cpu", *FAULT_INJECTION_OPTIONS
    )
    assert outcome.code == 1, outcome.out + outcome.err
    assert len(get_probed_sizes(outcome)) <= 80
    assert ("tfjs-webgl", 127, 128) in list_thresholds(outcome, "device")
    step, parity = (t for t in outcome.report["thresholds"] if "verdict" in t["changes"])
    assert step["below"] == 2740
    assert step["above"] == 2741
    assert step["confirmed"] is True
    assert "No known limit matches" in step["explanation"]
    assert parity["runtime"] == "node-cpu"
    assert parity["pattern"] == "odd sizes"
    assert "Nothing is claimed of what was not probed" in outcome.out


@pytest.mark.slow
def test_sweep_skips_unbuildable_size_without_threshold(cli, tmp_path):
    write_cases(
        tmp_path / "cases.py",
        """
        @case(sizes={"rows": [2], "n": [4]})
        def halves(rows, n):
            return lambda x: x.reshape(rows, 2, -1).sum(1), (floats(rows, n),)
        """,
    )
    sizes = ["--size", "n=2..5", "--size", "rows=1,2"]
    outcome = cli("sweep", "cases.py", *sizes, "--runtimes", "jax-jit")
    assert outcome.code == 0
    assert outcome.report["thresholds"] == []
    along_n, along_rows = outcome.report["lines"]
    assert sorted(along_n["skipped"]) == ["3", "5"]
    assert along_n["fixed"] == {"rows": 1}
    assert along_rows["probed"] == [1, 2]
    assert along_rows["fixed"] == {"n": 2}


def test_sweep_api_respects_budget_on_onnx_model(tmp_path):
    report = conformance.sweep(
        write_dense_onnx(tmp_path / "dense.onnx", generate_floats(8, 4)),
        sizes={"n": range(1, 1000)},
        shapes={"x": ["n", 8]},
        reference="onnxruntime",
        runtimes="ort-web-wasm",
        budget=6,
        out=tmp_path / "out",
    )
    assert report
    assert len(report.lines[0].probed) == 6
    assert report.lines[0].ran_out_of_budget


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--shape", "x=n", "--size", "n=9..1"], "9..1"),
        (["--shape", "x=m", "--size", "n=1..9"], "m"),
        (["--size", "n=1..9"], "no --shape uses the size n"),
        (["--shape", "x=n", "--size", "n=1..9", "--budget", "4", "--exhaustive"], "--budget"),
    ],
)
def test_sweep_rejects_invalid_sizes(cli, tmp_path, options, message):
    model = write_square_model(tmp_path / "model", [-1])
    cli("sweep", model, "--reference", "node-cpu", *options).assert_refused(message)


def test_sweep_rejects_model_with_static_shape(cli):
    options = ["--size", "n=1..9", "--reference", "node-cpu"]
    cli("sweep", SAMPLES / "conv/model", *options).assert_refused("Sweep its case instead")


@pytest.mark.slow
def test_sweep_finds_constant_folding_limit_of_outer(cli):
    options = ["--size", "n=1..512", "--toolchain", "legacy", "--runtimes", "tfjs-webgl"]
    outcome = cli("sweep", f"{MODELS}/incidents.py::outer", *options)
    (threshold,) = outcome.report["thresholds"]
    assert threshold["below"] == 159
    assert threshold["above"] == 160
    assert threshold["changes"] == ["graph", "device"]
    assert "100 KiB" in threshold["explanation"]
    assert outcome.code == 0
    assert len(get_probed_sizes(outcome)) <= 64


@pytest.mark.slow
def test_sweep_finds_integer_fault_at_cpu_forwarding_limit(cli):
    options = ["--size", "n=1..4096", "--runtimes", "tfjs-webgl,tfjs-webgpu"]
    outcome = cli("sweep", f"{MODELS}/known_bugs.py::int_add", "--toolchain", "legacy", *options)
    assert list_thresholds(outcome) == [("tfjs-webgl", 127, 128), ("tfjs-webgpu", 999, 1000)]


@pytest.mark.slow
def test_sweep_finds_both_edges_of_jit_fault_window(cli):
    options = ["--size", "n=1..100000", "--runtimes", "jax-jit"]
    lower_edge, upper_edge = list_thresholds(
        cli("sweep", f"{MODELS}/known_bugs.py::jit_rownorm", *options)
    )
    assert lower_edge == ("jax-jit", 32768, 32769)
    # The upper edge is not the same on every machine.
    np.testing.assert_allclose(upper_edge[1], 43520, rtol=0.01)
    assert upper_edge[2] == upper_edge[1] + 1


@pytest.mark.slow
def test_bisect_finds_jax_softmax_regression_and_fix(cli):
    target = f"{MODELS}/incidents.py::softmax_axis0"
    outcome = cli("bisect", target, "--package", "jax=0.4.18..0.4.30", "--runtimes", "jax-jit")
    assert list_thresholds(outcome) == [
        ("jax-jit", "0.4.21", "0.4.22"),
        ("jax-jit", "0.4.26", "0.4.27"),
    ]
    assert outcome.code == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("span", "runtime", "key"),
    [
        ("tfjs=4.21.0..4.22.0", "tfjs-wasm", "tfjs"),
        ("onnxruntime=1.22.0..1.22.1", None, "onnxruntime"),
    ],
)
def test_bisect_runs_each_runtime_release(cli, span, runtime, key):
    options = ["--package", span, "--size", "height=5", "--toolchain", "legacy"]
    options += ["--runtimes", runtime] if runtime else []
    outcome = cli("bisect", f"{MODELS}/known_bugs.py::conv_2x1", *options)
    assert outcome.code == 0, outcome.out + outcome.err
    assert [r["versions"][key] for r in outcome.list_results()] == span.split("=")[1].split("..")
