"""docs/primitives.md, from the record of a whole run."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase

from benchmarks.primitives.suite import Harness, Record

GPUS = ("tfjs-webgl", "tfjs-webgpu")
TFJS = ("node-cpu", "node-wasm", *GPUS)
LOWERED = (*TFJS, "litert")
RUNTIMES = (*TFJS, "onnxruntime", "litert")

# Harnesses on which tfjs differs from JAX although no rule is at fault, by a pattern of the name.
EXPLAINED = {
    "sort_multiple_arrays_*_isstable_False_*": (
        "The sort is not stable and its keys repeat, so JAX leaves the order open. The export "
        "gives the stable order, and XLA another."
    ),
    "top_k_sort_inf_nan_*": (
        "XLA ranks a NaN whose sign bit is set below every number. tfjs cannot read that bit, "
        "so the export ranks every NaN highest."
    ),
}
# The same for faults of the GPU backends. These apply to no other runtime.
EXPLAINED_ON_GPUS = {
    "div_singularity_*": "WebGL's `RealDiv` returns 1 for equal operands, even 0 or infinity.",
    "log1p_*": (
        "The shader is `log(1 + x)` with no test of the sign. Under -1 that is undefined, and "
        "SwiftShader gives a number where JAX gives NaN."
    ),
    "shift_right_logical_*": "The results are past 2^24, and a GPU's int32 goes through float32.",
}

_STATUSES = ("pass", "unsupported", "mismatch", "error")
_PACKAGES = ("jax", "tensorflow", "tfjs", "node", "jax2onnx", "onnxruntime", "ai-edge-litert")
_INTRODUCTION = """\
# Primitives by runtime

`make primitives` writes this page. It takes the operator suite in JAX's wheel
(`jax._src.internal_test_util.test_harnesses`): the {count:,} float32, int32 and bool harnesses that
run on the CPU. Each goes through `conformance run` on the `current` toolchain, with the suite's own
arguments and the default tolerance. The tfjs columns and `litert` use [the lowering](lowering.md),
and `onnxruntime` uses jax2onnx. WebGL and WebGPU run on SwiftShader with tfjs's default flags,
under which a small op may stay on the CPU. Only the lowering's mismatches are diagnosed here.
Every message is in `conformance-report/primitives/outcomes.json`.

Versions: {versions}.
"""


def find_explanation(harness: Harness, runtimes: Sequence[str]) -> str | None:
    explanations = EXPLAINED | (EXPLAINED_ON_GPUS if set(runtimes) <= set(GPUS) else {})
    return next(
        (
            explanation
            for name, explanation in explanations.items()
            if fnmatchcase(harness.name, name)
        ),
        None,
    )


def find_lowering_failures(
    harnesses: Sequence[Harness], record: Record
) -> dict[Harness, list[str]]:
    """Return, for each harness, the lowering's runtimes on which it mismatched or raised."""
    failures = defaultdict(list)
    for harness in harnesses:
        for runtime in LOWERED:
            if record.get_status(runtime, harness) in ("mismatch", "error"):
                failures[harness].append(runtime)
    return failures


def list_undiagnosed(harnesses: Sequence[Harness], record: Record) -> list[str]:
    """Return the names of the harnesses that fail the run. An error is never exempt."""
    return [
        harness.name
        for harness, runtimes in find_lowering_failures(harnesses, record).items()
        if not find_explanation(harness, runtimes)
        or any(record.get_status(r, harness) == "error" for r in runtimes)
    ]


def render_page(harnesses: Sequence[Harness], record: Record) -> str:
    versions = ", ".join(f"{p} {record.versions[p]}" for p in _PACKAGES if p in record.versions)
    groups = defaultdict(list)
    for harness in harnesses:
        groups[harness.primitive].append(harness)

    def count_statuses(runtime: str, subset: Sequence[Harness]) -> Counter[str | None]:
        return Counter(record.get_status(runtime, harness) for harness in subset)

    totals = []
    for runtime in RUNTIMES:
        status_counts = count_statuses(runtime, harnesses)
        pass_rate = status_counts["pass"] / len(harnesses)
        cells = [f"{status_counts[status]:,}" for status in _STATUSES]
        totals.append([f"`{runtime}`", f"{pass_rate:.1%}", *cells])
    failures = [
        [
            f"`{harness.name}`",
            ", ".join(runtimes),
            find_explanation(harness, runtimes) or "Not diagnosed.",
        ]
        for harness, runtimes in find_lowering_failures(harnesses, record).items()
    ]
    primitives = [
        [
            f"`{name}`",
            str(len(group)),
            *(_format_cell(count_statuses(runtime, group)) for runtime in RUNTIMES),
        ]
        for name, group in sorted(groups.items())
    ]
    sections = [
        _INTRODUCTION.format(count=len(harnesses), versions=versions),
        "## Totals\n",
        _format_table(["Runtime", "Share that passes", *_STATUSES], totals),
        "## Where the lowering differs from JAX\n",
        _format_table(["Harness", "Runtimes", "Cause"], failures),
        "## Each primitive\n",
        _format_table(
            ["Primitive", "Harnesses", *(f"`{runtime}`" for runtime in RUNTIMES)], primitives
        ),
    ]
    return "\n".join(sections)


def _format_cell(counts: Counter[str | None]) -> str:
    present = [status for status in _STATUSES if counts[status]]
    if len(counts) == 1 and present:
        return present[0]
    return ", ".join(f"{counts[status]} {status}" for status in present)


def _format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])
