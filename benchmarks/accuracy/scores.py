"""Each rule's false alarms on correct models, and its detection of planted faults."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from polygraphy.comparator import IterationResult, SimpleCompareFunc
from polygraphy.logger import G_LOGGER

from conformance.artifacts import Array

CLEAR_FAULT_SIGMAS = 50
LARGE_FAULT_FRACTION = 0.01
MIN_DETECTION_RATE = 0.99
MAX_UNDECIDED_RATE = 0.03


def _is_accepted_by_polygraphy(actual: Array, expected: Array) -> bool:
    results = (IterationResult({"y": np.atleast_1d(array)}) for array in (actual, expected))
    with G_LOGGER.verbosity(G_LOGGER.CRITICAL):
        return bool(SimpleCompareFunc()(*results)["y"])


PEER_RULES = {"Polygraphy": _is_accepted_by_polygraphy, "np.allclose": np.allclose}


@dataclass(frozen=True)
class Record:
    """One gate of one model on one runtime."""

    model: str
    precision: str
    column: str
    fault: str | None
    # The result's status, or "loss" for a mismatch that is blamed on quantization.
    status: str
    message: str
    # False if the runtime raised, so that no rule had anything to compare.
    has_outputs: bool
    rejecting_rules: list[str]
    # The fault's largest change of an element: in the correct model's sigmas, and over its scale.
    sigma_distance: float = 0
    scale_distance: float = 0

    @property
    def is_rejected(self) -> bool:
        return self.status in ("mismatch", "loss")


class Scores:
    """The counts for the records of one precision."""

    def __init__(self, records: Sequence[Record]) -> None:
        records = [record for record in records if record.has_outputs]
        faulty = [record for record in records if record.fault]
        self.correct = [record for record in records if not record.fault]
        self.false_alarms = [record for record in self.correct if record.status == "mismatch"]
        self.losses = [record for record in self.correct if record.status == "loss"]
        self.undecided = [record for record in self.correct if record.status == "unavailable"]
        self.clear_faults = [
            fault for fault in faulty if fault.sigma_distance >= CLEAR_FAULT_SIGMAS
        ]
        self.missed_faults = [fault for fault in self.clear_faults if not fault.is_rejected]
        self.large_faults = [
            fault for fault in faulty if fault.scale_distance >= LARGE_FAULT_FRACTION
        ]
        self.passed_large_faults = [fault for fault in self.large_faults if fault.status == "pass"]

    @property
    def meets_targets(self) -> bool:
        return (
            not self.false_alarms
            and len(self.undecided) <= MAX_UNDECIDED_RATE * len(self.correct)
            and len(self.missed_faults) <= (1 - MIN_DETECTION_RATE) * len(self.clear_faults)
        )

    def format_table(self) -> str:
        groups = (self.correct, self.clear_faults, self.large_faults)
        rows = [
            ["Rule", "False alarms", f"Faults of {CLEAR_FAULT_SIGMAS} sigmas caught", "Of 1%"],
            ["---"] * 4,
        ]
        counts_by_rule = {
            "Ours": [len(self.false_alarms)]
            + [sum(record.is_rejected for record in group) for group in groups[1:]]
        }
        for rule in PEER_RULES:
            counts_by_rule[rule] = [
                sum(rule in record.rejecting_rules for record in group) for group in groups
            ]
        for rule, counts in counts_by_rule.items():
            pairs = zip(counts, groups, strict=True)
            rows.append([rule, *(f"{count} of {len(group)}" for count, group in pairs)])
        return "\n".join(f"| {' | '.join(row)} |" for row in rows)
