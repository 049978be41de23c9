import numpy as np
import pytest

from conformance.toolchains.installers.environments import ensure_managed_python
from conformance.workers.processes import run_tool
from tests.support.cli import MODELS, ROOT, write_cases

ONE_CASE = "net = case(lambda: (lambda x: {'double': 2 * x}, (floats(3),)))"


@pytest.mark.slow
@pytest.mark.parametrize("toolchain", ["current", "legacy"])
def test_saved_model_is_lowered_for_cpu_and_cuda(cli, tmp_path, toolchain):
    write_cases(tmp_path / "cases.py", ONE_CASE)
    outcome = cli(
        "export", "cases.py", "--to", "savedmodel", "--dir", "out", "--toolchain", toolchain
    )
    assert outcome.code == 0, outcome.err
    script = ROOT / "tests/support/print_platforms.py"
    platforms = run_tool(
        [ensure_managed_python(toolchain, (), print), script, tmp_path / "out"], "read it"
    )
    assert platforms.split() == ["CPU", "CUDA"]
    inputs, expected = (np.load(tmp_path / "out" / name) for name in ("inputs.npz", "expected.npz"))
    np.testing.assert_array_equal(expected["double"], 2 * inputs["x"])


def test_export_writes_directory_per_size_and_preserves_other_files(cli, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/notes.txt").write_text("mine")
    target = f"{MODELS}/incidents.py::outer"
    assert cli("export", target, "--to", "tfjs", "--dir", "out", "--toolchain", "legacy").code == 0
    assert np.load(tmp_path / "out/outer-n160/expected.npz")["output_0"].shape == (160, 160)
    assert (tmp_path / "out/outer-n159/model.json").exists()
    assert (tmp_path / "out/notes.txt").read_text() == "mine"


def test_failed_export_writes_nothing(cli, tmp_path):
    write_cases(tmp_path / "cases.py", "net = case(lambda: 1 / 0)")
    outcome = cli("export", "cases.py", "--to", "onnx", "--dir", "out")
    assert outcome.code == 1
    assert not (tmp_path / "out").exists()
    assert "ZeroDivisionError" in outcome.err


def test_export_rejects_unknown_format(cli):
    cli("export", MODELS, "--to", "tflite", "--dir", "out").assert_refused(
        "tfjs", "onnx", "savedmodel"
    )
