import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import psutil
import pytest

from conformance.errors import StepError, TimedOutError, UnavailableError
from conformance.toolchains.toolchain import Toolchain
from conformance.workers.pool import Pool
from conformance.workers.supervisor import Worker
from tests.support.cli import ROOT

CALLS_MODULE = "tests.support.worker_calls"


@pytest.fixture
def pool(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    pool = Pool(tmp_path, jobs=2, timeout=120)
    yield pool
    pool.close()


def get_worker(pool: Pool, start_function: str = "start") -> Worker:
    toolchain = Toolchain("mine", Path(sys.executable), {})
    return pool.get_or_create_worker(
        "test", lambda: toolchain.build_launch_spec(f"{CALLS_MODULE}:{start_function}")
    )


def call_worker(pool, function, **arguments):
    return get_worker(pool).call(
        f"{CALLS_MODULE}:{function}", arguments, stage="run", log_label="a test"
    )


def test_worker_round_trips_tensors_bit_exactly(pool):
    tensors = [
        np.array([np.nan, -np.inf, -0.0], np.float32),
        np.array(2**63 - 1),
        np.zeros((0, 3), bool),
        np.arange(6, dtype=np.complex64).reshape(2, 3).T,
        np.array([1.5], ml_dtypes.bfloat16),
        np.arange(3_000_000),
    ]
    reply = call_worker(pool, "echo", value={"$blob": tensors})
    for sent, received in zip(tensors, reply.value["$blob"], strict=True):
        assert received.dtype == sent.dtype
        assert received.shape == sent.shape
        assert received.tobytes() == sent.tobytes()
    assert reply.log == "noise on stdout\n"


@pytest.mark.parametrize(
    ("function", "error_type", "message", "stage"),
    [
        ("hang", TimedOutError, "timed out after 2 s", "spinning"),
        ("crash", StepError, "killed by SIGSEGV", "run"),
        ("call_sys_exit", StepError, "SystemExit", "run"),
    ],
)
def test_worker_fault_fails_only_current_call(pool, function, error_type, message, stage):
    # Only the hang gets a short timeout, since an import can take seconds on a busy machine.
    default_timeout = pool.timeout
    if function == "hang":
        pool.timeout = 2
    with pytest.raises(error_type, match=message) as raised:
        call_worker(pool, function)
    pool.timeout = default_timeout
    assert raised.value.stage == stage
    assert call_worker(pool, "echo", value=1).value == 1


def test_missing_package_error_includes_install_command(pool):
    with pytest.raises(UnavailableError, match=r"python\S* -m pip install tf-keras"):
        get_worker(pool, "start_with_missing_package").start_and_get_info()


def test_import_error_names_importing_package(pool, tmp_path, monkeypatch):
    site_packages = tmp_path / "site-packages"
    site_packages.mkdir()
    (site_packages / "framework.py").write_text("import its_helper")
    (site_packages / "its_helper.py").write_text("len.name = 1")
    monkeypatch.setenv("PYTHONPATH", str(site_packages))
    worker = pool.get_or_create_worker(
        "test", lambda: Toolchain("mine", Path(sys.executable), {}).build_launch_spec("framework:f")
    )
    with pytest.raises(UnavailableError, match=r"AttributeError: .*, while importing framework$"):
        worker.start_and_get_info()


def test_pool_close_kills_descendants_in_other_sessions(pool):
    child = psutil.Process(call_worker(pool, "start_child").value)
    pool.close()
    assert not child.is_running() or child.status() == psutil.STATUS_ZOMBIE
    assert not pool.scratch.exists()
