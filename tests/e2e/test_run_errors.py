"""Invalid arguments, failing cases and interrupted runs."""

import json
import shutil
import signal
import subprocess

import psutil
import pytest

from tests.support.cli import (
    COMMAND,
    DATA,
    HEADER_LINE_COUNT,
    build_environment,
    wait_until,
    write_cases,
)

JIT_OPTIONS = ("--runtimes", "jax-jit")


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["missing.py"], "missing.py does not exist"),
        (["--runtimes", "tfjs-webgll"], "Did you mean tfjs-webgl?"),
        (["--runtimes", ","], "names no runtime"),
        (["--toolchain", "newest"], "unknown toolchain 'newest'"),
        (["--toolchain", "/bin/false"], "not a working Python"),
        (["--timeout", "0"], "--timeout"),
        (["--timeout", "soon"], "--timeout"),
        (["--jobs", "0"], "--jobs"),
        (["--seed", "-1"], "--seed"),
        (["--flag", "WEBGL_PACK"], "NAME=VALUE"),
        (["--flag", "WEBGL_PACK=flase"], "true, false or a number"),
        (["--init-script", "gone.js"], "gone.js does not exist"),
        (["--expectations", "gone.toml"], "gone.toml does not exist"),
        (["--with", "not a package"], "neither a requirement"),
        (["."], "holds no Python file with a @case"),
    ],
)
def test_run_rejects_invalid_arguments(cli, arguments, expected_text):
    cli("run", *arguments).assert_refused(expected_text)


@pytest.mark.parametrize(
    ("body", "target", "expected_text"),
    [
        ("x = 1\n1 / 0", "", f"cases.py:{HEADER_LINE_COUNT + 2}"),
        ("def broken(:", "", f"cases.py:{HEADER_LINE_COUNT + 1}"),
        ("def plain(): pass", "", "has no case"),
        ("net = case(lambda: None)", "::nett", "Did you mean net?"),
    ],
)
def test_invalid_case_file_withdraws_verdict(cli, tmp_path, body, target, expected_text):
    write_cases(tmp_path / "cases.py", body)
    (tmp_path / "conformance-report").mkdir()
    shutil.copyfile(
        DATA / "formats/1/folder/report.json", tmp_path / "conformance-report/report.json"
    )
    outcome = cli("run", f"cases.py{target}", *JIT_OPTIONS)
    outcome.assert_refused(expected_text)
    assert outcome.report["verdict"] == "incomplete"


def test_failing_case_affects_only_its_result(cli, tmp_path):
    body = """
        @case
        def raises():
            raise ValueError("no such layer")
        hangs = case(lambda: time.sleep(1000))
        dies = case(lambda: os.abort())
        no_tuple = case(lambda: (jnp.exp, np.ones(3)))
        no_outputs = case(lambda: (lambda: None, ()))
        too_wide = case(lambda: (jnp.abs, (np.array([2**40]),)))
        weights = np.random.default_rng().normal(size=3)
        unseeded = case(lambda: (lambda x: x * weights, (floats(3),)))
        healthy = case(lambda: (jnp.exp, (floats(3),)))
    """
    write_cases(tmp_path / "cases.py", body)
    outcome = cli("run", "cases.py", *JIT_OPTIONS, "--timeout", 8)
    messages = {
        result["case"]: result["message"] for result in outcome.list_results(status="error")
    }
    assert messages["raises"].endswith(f"cases.py:{HEADER_LINE_COUNT + 3})")
    assert "timed out after 8 s" in messages["hangs"]
    assert "SIGABRT" in messages["dies"]
    assert "as a tuple" in messages["no_tuple"]
    assert "returns no arrays" in messages["no_outputs"]
    assert "x64=True" in messages["too_wide"]
    assert "Seed its random numbers" in messages["unseeded"]
    assert outcome.get_result(status="pass")["case"] == "healthy"
    assert outcome.code == 1


def test_updated_expectations_pass_until_fault_is_fixed(cli, tmp_path):
    write_cases(tmp_path / "cases.py", "net = case(lambda: 1 / 0)")
    arguments = ["run", "cases.py", *JIT_OPTIONS, "--expectations", "known.toml"]
    assert cli(*arguments, "--update-expectations").code == 0
    write_cases(tmp_path / "cases.py", "net = case(lambda: (jnp.exp, (floats(3),)))")
    fixed_outcome = cli(*arguments)
    assert fixed_outcome.code == 1
    assert fixed_outcome.get_result()["status"] == "pass"
    assert "FIXED" in fixed_outcome.out


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_interrupted_run_leaves_no_processes(tmp_path, signal_number):
    body = """
        first = case(lambda: (jnp.exp, (floats(3),)))
        @case
        def second():
            if "conformance.formats.jax.adapter" in sys.modules:
                open("hanging", "w").close()
                time.sleep(1000)
            return first()
    """
    write_cases(tmp_path / "cases.py", body)
    command = [COMMAND, "run", "cases.py", "--runtimes", "jax-jit,ort-web-wasm", "--jobs", "4"]
    log = tmp_path / "conformance-report/logs/browser-swiftshader.log"
    with subprocess.Popen(command, cwd=tmp_path, env=build_environment()) as run_process:
        try:
            wait_until((tmp_path / "hanging").exists)
            # Once the browser begins its second model, it has finished its first.
            wait_until(lambda: log.exists() and log.read_text().count("--- load") > 1)
            descendants = psutil.Process(run_process.pid).children(recursive=True)
        finally:
            run_process.send_signal(signal_number)
    wait_until(lambda: not any(map(is_alive, descendants)))
    report = json.loads((tmp_path / "conformance-report/report.json").read_text())
    assert report["verdict"] == "incomplete"
    if signal_number == signal.SIGINT:
        assert run_process.returncode == 130
        assert ("ort-web-wasm", "pass") in [
            (result["runtime"], result["status"]) for result in report["results"]
        ]


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
