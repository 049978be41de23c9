"""The time and memory of comparing two large tensors, against np.allclose.

Times are CPU times, and each ratio is of two runs made back to back, so other load matters little.
"""

import argparse
import statistics
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from conformance.artifacts import Array
from conformance.compare import Tolerance, compare
from conformance.compare.noise import Noise

MAX_TIME_RATIO = 3
MAX_MEMORY_RATIO = 2


def generate_pairs(side: int) -> Iterator[tuple[str, str | None, Array, Array, Noise]]:
    """Yield a name, the expected error pattern, the actual and expected arrays, and their noise."""
    rng = np.random.default_rng(0)
    exact = rng.standard_normal((side, side))
    expected = exact.astype(np.float32)
    correct = (exact + 2e-7 * rng.standard_normal(exact.shape)).astype(np.float32)
    noise = Noise("sigma", np.full_like(expected, 2e-7))
    yield "passes", None, correct, expected, noise

    causal = np.tri(side, dtype=bool)
    yield (
        "passes, half masked",
        None,
        *(np.where(causal, x, -1e30) for x in (correct, expected)),
        noise,
    )

    single_error = correct.copy()
    single_error[side // 2, side // 3] += 0.01
    yield "one element wrong", "isolated", single_error, expected, noise
    yield "all zeros", "all-zero", np.zeros_like(correct), expected, noise
    yield "all scaled", "scaled", correct * np.float32(1.01), expected, noise
    yield "all shifted", "permuted", np.roll(correct, 1), expected, noise


def measure_cpu_seconds(function: Callable[[], object]) -> float:
    start = time.process_time()
    function()
    return time.process_time() - start


def measure_peak_bytes(function: Callable[[], object]) -> int:
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=4096, help="the tensors are SIDE by SIDE")
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()

    print("| Pair | Measured noise | np.allclose | Time ratio | Memory ratio |")
    print("|---|---|---|---|---|")
    meets_targets = True
    for name, pattern, actual, expected, noise in generate_pairs(options.side):
        for measured in (None, noise):
            run_compare = partial(compare, "y", actual, expected, Tolerance(noise=measured))
            run_allclose = partial(np.allclose, actual, expected)
            actual_pattern = run_compare().pattern
            if actual_pattern != pattern:
                raise SystemExit(f"{name}: the pattern is {actual_pattern}, not {pattern}")
            times = [
                (measure_cpu_seconds(run_compare), measure_cpu_seconds(run_allclose))
                for _ in range(options.repeats)
            ]
            time_ratio = statistics.median(first / second for first, second in times)
            baseline = statistics.median(second for _, second in times)
            memory_ratio = measure_peak_bytes(run_compare) / (actual.nbytes + expected.nbytes)
            meets_targets &= time_ratio <= MAX_TIME_RATIO and memory_ratio <= MAX_MEMORY_RATIO
            print(
                f"| {name} | {'no' if measured is None else 'yes'} | {baseline * 1000:.0f} ms "
                f"| {time_ratio:.1f} | {memory_ratio:.2f} |",
                flush=True,
            )
    return 0 if meets_targets else 1


if __name__ == "__main__":
    sys.exit(main())
