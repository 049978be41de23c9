"""Merging of a run and its rerun into one list of results that keeps the failures of both."""

from collections.abc import Sequence
from dataclasses import replace

from conformance.results import FAILURE_STATUSES, Result
from conformance.runner import resize_check

_NONDETERMINISTIC_MESSAGE = (
    "is nondeterministic: it passed on one fresh start, and failed on another"
)


def merge_rerun_results(
    first_results: Sequence[Result], rerun_results: Sequence[Result]
) -> list[Result]:
    """Return `first_results`, plus those of `rerun_results` that differ.

    A step that passed in one run and failed in the other is marked as nondeterministic.
    """
    unmatched_reruns = {(result.column, result.sample): result for result in rerun_results}
    merged = []
    for original in first_results:
        rerun = unmatched_reruns.pop((original.column, original.sample), original)
        passes = [result for result in (original, rerun) if result.status == "pass"]
        failures = [result for result in (original, rerun) if result.status in FAILURE_STATUSES]
        if rerun.status == original.status:
            merged += [original, rerun] if rerun.fails and not original.fails else [original]
        elif passes and failures and rerun.stage != resize_check.STAGE:
            merged += [_mark_nondeterministic(failures[0]), *(r for r in passes if r.fails)]
        else:
            merged += [original, rerun]
    return [*merged, *unmatched_reruns.values()]


def _mark_nondeterministic(failure: Result) -> Result:
    outputs = [
        output.with_pattern("nondeterministic", _NONDETERMINISTIC_MESSAGE)
        for output in failure.outputs
    ]
    return replace(
        failure, outputs=outputs, message=f"It {_NONDETERMINISTIC_MESSAGE}: {failure.message}"
    )
