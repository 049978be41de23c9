"""Pages of one Chromium run concurrently, and a failure affects only its own page."""

import contextlib
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from conformance.config.options import Settings
from tests.support.cli import SCRIPTS, wait_until
from tests.support.models import gate_in_session, generate_floats, open_session, write_square_model

RUNTIMES = ["tfjs-cpu", "tfjs-webgl"]


@contextlib.contextmanager
def serve_responses(respond):
    """Serve `respond(backend, request_count)` to the kernels of meets.js, and yield the port."""
    request_counts = Counter()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            request_counts[self.path] += 1
            body = respond(self.path[1:], request_counts[self.path]) or ""
            with contextlib.suppress(OSError):
                self.send_response(200)
                self.send_header("Access-Control-Allow-Origin", "*")
                self.end_headers()
                self.wfile.write(body.encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


@pytest.fixture
def gate(tmp_path):
    def run_gate(respond, runtimes=RUNTIMES, **options):
        model = write_square_model(tmp_path / "model", [2001])
        x = generate_floats(2001)
        with serve_responses(respond) as port:
            script = tmp_path / "meets.js"
            script.write_text((SCRIPTS / script.name).read_text().replace("PORT", str(port)))
            settings = Settings(out=tmp_path / "out", init_script=script, **{"jobs": 2} | options)
            with open_session(settings) as session:
                run_gate.scratch = str(session.machine.pool.scratch)
                return gate_in_session(session, model, {"x": x}, {"y": x * x}, runtimes)

    return run_gate


def kill_browser(scratch_directory):
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            command_line = " ".join(process.cmdline())
            if (
                scratch_directory in command_line
                and "chrom" in process.name()
                and "--type=" not in command_line
            ):
                process.kill()


def list_statuses(results):
    return [results[name].status for name in RUNTIMES]


def test_cpu_and_webgl_pages_run_concurrently(gate):
    barrier = threading.Barrier(2, timeout=30)

    def respond(backend, request_count):
        if request_count == 1:
            barrier.wait()

    assert list_statuses(gate(respond)) == ["pass", "pass"]
    assert not barrier.broken


def test_single_job_runs_pages_sequentially(gate):
    barrier = threading.Barrier(2, timeout=2)

    def respond(backend, request_count):
        with contextlib.suppress(threading.BrokenBarrierError):
            barrier.wait()

    assert list_statuses(gate(respond, jobs=1)) == ["pass", "pass"]
    assert barrier.broken


@pytest.mark.slow
def test_hung_page_does_not_affect_concurrent_page(gate):
    request_counts = Counter()

    def respond(backend, request_count):
        request_counts[backend] = request_count
        if backend == "webgl":
            return "spin"
        # Each run is within the timeout, and the third is in progress when WebGL times out.
        if request_count <= 3:
            wait_until(lambda: request_counts["webgl"])
            threading.Event().wait(4.5)
        return None

    results = gate(respond, timeout=12)
    assert list_statuses(results) == ["pass", "error"]
    assert results["tfjs-webgl"].cause == "timed-out"
    assert request_counts["webgl"] == 1
    assert request_counts["cpu"] > 3
    assert results["tfjs-cpu"].warnings == []


@pytest.mark.parametrize("is_repeated", [True, False], ids=["each-time", "once"])
def test_browser_crash_retries_each_model_in_isolation(gate, is_repeated):
    barrier = threading.Barrier(2, timeout=30)

    def respond(backend, request_count):
        if request_count == 1:
            barrier.wait()
        if backend == "webgl" and (request_count == 1 or is_repeated):
            kill_browser(gate.scratch)
        return "spin" if request_count == 1 else None

    results = gate(respond)
    assert list_statuses(results) == ["pass", "error" if is_repeated else "pass"]
    assert results["tfjs-webgl"].cause == ("crashed" if is_repeated else None)
    for result in results.values():
        assert result.status != "pass" or "run again, alone" in result.warnings[0]


def test_page_is_visible_and_receives_animation_frames(tmp_path):
    script = tmp_path / "animates.js"
    script.write_text("""
        for (let frame = 0; frame < 20; frame++) await new Promise(requestAnimationFrame);
        if (document.hidden) throw new Error("hidden");
    """)
    model = write_square_model(tmp_path / "model")
    x = generate_floats(2000)
    with open_session(Settings(out=tmp_path / "out", init_script=script)) as session:
        results = gate_in_session(session, model, {"x": x}, {"y": x * x}, RUNTIMES)
    assert list_statuses(results) == ["pass", "pass"]
