import json
import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest

from conformance.artifacts import Artifact
from conformance.errors import UnavailableError, UnsupportedError
from conformance.formats.onnx import adapter
from conformance.formats.onnx.format import ONNX
from conformance.formats.onnx.known_answer import build_known_answer_model
from conformance.formats.onnx.placement import CUDA, list_executed_nodes
from conformance.report import reproducers
from conformance.results import Result
from conformance.runtimes import cuda
from conformance.toolchains.installers.environments import PINS_DIRECTORY, ensure_managed_python
from tests.support.cli import MODELS, ROOT, build_environment
from tests.support.models import generate_floats

CUDA_RUNTIMES = ["jax-gpu", "tf-gpu", "onnxruntime-cuda"]


def has_gpu():
    try:
        return bool(cuda.query_gpu())
    except UnavailableError:
        return False


def test_cuda_runtimes_are_unavailable_without_gpu(cli):
    outcome = cli(
        "doctor", "--runtimes", ",".join(CUDA_RUNTIMES), env={"CUDA_VISIBLE_DEVICES": "-1"}
    )
    assert outcome.get_statuses() == dict.fromkeys(CUDA_RUNTIMES, "unavailable")
    assert outcome.code == 3


def test_ptxas_version_follows_xla_flags(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    ptxas = tmp_path / "bin/ptxas"
    ptxas.write_text(
        f"#!{shutil.which('sh')}\necho 'Cuda compilation tools, release 11.8, V11.8.89'"
    )
    ptxas.chmod(0o755)
    monkeypatch.setenv("XLA_FLAGS", f"--xla_gpu_cuda_data_dir={tmp_path}")
    assert cuda.get_library_versions()["ptxas"].startswith("11.8.89")


@pytest.fixture(scope="module", params=["current", pytest.param("legacy", marks=pytest.mark.slow)])
def placement_results(request, tmp_path_factory):
    python = ensure_managed_python(request.param, (), print)
    directory = tmp_path_factory.mktemp("saved")
    command = [python, "-m", "tests.support.tensorflow_on_two_cpus", directory]
    no_gpu_environment = build_environment(CUDA_VISIBLE_DEVICES=-1)
    process = subprocess.run(
        command, cwd=ROOT, env=no_gpu_environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout.splitlines()[-1])


@pytest.mark.parametrize(
    ("model", "count"),
    {
        "plain": 2,
        "nothing": 0,
        "jax2tf": 1,
        "compiled": 1,
        "loop": 1,
        "call": 1,
        "shapes": 1,
        "pinned shapes": 1,
    }.items(),
)
def test_tensorflow_counts_gpu_ops(placement_results, model, count):
    assert placement_results[model] == {"gpu_calls": count}


@pytest.mark.parametrize(
    ("model", "ops"),
    {
        "pinned": "Sin",
        "pinned in a call": "Sin",
        "pinned in a call that stays": "Sin",
        "pinned in a loop": "Sin",
        "pinned in a branch": "Sin",
        "pinned integers": "Abs",
        "no kernel in a call": "AsString, StringToNumber",
    }.items(),
)
def test_tensorflow_rejects_cpu_placement(placement_results, model, ops):
    assert placement_results[model] == f"TensorFlow ran {ops} on the CPU, not on the GPU"


def test_tensorflow_warns_of_host_int32_ops_without_counting_them(placement_results):
    (warning,) = placement_results["int32"]["warnings"]
    assert "Abs, AddV2" in warning
    assert placement_results["int32"]["gpu_calls"] == 1


SHAPE_ARITHMETIC = """
    shaped (float[n] x) => (float[m, 2] y) <int64[1] two = {2}> {
        size = Shape(x)
        half = Div(size, two)
        shape = Concat<axis = 0>(half, two)
        count = Cast<to = 1>(size)
        scale = Sqrt(count)
        scaled = Mul(x, scale)
        waved = Sin(scaled)
        y = Reshape(waved, shape)
    }"""
BRANCHES = """
    branches (float[n] x, bool flag) => (float[n] y) {
        waved = Cos(x)
        y = If(flag) <
            then_branch = yes () => (float[n] a) { a = Sin(waved) },
            else_branch = no () => (float[n] b) { b = Tanh(waved) }
        >
    }"""
SHAPE_OPS = {"Div", "Concat", "Cast", "Sqrt"}


@pytest.fixture
def load_on_fake_gpu(tmp_path, monkeypatch):
    """Return a function that loads a model in the CUDA adapter, using real CPU provider profiles.

    Nodes are relabeled as CUDA nodes unless their op is in `cpu_ops`. A MemcpyToHost node is
    added for each node whose op is in `copied_ops`.
    """

    def load(model_text, cpu_ops=(), copied_ops=()):
        def list_relabeled_nodes(profile):
            nodes = [
                node if node.op in cpu_ops else replace(node, provider=CUDA)
                for node in list_executed_nodes(profile)
            ]
            return nodes + [replace(n, op="MemcpyToHost") for n in nodes if n.op in copied_ops]

        monkeypatch.setattr(adapter, "CUDA", "CPUExecutionProvider")
        monkeypatch.setattr(adapter, "list_executed_nodes", list_relabeled_nodes)
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
        model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 17]>' + model_text)
        onnx.save(model, tmp_path / "model.onnx")
        cuda_adapter = adapter.Adapter(True, build_known_answer_model(), "ORT_DISABLE_ALL")
        evidence = {}
        description = {"path": str(tmp_path / "model.onnx"), "outputs": ["y"]}
        return cuda_adapter.load(description, {}, evidence), evidence

    return load


def test_onnxruntime_allows_shape_arithmetic_on_cpu(load_on_fake_gpu, tmp_path):
    run, evidence = load_on_fake_gpu(SHAPE_ARITHMETIC, SHAPE_OPS)
    assert [run({"x": generate_floats(n)})["y"].shape for n in (6, 4000)] == [(3, 2), (2000, 2)]
    assert evidence == {"gpu_calls": 2}
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


def test_onnxruntime_does_not_count_view_ops(load_on_fake_gpu):
    run, evidence = load_on_fake_gpu("view (float[n] x) => (float[n, 1] y) { y = Flatten(x) }")
    run({"x": generate_floats(6)})
    assert evidence == {"gpu_calls": 0}


@pytest.mark.parametrize("dtype", ["float", "double", "int32", "int64", "uint8", "float16", "bool"])
def test_onnxruntime_rejects_input_processed_on_cpu(load_on_fake_gpu, dtype):
    model_text = f"tiny ({dtype}[2] x) => ({dtype}[4] y) {{ y = Concat<axis = 0>(x, x) }}"
    run, _ = load_on_fake_gpu(model_text, {"Concat"})
    with pytest.raises(UnsupportedError, match="ran Concat on the CPU"):
        run({"x": np.ones(2, "float32" if dtype == "float" else dtype)})


@pytest.mark.parametrize(("size", "copied_ops"), [(3, {"Concat"}), (4000, ())])
def test_onnxruntime_rejects_copied_or_large_tensors_on_cpu(load_on_fake_gpu, size, copied_ops):
    model_text = (
        "twice (float[n] x) => (float[m] y) { both = Concat<axis = 0>(x, x) y = Sin(both) }"
    )
    run, _ = load_on_fake_gpu(model_text, {"Sin"}, copied_ops)
    with pytest.raises(UnsupportedError, match="ran Sin on the CPU"):
        run({"x": generate_floats(size)})


def test_onnxruntime_rejects_cpu_branch_taken_in_later_run(load_on_fake_gpu):
    run, evidence = load_on_fake_gpu(BRANCHES, {"Tanh"})
    run({"x": generate_floats(6), "flag": np.array(True)})
    assert evidence == {"gpu_calls": 2}
    with pytest.raises(UnsupportedError, match="ran Tanh on the CPU"):
        run({"x": generate_floats(6), "flag": np.array(False)})


def test_cuda_load_failure_names_library(monkeypatch):
    cause = "libcublasLt.so.13: cannot open shared object file: No such file or directory"
    create_cpu_session = onnxruntime.InferenceSession

    def fall_back_to_cpu(model, *_, **__):
        library = "libonnxruntime_providers_cuda.so"
        os.write(2, f"FAIL : Failed to load library {library} with error: {cause}\n".encode())
        return create_cpu_session(model)

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA])
    monkeypatch.setattr(onnxruntime, "InferenceSession", fall_back_to_cpu)
    with pytest.raises(UnavailableError, match=f"did not start: {cause};"):
        adapter.Adapter(True, build_known_answer_model())


def read_pins(toolchain):
    lines = (PINS_DIRECTORY / f"{toolchain}.txt").read_text().splitlines()
    return {tuple(line.split(" ;")[0].split("==")) for line in lines}


def test_cuda_pins_all_target_cuda_12():
    pins = dict(read_pins("cuda"))
    libraries = [name for name in pins if name.startswith(("nvidia-", "jax-cuda"))]
    assert {"jax-cuda12-plugin", "nvidia-cudnn-cu12", "nvidia-curand-cu12"} <= set(libraries)
    # Most of CUDA 13's wheels have no CUDA version in their names.
    assert [name for name in libraries if not re.search("-cu(da)?12", name)] == []
    assert int(pins["onnxruntime-gpu"].split(".")[1]) < 27
    assert "onnxruntime" not in pins


def test_cuda_toolchain_differs_from_current_only_in_cuda_packages():
    added_packages = {name for name, _ in read_pins("cuda") - read_pins("current")}
    assert {name for name in added_packages if not re.match("nvidia-|jax-cuda", name)} == {
        "onnxruntime-gpu"
    }
    required_packages = re.findall(
        r"^[\w-]+", (PINS_DIRECTORY / "current.in").read_text().replace("_", "-"), re.M
    )
    assert set(required_packages) - set(dict(read_pins("cuda"))) == {"onnxruntime"}


def run_reproducer(directory, route, *, on_gpu):
    """Run a Transpose reproducer with the GPU hidden. Only the "stored" route mismatches."""
    result = Result(case="transpose", runtime="any", status="mismatch", stage="compare")
    diagnosis = reproducers.Diagnosis({"op": "Transpose", "blame": "any"}, result, result)
    x = np.ones((64, 64), np.float32)
    checks = {"y": reproducers.OutputCheck(2 * x, 0, 0)}
    if route == "stored":
        (directory / "model.onnx").write_bytes(build_known_answer_model().tobytes())
        model = Artifact("onnx", directory / "model.onnx")
        script = reproducers.render_script(
            ONNX.localization.reproducer_template,
            diagnosis,
            checks,
            on_gpu=on_gpu,
            model=model.path.read_bytes(),
            feed={"x": x},
            nodes=[],
        )
    else:
        empty_sections = {"imports": [], "x64": False, "definitions": [], "constants": {}}
        program = reproducers.render_program_source(
            inputs={"x": x}, statements=[("y = x.T", None)], outputs=["y"], **empty_sections
        )
        script = reproducers.render_script(
            f"formats/{route.split()[0]}.py.jinja",
            diagnosis,
            checks,
            on_gpu=on_gpu,
            program=program,
        )
    (directory / "script.py").write_text(script)
    python = ensure_managed_python(
        "legacy" if route.endswith(("tf2onnx", "legacy")) else "current", (), print
    )
    no_gpu_environment = build_environment(CUDA_VISIBLE_DEVICES=-1)
    return subprocess.run(
        [python, directory / "script.py"], env=no_gpu_environment, capture_output=True, text=True
    )


EXPORT_ROUTES = [
    "savedmodel/jax2tf",
    "savedmodel/jax2tf on legacy",
    "onnx/jax2onnx",
    "onnx/tf2onnx",
]
ROUTES = [
    "stored",
    "jax/jit",
    *(pytest.param(route, marks=pytest.mark.slow) for route in EXPORT_ROUTES),
]


@pytest.mark.parametrize("route", ROUTES)
def test_gpu_reproducer_refuses_to_run_on_cpu(tmp_path, route):
    process = run_reproducer(tmp_path, route, on_gpu=True)
    assert process.returncode == 2, process.stdout + process.stderr
    assert "needs an NVIDIA GPU" in process.stdout
    assert "REPRODUCED" not in process.stdout


@pytest.mark.parametrize("route", ROUTES)
def test_cpu_reproducer_runs(tmp_path, route):
    process = run_reproducer(tmp_path, route, on_gpu=False)
    exit_code, verdict = (1, "REPRODUCED (wrong)") if route == "stored" else (0, "Not reproduced")
    assert process.returncode == exit_code, process.stdout + process.stderr
    assert verdict in process.stdout, process.stdout + process.stderr


@pytest.mark.slow
@pytest.mark.skipif(not has_gpu(), reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("runtime", CUDA_RUNTIMES)
def test_incident_cases_pass_on_gpu(cli, runtime):
    toolchain = os.environ.get("CONFORMANCE_CUDA_PYTHON", "cuda")
    outcome = cli("run", MODELS / "incidents.py", "--toolchain", toolchain, "--runtimes", runtime)
    assert outcome.code == 0, outcome.out
    assert {"cuda", "cudnn", "ptxas", "nvidia-driver"} <= set(outcome.list_results()[0]["versions"])
    if runtime != "jax-gpu":
        assert any(result["gpu_calls"] for result in outcome.list_results())
