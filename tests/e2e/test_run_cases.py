"""Supported function signatures, file layouts and toolchains of user cases."""

import sys

import pytest

from conformance.toolchains.installers.environments import ensure_managed_python
from tests.support.cli import run_conformance, write_cases

SIGNATURE_CASES = """
    @case
    def twelve_alike():
        return lambda x: tuple(x * (i + 1) for i in range(12)), (floats(3),)

    @case
    def passed_through():
        def fn(x, unused, y):
            total = x - y
            return x, total, total, 3.0, None
        return fn, (floats(3), floats(2), floats(3))

    @case
    def trees():
        def fn(Batch, k):
            return {"scaled": {"a/b": Batch["Image"] * k}, "k": k + 1, "mask": ~Batch["mask"]}
        return fn, ({"Image": floats(4, 2), "mask": jax.ShapeDtypeStruct((4,), bool)}, 2.5)

    @case(x64=True)
    def doubles():
        return lambda x: x / 3, (np.array([1.0, 1e-9]),)

    @case
    def jitted_and_called():
        fn = jax.jit(lambda x, gain=np.random.rand(): jnp.cumsum(x) * gain)
        fn(jnp.ones(3))
        return fn, (floats(3),)
"""


@pytest.fixture(scope="module")
def signatures_outcome(tmp_path_factory):
    directory = tmp_path_factory.mktemp("shapes")
    write_cases(directory / "cases.py", SIGNATURE_CASES)
    toolchains = ["--toolchain", "current", "--toolchain", "legacy"]
    runtimes = ["--runtimes", "jax-jit,tf-cpu,onnxruntime,node-cpu"]
    return run_conformance(directory, "run", "cases.py", *toolchains, *runtimes)


@pytest.mark.slow
def test_every_signature_passes_on_every_toolchain_and_runtime(signatures_outcome):
    failed = {
        (result["toolchain"], result["runtime"])
        for result in signatures_outcome.list_results()
        if result["status"] != "pass"
    }
    assert not failed, signatures_outcome.out


@pytest.mark.slow
def test_outputs_are_named_by_pytree_path(signatures_outcome):
    result = signatures_outcome.get_result(case="trees", runtime="jax-jit", toolchain="current")
    assert [output["name"] for output in result["outputs"]] == ["k_1", "mask", "scaled_a_b"]


@pytest.mark.slow
def test_float64_downcast_is_noted(signatures_outcome):
    result = signatures_outcome.get_result(case="doubles", runtime="node-cpu", toolchain="legacy")
    assert result["notes"] == ["float64 became float32 in x, output_0"]


def test_case_directories_can_have_modules_with_same_name(cli, tmp_path):
    for name, size in (("a", 2), ("b é", 5)):
        body = "import model\n@case\ndef net(): return jnp.exp, (floats(model.SIZE),)"
        write_cases(tmp_path / name / "random.py", body)
        (tmp_path / name / "model.py").write_text(f"SIZE = {size}")
    (tmp_path / "b é" / "__init__.py").touch()
    (tmp_path / "train.py").write_text("raise SystemExit('not a case file')")
    outcome = cli("run", ".", "--runtimes", "jax-jit")
    sizes = {result["case"]: result["outputs"][0]["elements"] for result in outcome.list_results()}
    assert sizes == {"a/random.py::net": 2, "b é/random.py::net": 5}
    assert outcome.code == 0


def test_user_toolchain_is_used_unmodified(cli, tmp_path):
    body = """
        @case
        def isolated():
            import importlib.util
            assert importlib.util.find_spec("playwright") is None
            return jnp.exp, (floats(3),)
    """
    write_cases(tmp_path / "cases.py", body)
    python = ensure_managed_python("legacy", (), print)
    outcome = cli("run", "cases.py", "--toolchain", python, "--runtimes", "jax-jit")
    assert outcome.get_result(toolchain=str(python), status="pass")["versions"]["jax"] == "0.4.30"


def test_toolchain_without_jax_prints_install_command(cli, tmp_path):
    write_cases(tmp_path / "cases.py", "")
    outcome = cli("run", "cases.py", "--toolchain", sys.executable, "--runtimes", "jax-jit")
    assert f"{sys.executable} -m pip install jax" in outcome.out
    assert outcome.code == 3
    assert outcome.get_statuses() == {"jax-jit": "unavailable"}


@pytest.mark.slow
def test_with_option_adds_package_to_toolchain_copy(cli, tmp_path):
    write_cases(tmp_path / "cases.py", "import einops\nf = case(lambda: (jnp.exp, (floats(3),)))")
    options = ["cases.py", "--toolchain", "legacy", "--runtimes", "jax-jit"]
    assert cli("run", *options, "--with", "einops").get_result()["versions"]["jax"] == "0.4.30"
    cli("run", *options).assert_refused("einops", "--with")


LONG_REDUCE_MAX_CASE = """
    @case
    def largest():
        x = np.arange(3 * 8192, dtype=np.float32).reshape(3, 8192)
        x[1, 77] = np.nan
        return lambda x: jnp.max(x, axis=1), (x,)
"""


def test_reference_preserves_nan_that_xla_kernel_library_drops(cli, tmp_path):
    file = write_cases(tmp_path / "cases.py", LONG_REDUCE_MAX_CASE)
    assert cli("run", file, "--runtimes", "node-cpu").get_statuses() == {"node-cpu": "pass"}
