"""Explanations of a threshold, derived from the probes on its two sides."""

import math
from collections.abc import Sequence

from conformance.errors import get_first_line
from conformance.formats.limits import Limit, describe_crossing
from conformance.results import Result
from conformance.sweeping.probes import Probe, classify_layout, is_reshaped

_MAX_TEXTURES = 2


def explain_sizes(
    column: str, changes: Sequence[str], below: Probe, above: Probe, limits: Sequence[Limit]
) -> str:
    """Describe how `below` and `above` differ on `column`, and cite the matching `limits`."""
    below_result = below.get_result(column)
    above_result = above.get_result(column)
    assert below_result is not None
    assert above_result is not None
    sentences = [explain_verdict(below_result, above_result)]
    if "graph" in changes:
        below_ops = below.get_ops(below_result)
        above_ops = above.get_ops(above_result)
        op_changes = [
            f"{verb} {', '.join(sorted(ops))}"
            for verb, ops in (("gains", above_ops - below_ops), ("loses", below_ops - above_ops))
            if ops
        ]
        sentences.append(f"The graph {' and '.join(op_changes)}.")
    if below_result.gpu_calls is not None and above_result.gpu_calls is not None:
        sentences.append(
            f"GPU calls: {below_result.gpu_calls} below, {above_result.gpu_calls} above."
        )
    if below_result.evidence.get("textures") or above_result.evidence.get("textures"):
        below_textures = _describe_textures(below_result)
        above_textures = _describe_textures(above_result)
        sentences.append(f"Textures: {below_textures} below; {above_textures} above.")
    for side, result in (("below", below_result), ("above", above_result)):
        if calls := result.evidence.get("custom_calls"):
            sentences.append(f"The HLO {side} calls {', '.join(calls)}.")

    evidence_kinds = _get_evidence_kinds(changes, below_result, above_result)
    matches = []
    for limit in limits:
        if limit.evidence_kind not in evidence_kinds:
            continue
        crossing = describe_crossing(limit, below.io_tensors, above.io_tensors)
        crossing = crossing or _describe_intermediate_crossing(limit, below, above)
        if crossing:
            matches.append(f"Known limit: {limit.effect}, and here {crossing}.")
    return " ".join([*sentences, *(matches or ["No known limit matches."])])


def _get_evidence_kinds(changes: Sequence[str], below: Result, above: Result) -> set[str]:
    """Return the evidence kinds that a runtime or converter limit could account for."""
    if "verdict" not in changes:
        return set(changes)
    failures = [result for result in (below, above) if result.status != "pass"]
    if not all(result.is_localizable for result in failures):
        return set()
    evidence_kinds = set(changes)
    if all(result.gpu_calls for result in failures):
        evidence_kinds |= {"gpu", "calls"} if below.gpu_calls != above.gpu_calls else {"gpu"}
    return evidence_kinds


def explain_verdict(below: Result, above: Result) -> str:
    if below.status == above.status == "pass":
        return (
            "Both sides pass, but on different paths, so a test of one says nothing of the other."
        )
    if below.status == above.status:
        return f"Both sides give {below.status}."
    failure = below if above.status == "pass" else above
    cause = get_first_line(failure.message).rstrip(".") if failure.message else failure.stage
    return f"The verdict goes from {below.status} to {above.status} ({cause})."


def _describe_intermediate_crossing(limit: Limit, below: Probe, above: Probe) -> str | None:
    """Describe how an intermediate tensor crosses `limit`, or return None."""
    is_same_program = len(below.intermediates) == len(above.intermediates)
    return (
        describe_crossing(limit, below.intermediates, above.intermediates)
        if is_same_program
        else None
    )


def _describe_textures(result: Result) -> str:
    textures = result.evidence.get("textures", [])
    ranked = sorted(textures, key=lambda t: (is_reshaped(t), math.prod(t["shape"])), reverse=True)
    descriptions = [
        f"{texture['shape']} as {texture['texture'][0]}x{texture['texture'][1]} "
        f"{classify_layout([texture])}"
        for texture in ranked[:_MAX_TEXTURES]
    ]
    return ", ".join(descriptions) or "none"
