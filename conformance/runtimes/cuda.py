"""GPU and CUDA version detection, by querying the NVIDIA libraries directly."""

import contextlib
import ctypes
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from conformance.errors import UnavailableError

_COMPUTE_CAPABILITY_MAJOR_ATTRIBUTE = 75
_MIN_TF32_COMPUTE_CAPABILITY = 8
_UNKNOWN_VERSION = "not found"


@dataclass(frozen=True)
class GpuInfo:
    """The first CUDA device and its driver versions."""

    name: str
    has_tf32: bool
    versions: dict[str, str]


def query_gpu() -> GpuInfo:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise UnavailableError("no NVIDIA driver is installed") from None
    device = ctypes.c_int()
    major = ctypes.c_int()
    version = ctypes.c_int()
    error_code = driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), 0)
    if error_code:
        raise UnavailableError(f"the NVIDIA driver finds no GPU (CUDA error {error_code})")
    name = ctypes.create_string_buffer(256)
    driver.cuDeviceGetName(name, len(name), device)
    driver.cuDeviceGetAttribute(ctypes.byref(major), _COMPUTE_CAPABILITY_MAJOR_ATTRIBUTE, device)
    driver.cuDriverGetVersion(ctypes.byref(version))
    release = _capture_stdout(
        "nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"
    ).split()
    versions = {
        "nvidia-driver": release[0] if release else _UNKNOWN_VERSION,
        "cuda-driver": _format_cuda_version(version.value),
    }
    return GpuInfo(name.value.decode(), major.value >= _MIN_TF32_COMPUTE_CAPABILITY, versions)


def get_library_versions() -> dict[str, str]:
    """Return the CUDA, cuDNN and ptxas versions that this process has loaded or would load."""
    versions = {"cuda": _UNKNOWN_VERSION, "cudnn": _UNKNOWN_VERSION, "ptxas": _get_ptxas_versions()}
    if runtime := _load_library("libcudart"):
        encoded_version = ctypes.c_int()
        runtime.cudaRuntimeGetVersion(ctypes.byref(encoded_version))
        versions["cuda"] = _format_cuda_version(encoded_version.value)
    if cudnn := _load_library("libcudnn"):
        parts = [ctypes.c_int() for _ in range(3)]
        for index, part in enumerate(parts):
            cudnn.cudnnGetProperty(index, ctypes.byref(part))
        versions["cudnn"] = ".".join(str(part.value) for part in parts)
    return versions


def _format_cuda_version(encoded_version: int) -> str:
    return f"{encoded_version // 1000}.{encoded_version % 1000 // 10}"


def _find_in_wheels(pattern: str) -> list[str]:
    return [str(path) for entry in sys.path for path in Path(entry).glob(f"nvidia/*/{pattern}")]


def _load_library(stem: str) -> ctypes.CDLL | None:
    """Load the library `stem`: an already mapped copy, else a wheel's, else the system's."""
    mapped_paths = re.findall(rf"/.*/{stem}\.so\S*", Path("/proc/self/maps").read_text())
    # cuDNN is loaded only at the first convolution.
    system_names = [f"{stem}.so{suffix}" for suffix in ("", ".13", ".12", ".9", ".8")]
    for path in [*mapped_paths, *_find_in_wheels(f"lib/{stem}.so*"), *system_names]:
        with contextlib.suppress(OSError):
            return ctypes.CDLL(path)
    return None


def _get_ptxas_versions() -> str:
    """Return the versions of every ptxas that XLA might use; its search order varies by release."""
    data_directories = re.findall(r"--xla_gpu_cuda_data_dir=(\S+)", os.environ.get("XLA_FLAGS", ""))
    candidates = [
        *(f"{root}/bin/ptxas" for root in data_directories),
        *_find_in_wheels("bin/ptxas"),
    ]
    candidates += ["ptxas", "/usr/local/cuda/bin/ptxas"]
    outputs = [_capture_stdout(candidate, "--version") for candidate in candidates]
    versions = [version for text in outputs for version in re.findall(r"\bV(\d[\d.]+)", text)]
    return ", ".join(dict.fromkeys(versions)) or _UNKNOWN_VERSION


def _capture_stdout(program: str, *arguments: str) -> str:
    """Return the stdout of `program`, or "" if it is missing or fails."""
    if shutil.which(program):
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            return subprocess.check_output([program, *arguments], text=True, timeout=30)
    return ""
