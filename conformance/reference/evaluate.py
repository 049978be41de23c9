"""Computing reference outputs with op-by-op JAX on the CPU."""

import contextlib
import hashlib
from collections import OrderedDict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from conformance.artifacts import Tensors
from conformance.errors import UnavailableError
from conformance.reference.file_tracking import track_file_reads
from conformance.reference.fingerprint import compute_program_digests
from conformance.reference.jax_releases import set_default_xla_options
from conformance.reference.noise.measure import measure_noise
from conformance.reference.program import Program, build_program
from conformance.sampling import MAX_DRAWS, is_vacuous
from conformance.workers.serve import describe_exception, report_stage

_REFERENCE_XLA_OPTIONS = {
    # YNNPACK's maximum ignores NaN, and its fusions are among the faults that we test for.
    "xla_cpu_experimental_ynn_fusion_type": "",
    # These two options halve the compile time of an op.
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": 1,
}


def start(kernels: str | None) -> dict[str, str]:
    """Initialize the worker. `kernels` is the directory of the compilation cache, if any."""
    if kernels:
        # Compiling an op takes far longer than running it. Old JAX releases lack some of these
        # options.
        for name, value in (
            ("jax_compilation_cache_dir", kernels),
            ("jax_persistent_cache_min_compile_time_secs", 0),
            ("jax_persistent_cache_min_entry_size_bytes", -1),
        ):
            with contextlib.suppress(AttributeError):
                jax.config.update(name, value)
    set_default_xla_options(_REFERENCE_XLA_OPTIONS)
    return {}


def compute_reference(
    case: dict[str, Any],
    seed: int,
    distribution: str,
    explicit_inputs: Tensors | None,
    shapes: dict[str, list[int]],
) -> dict[str, Any]:
    """Return a sample of inputs and expected outputs.

    The inputs are the case's own, resized to `shapes`. `explicit_inputs` override them.
    Generated inputs are redrawn, a limited number of times, while every output is vacuous.
    """
    program = build_program(**case).resize(shapes)
    report_stage("reference")
    is_generated = explicit_inputs is None and program.generates_inputs
    for draw_index in range(MAX_DRAWS if is_generated else 1):
        inputs = program.generate_inputs(seed, draw_index, distribution)
        inputs |= {
            name: array.astype(inputs[name].dtype)
            for name, array in (explicit_inputs or {}).items()
        }
        expected = evaluate_program(program, inputs)
        if not all(map(is_vacuous, expected.values())):
            break
    return {"inputs": inputs, "expected": expected, "is_generated": is_generated}


def compute_tracked_reference(case: dict[str, Any], **options: Any) -> dict[str, Any]:
    """Return the reference sample, and the project files that computing it read."""
    with track_file_reads(case["file"]) as files:
        sample = compute_reference(case, **options)
    return {"sample": sample, "files": files}


def compute_case_digest(case: dict[str, Any]) -> str:
    """Hash the case's jaxpr with its constants or, if it has none to hash, its outputs."""
    try:
        program = build_program(**case)
    except (OSError, ImportError) as error:
        raise UnavailableError(describe_exception(error)) from error
    if digests := compute_program_digests(program):
        return digests["content"]
    digest = hashlib.sha256()
    for output in evaluate_program(program, program.generate_inputs(0, 0, "normal")).values():
        digest.update(output.tobytes())
    return digest.hexdigest()


def compute_compiled_reference(case: dict[str, Any], seed: int) -> dict[str, Any]:
    """Return a sample from one unoptimized compilation, about 20 times faster than op by op.

    The sample is subject to XLA's faults, so it can only confirm a runtime that shares no code with
    XLA.
    """
    program = build_program(**case)
    report_stage("reference")
    inputs = program.generate_inputs(seed, 0, "normal")
    # Use an OrderedDict, since JAX sorts the keys of a dict.
    lowered = jax.jit(lambda *arrays: OrderedDict(program.call_named(*arrays))).lower(
        *inputs.values()
    )
    outputs = lowered.compile({"xla_backend_optimization_level": 0})(*inputs.values())
    return {
        "inputs": inputs,
        "expected": {name: np.asarray(output) for name, output in outputs.items()},
    }


def compute_noise(
    case: dict[str, Any], inputs: Tensors, expected: Tensors, regime: str
) -> dict[str, Any]:
    return measure_noise(build_program(**case), inputs, expected, regime)


def evaluate_program(program: Program, inputs: Tensors) -> Tensors:
    # Disable jit, or the user's own jit would bring compiler faults into the reference. Convert the
    # inputs to JAX arrays, or NumPy would compute `x @ y`.
    with jax.disable_jit():
        outputs = program.call_named(*map(jnp.array, inputs.values()))
    return {name: np.asarray(output) for name, output in outputs.items()}
