"""Faults injected into a real browser must not pass, and must not affect the next model."""

import threading

import psutil
import pytest

from conformance.config.options import Settings
from conformance.config.runtime_matrix import build_default_config
from conformance.errors import CrashedError
from conformance.formats.models import read_model
from tests.support.cli import SCRIPTS, wait_until
from tests.support.models import (
    gate_in_session,
    generate_floats,
    get_sample_arguments,
    open_session,
    write_square_model,
)

INFINITE_LOOP_SIZE = 2001


@pytest.fixture(scope="module")
def gate_square(tmp_path_factory):
    """A function that gates y = x * x on a WebGL backend with faults injected at certain sizes."""
    directory = tmp_path_factory.mktemp("sabotage")
    model = write_square_model(directory / "model", [-1])
    existing_processes = set(psutil.Process().children(recursive=True))
    settings = Settings(out=directory / "out", init_script=SCRIPTS / "sabotage.js", timeout=8)
    with open_session(settings) as session:

        def gate(size):
            x = generate_floats(size)
            return gate_in_session(session, model, {"x": x}, {"y": x * x}, ["tfjs-webgl"])[
                "tfjs-webgl"
            ]

        def run(size):
            feeds = {"run": {"x": generate_floats(size)}}
            return session.get_runtime(build_default_config("tfjs-webgl", settings), None).run(
                read_model(model), feeds, "a test"
            )

        gate.run = run
        gate.log = directory / "out/logs/browser-swiftshader.log"
        gate.processes = lambda: [
            process
            for process in psutil.Process().children(recursive=True)
            if process not in existing_processes and is_in_pool(process, session.machine.pool)
        ]
        yield gate


def is_in_pool(process, pool):
    try:
        return any(str(pool.scratch) in argument for argument in process.cmdline())
    except psutil.Error:
        return False


def kill_chromium_processes(processes, process_type):
    def has_process_type(process):
        command_line = " ".join(process.cmdline())
        return "chrom" in process.name() and (
            f"--type={process_type}" in command_line
            if process_type
            else "--type=" not in command_line
        )

    matching_processes = list(filter(has_process_type, processes))
    assert matching_processes
    for process in matching_processes:
        process.kill()


@pytest.mark.parametrize(
    ("size", "status", "expected_text"),
    [
        (INFINITE_LOOP_SIZE, "error", "timed out after 8 s"),
        (2002, "error", "context was lost"),
        (2003, "error", "timed out after 8 s"),
        (2004, "unavailable", "known-answer"),
        (2005, "error", "left webgl for its cpu backend"),
        (2006, "mismatch", "nondeterministic"),
        (2007, "mismatch", "nondeterministic"),
    ],
    ids=["spins", "loses-context", "never-reads", "stops-drawing", "falls-back", "stuck", "lags"],
)
def test_page_fault_fails_only_current_model(gate_square, size, status, expected_text):
    result = gate_square(size)
    assert result.status == status, result.message
    assert result.required is True, result.message
    assert expected_text in result.message
    assert gate_square(2000).status == "pass"


def test_lost_context_raises_crashed_error(gate_square):
    with pytest.raises(CrashedError, match="context was lost"):
        gate_square.run(2002)


@pytest.mark.parametrize("process_type", ["renderer", None], ids=["renderer", "browser"])
def test_killed_process_fails_only_current_model(gate_square, process_type):
    assert gate_square(2000).status == "pass"
    load_count = gate_square.log.read_text().count("--- load")

    def kill_after_load():
        wait_until(lambda: gate_square.log.read_text().count("--- load") > load_count)
        kill_chromium_processes(gate_square.processes(), process_type)

    kill_thread = threading.Thread(target=kill_after_load)
    kill_thread.start()
    with pytest.raises(CrashedError):
        gate_square.run(INFINITE_LOOP_SIZE)
    kill_thread.join()
    assert gate_square(2000).status == "pass"


def test_gate_recovers_from_repeated_gpu_process_loss(gate_square):
    for _ in range(4):
        assert gate_square(2000).status == "pass"
        kill_chromium_processes(gate_square.processes(), "gpu-process")
    result = gate_square(2000)
    assert result.status == "pass"
    assert result.gpu_calls > 0


def test_backend_start_failure_is_unavailable_despite_tfjs_fallback(cli):
    script = SCRIPTS / "no_webgl.js"
    outcome = cli(
        "gate",
        *get_sample_arguments("conv"),
        "--init-script",
        script,
        "--runtimes",
        "tfjs-cpu,tfjs-webgl",
    )
    assert outcome.get_statuses() == {"tfjs-cpu": "pass", "tfjs-webgl": "unavailable"}
    assert outcome.code == 3


@pytest.mark.parametrize(
    ("flag", "runtime", "expected_text"),
    [
        ("WEBGL_PAKC=false", "tfjs-cpu", "tfjs has no flag WEBGL_PAKC"),
        ("WEBGL_PAKC=false", "node-cpu", "tfjs has no flag WEBGL_PAKC"),
        ("WEBGL_MAX_TEXTURE_SIZE=65536", "tfjs-webgl", "past this device's 8192"),
    ],
)
def test_gate_rejects_invalid_flag(cli, flag, runtime, expected_text):
    cli(
        "gate", *get_sample_arguments("conv"), "--runtimes", runtime, "--flag", flag
    ).assert_refused(expected_text)


def test_flag_is_applied_before_backend_starts(cli):
    flags = ["--flag", "WEBGL_FORCE_F16_TEXTURES=true", "--flag", "WEBGPU_CPU_FORWARD=false"]
    outcome = cli(
        "gate", *get_sample_arguments("f16_variance"), "--runtimes", "tfjs-webgl,node-cpu", *flags
    )
    assert outcome.get_statuses() == {"tfjs-webgl": "mismatch", "node-cpu": "pass"}


def test_init_script_exception_fails_every_runtime(cli):
    options = ["--init-script", SCRIPTS / "throws.js", "--runtimes", "tfjs-cpu,node-cpu"]
    outcome = cli("gate", *get_sample_arguments("conv"), *options)
    assert {(result["status"], result["stage"]) for result in outcome.list_results()} == {
        ("error", "init-script")
    }
    assert "no such op" in outcome.out


def test_missing_browser_exits_3(cli):
    outcome = cli(
        "gate", *get_sample_arguments("conv"), env={"CONFORMANCE_BROWSER": "/no/such/browser"}
    )
    assert outcome.code == 3
    assert outcome.report["verdict"] == "incomplete"
    assert 'errors="3"' in (outcome.directory / "junit.xml").read_text()
