"""Every model runs in a fresh JavaScript context, with no state from earlier models."""

import itertools
from functools import partial

import numpy as np
import psutil
import pytest

from conformance.artifacts import BoundModel
from conformance.config.options import Settings
from conformance.config.runtime_matrix import build_default_config
from conformance.errors import UnavailableError
from conformance.formats.models import read_model
from conformance.runner.execution import execute
from tests.support.cli import DATA, SCRIPTS, wait_until
from tests.support.models import gate_in_session, generate_floats, open_session, write_square_model

EXPECTED_STATUSES = {
    "suffix_sums-n30": "pass",
    "suffix_sums-n50": "pass",
    "two_lengths": "mismatch",
}


@pytest.mark.parametrize("order", list(itertools.permutations(EXPECTED_STATUSES)), ids=" ".join)
def test_shader_cache_does_not_leak_between_models(session, order):
    def get_gate_status(name):
        directory = DATA / "faults/page_history" / name
        inputs, expected = (
            dict(np.load(directory / file_name)) for file_name in ("inputs.npz", "expected.npz")
        )
        return gate_in_session(session, directory, inputs, expected, ["tfjs-webgpu"])[
            "tfjs-webgpu"
        ].status

    assert {name: get_gate_status(name) for name in order} == EXPECTED_STATUSES


@pytest.mark.parametrize("runtime", ["tfjs-cpu", "node-wasm"])
def test_earlier_state_neither_causes_nor_hides_failure(tmp_path, runtime):
    model = write_square_model(tmp_path / "model", [-1])
    settings = Settings(out=tmp_path / "out", init_script=SCRIPTS / "counts_models.js")
    with open_session(settings) as session:
        statuses = [
            gate_in_session(session, model, {"x": x}, {"y": x * x}, [runtime])[runtime].status
            for x in map(generate_floats, (2000, 2001, 2002))
        ]
    assert statuses == ["pass", "pass", "mismatch"]


@pytest.mark.parametrize("name", ["tfjs-cpu", "node-cpu"])
def test_restart_failure_is_reported_as_unavailable(tmp_path, name):
    script = tmp_path / "starts_once.js"
    script.write_text(f"""
        const fs = globalThis.process && (await import("node:fs"));
        const mark = {str(tmp_path / "mark")!r};
        if (fs ? fs.existsSync(mark) : localStorage.mark) throw new Error("not again");
        fs ? fs.writeFileSync(mark, "") : (localStorage.mark = 1);
    """)
    model = read_model(write_square_model(tmp_path / "model"))
    feeds = {"run": {"x": generate_floats(2000)}}
    with open_session(Settings(out=tmp_path / "out", init_script=script)) as session:
        runtime = session.get_runtime(build_default_config(name, session.settings), None)
        run = partial(execute, runtime, BoundModel.from_artifact(model), "a test", feeds)
        run()
        with pytest.raises(UnavailableError, match="not again") as caught:
            run()
    assert caught.value.stage == "check"


@pytest.mark.parametrize(
    ("name", "command_marker"), [("tfjs-cpu", "--type=renderer"), ("node-cpu", "main.mjs")]
)
def test_close_terminates_runtime_until_next_run(tmp_path, name, command_marker):
    existing_processes = set(psutil.Process().children(recursive=True))

    def find_runtime_processes():
        all_processes = psutil.process_iter(["cmdline"])
        new_processes = set(psutil.Process().children(recursive=True)) - existing_processes
        return {
            process
            for process in all_processes
            if process in new_processes
            and command_marker in " ".join(process.info["cmdline"] or ())
        }

    model = read_model(write_square_model(tmp_path / "model"))
    x = generate_floats(2000)
    with open_session(Settings(out=tmp_path / "out")) as session:
        runtime = session.get_runtime(build_default_config(name, session.settings), None)
        runtime.start()
        started_processes = find_runtime_processes()
        assert started_processes
        runtime.close()
        wait_until(lambda: not started_processes & find_runtime_processes())
        outputs = runtime.run(model, {"run": {"x": x}}, "again").outputs
    np.testing.assert_array_equal(outputs["run"]["y"], x * x)


def test_browser_log_contains_frame_console_output(tmp_path):
    settings = Settings(out=tmp_path / "out", init_script=SCRIPTS / "chatters.js")
    model = write_square_model(tmp_path / "model")
    x = generate_floats(2000)
    with open_session(settings) as session:
        gate_in_session(session, model, {"x": x}, {"y": x * x}, ["tfjs-cpu"])
    log = (tmp_path / "out/logs/browser-swiftshader.log").read_text()
    assert [message for message in ("said 7", "thrown later", "404") if message not in log] == []


@pytest.mark.slow
def test_frame_hanging_on_unload_does_not_affect_next_model(tmp_path):
    script = tmp_path / "hangs_at_the_end.js"
    script.write_text('addEventListener("pagehide", () => { for (;;); });')
    model = write_square_model(tmp_path / "model")
    x = generate_floats(2000)
    with open_session(Settings(out=tmp_path / "out", init_script=script, timeout=8)) as session:
        for _ in range(2):
            (result,) = gate_in_session(
                session, model, {"x": x}, {"y": x * x}, ["tfjs-cpu"]
            ).values()
            assert result.status == "pass", result.message
