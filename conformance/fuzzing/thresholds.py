"""The search for the smallest size at which a reduced program fails."""

import bisect
from dataclasses import replace

from conformance.cases import Sizes
from conformance.fuzzing.checks import Check, Checker
from conformance.results import Threshold
from conformance.runner.trial import Trial
from conformance.sweeping.sizes import SweepTarget, search_sizes

# Enough probes to bisect the largest range, after both sides of each known limit.
_PROBE_BUDGET = 32
# Kernels process elements in groups of 2 or 4, so a fault may skip the sizes in between.
_PERIOD = 4


def find_threshold(checker: Checker, failed_check: Check, name: str) -> Threshold | None:
    """Return where the failure starts below the program's size; None if `min_size` fails too.

    Bisection may stop inside a periodic failure, so the sizes at multiples of `_PERIOD` below its
    result are bisected as well.
    """
    (program,) = failed_check.programs
    config = failed_check.config

    def fails_at_size(size: int) -> bool:
        result = checker.check_program(replace(program, size=size), config).result
        return result.status == failed_check.result.status

    def build_trials(sizes: Sizes) -> list[Trial]:
        return [checker.build_trial(replace(program, size=sizes["n"]))]

    def find_last_threshold(low: int, high: int) -> Threshold | None:
        target = SweepTarget(
            name, checker.toolchain.name, [config], build_trials, {}, finds_last_threshold_only=True
        )
        sizes = {"n": range(low, high + 1)}
        records = search_sizes(checker.session, target, sizes, _PROBE_BUDGET, is_grid=False)
        thresholds = [record for record in records if isinstance(record, Threshold)]
        return max(thresholds, key=lambda record: int(record.above), default=None)

    min_size = program.min_size
    if fails_at_size(min_size):
        return None
    threshold = find_last_threshold(min_size, program.size)
    if not threshold:
        return None
    periodic_sizes = range(int(threshold.above) - _PERIOD, min_size, -_PERIOD)[::-1]
    if not periodic_sizes or not fails_at_size(periodic_sizes[-1]):
        return threshold
    first_failing_size = periodic_sizes[bisect.bisect_left(periodic_sizes, True, key=fails_at_size)]
    first_failing_size = next(
        filter(
            fails_at_size,
            range(max(first_failing_size - _PERIOD, min_size) + 1, first_failing_size + 1),
        )
    )
    return find_last_threshold(first_failing_size - 1, first_failing_size)
