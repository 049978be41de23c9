"""Real Firefox and WebKit browsers, with the same fault detection as Chromium."""

import contextlib
import threading

import numpy as np
import psutil
import pytest

from conformance.config.options import Settings
from conformance.config.runtime_matrix import plan_configs
from conformance.workers.timeouts import Timeouts
from tests.support.cli import DATA, SCRIPTS, run_conformance, wait_until
from tests.support.models import (
    gate_in_session,
    gate_sample,
    generate_floats,
    get_sample_arguments,
    open_session,
    write_square_model,
)

BROWSERS = ["firefox", "webkit"]
INFINITE_LOOP_SIZE = 2001


def list_session_processes(session):
    """Return the processes started for `session`, including reparented ones."""
    processes = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("HOME", "").startswith(str(session.machine.pool.scratch)):
                processes.append(process)
    return processes


@pytest.fixture(scope="module", params=BROWSERS)
def session(request, tmp_path_factory):
    """A session on one browser, with WebGL faults injected at certain sizes."""
    output_directory = tmp_path_factory.mktemp(request.param)
    script = SCRIPTS / "sabotage.js"
    with open_session(
        Settings(out=output_directory, browsers=[request.param], init_script=script)
    ) as browser_session:
        yield browser_session
    wait_until(lambda: not list_session_processes(browser_session))


@pytest.fixture
def gate_square(session, tmp_path):
    model = write_square_model(tmp_path / "model", [-1])

    def gate(size):
        x = generate_floats(size)
        (result,) = gate_in_session(session, model, {"x": x}, {"y": x * x}, ["tfjs-webgl"]).values()
        return result

    return gate


def test_gate_passes_correct_model_and_detects_mismatch(session):
    (browser,) = session.settings.browsers
    gpu_runtimes = ["tfjs-webgl"]
    if browser == "firefox":
        gpu_runtimes.append("tfjs-webgpu")
    passing_results = gate_sample(session, "conv", ["tfjs-wasm", *gpu_runtimes])
    assert {(result.status, result.browser) for result in passing_results.values()} == {
        ("pass", browser)
    }
    failing_results = gate_sample(session, "int_add_n1000", gpu_runtimes)
    for runtime in gpu_runtimes:
        result = failing_results[f"{runtime}@{browser}"]
        assert result.status == "mismatch"
        assert result.gpu_calls > 0
        assert result.driver in ("mesa", "software", "unknown")
        assert result.versions[browser][0].isdigit()
    assert session.devices[f"tfjs-wasm@{browser}"].details["threads"]


def test_reproducer_opens_without_threads_like_local_file(session):
    (config,) = plan_configs(session.settings, ["tfjs-wasm"])
    assert (
        session.get_runtime(config, None).run_reproducer(SCRIPTS / "tells_of_threads.html")
        == "undefined"
    )


@pytest.mark.slow
def test_infinite_loop_fails_only_current_model(session, gate_square, monkeypatch):
    assert gate_square(2000).status == "pass"

    class ShortRunTimeouts(Timeouts):
        def get_seconds(self, stage):
            return 3 if stage == "run" else super().get_seconds(stage)

    monkeypatch.setattr(session, "timeouts", ShortRunTimeouts(session.settings.timeout))
    result = gate_square(INFINITE_LOOP_SIZE)
    monkeypatch.undo()
    assert result.status == "error"
    assert result.cause == "timed-out"
    assert gate_square(2000).status == "pass"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "status", "expected_text"),
    [
        (2002, "error", "context was lost"),
        (2004, "unavailable", "known-answer"),
        (2005, "error", "left webgl for its cpu backend"),
        (2006, "mismatch", "nondeterministic"),
    ],
    ids=["loses-context", "stops-drawing", "falls-back", "stuck"],
)
def test_page_fault_fails_only_current_model(gate_square, size, status, expected_text):
    result = gate_square(size)
    assert result.status == status, result.message
    assert result.required is True, result.message
    assert expected_text in result.message
    assert gate_square(2000).status == "pass"


@pytest.mark.slow
@pytest.mark.parametrize(
    "process_names",
    [
        ("Isolated Web Co", "Web Content", "WebKitWebProcess"),
        ("firefox-esr", "firefox", "MiniBrowser"),
    ],
    ids=["page", "browser"],
)
def test_killed_process_fails_only_current_model(session, gate_square, process_names):
    assert gate_square(2000).status == "pass"
    log = next(session.machine.pool.logs.glob("browser-*"))
    load_count = log.read_text().count("--- load")

    def kill_after_load():
        wait_until(lambda: log.read_text().count("--- load") > load_count)
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if process.name() in process_names:
                    process.kill()

    threading.Thread(target=kill_after_load).start()
    result = gate_square(INFINITE_LOOP_SIZE)
    assert result.status == "error", result.message
    assert result.cause == "crashed", result.message
    assert gate_square(2000).status == "pass"


@pytest.mark.slow
def test_hardware_profile_rejects_software_renderer(session):
    results = gate_sample(session, "conv", ["tfjs-webgl"], ["hardware"]).values()
    (result,) = (candidate for candidate in results if candidate.profile)
    if result.status != "unavailable":
        assert result.driver == "hardware"
        assert not any(name in result.renderer for name in ("llvmpipe", "Apple GPU"))
    else:
        assert "not a known hardware GPU" in result.message


@pytest.mark.slow
def test_firefox_webgpu_exposes_float16_faults(tmp_path):
    directory = DATA / "faults/f16_on_webgpu"
    inputs, expected = (
        dict(np.load(directory / filename)) for filename in ("inputs.npz", "expected.npz")
    )
    with open_session(Settings(out=tmp_path, browsers=["firefox"])) as session:
        results = gate_in_session(
            session, directory / "model.onnx", inputs, expected, ["ort-web-webgpu"]
        )
    result = results["ort-web-webgpu@firefox"]
    assert result.status == "mismatch", result.message
    assert result.gpu_calls > 0, result.message
    deconvolved, normalized = result.outputs
    # The shaders store an index and a square in float16, which represents integers exactly up to
    # 2048 and overflows above 65504.
    assert (
        min(element.index[-1] for element in [deconvolved.worst, *deconvolved.also_wrong]) >= 2048
    )
    assert normalized.pattern == "all-zero"


@pytest.mark.slow
def test_sweep_finds_firefox_gpu_threshold(cli, tmp_path):
    sizes = ["--shape", "x=n", "--size", "n=126..129", "--reference", "node-cpu"]
    model = write_square_model(tmp_path / "model", [-1])
    outcome = cli("sweep", model, *sizes, "--browser", "firefox", "--runtimes", "tfjs-webgl")
    assert outcome.code == 0, outcome.out + outcome.err
    thresholds = [
        (threshold["browser"], threshold["below"], threshold["above"])
        for threshold in outcome.report["thresholds"]
    ]
    assert thresholds == [("firefox", 127, 128)]


@pytest.mark.parametrize("browser", BROWSERS)
@pytest.mark.parametrize("executable", ["/no/such/browser", "false"])
def test_missing_or_broken_browser_exits_3(cli, browser, executable):
    variables = {f"CONFORMANCE_{browser.upper()}": executable}
    outcome = cli("gate", *get_sample_arguments("conv"), "--browser", browser, env=variables)
    assert outcome.code == 3
    assert set(outcome.get_statuses().values()) == {"unavailable"}
    assert "Traceback" not in outcome.err


@pytest.mark.slow
@pytest.mark.parametrize("browser", BROWSERS)
def test_explain_confirms_reproducer_on_same_browser(cli, browser):
    options = ["--browser", browser, "--runtimes", "tfjs-wasm"]
    assert cli("gate", *get_sample_arguments("conv_2x1_h6"), *options).code == 1
    (culprit,) = cli("explain", "conformance-report/report.json").get_result()["culprits"]
    assert "Conv2D" in culprit["op"]
    assert culprit["blame"] == f"tfjs-wasm@{browser}"
    assert culprit["confirmed"] is True


@pytest.mark.slow
@pytest.mark.parametrize("toolchain", ["current", "legacy"])
@pytest.mark.parametrize(
    ("browser", "runtimes"),
    [
        ("firefox", "tfjs-wasm,tfjs-webgl,tfjs-webgpu"),
        ("webkit", "tfjs-wasm,tfjs-webgl"),
    ],
    ids=BROWSERS,
)
def test_bundled_cases_match_expectations(tmp_path, browser, runtimes, toolchain):
    options = ["--browser", browser, "--runtimes", runtimes, "--toolchain", toolchain]
    outcome = run_conformance(tmp_path, "run", *options, "--timeout", 600)
    assert outcome.code == 0, outcome.out
    assert {result["browser"] for result in outcome.list_results()} == {browser}
    assert outcome.list_results(driver="hardware") == []
