"""Predicting which LiteRT failures `fix` can repair, given that it has no rewrites of ops."""

from conformance.errors import SEQUENCE_STAGES
from conformance.formats.litert.error_patterns import FIXED_SIZE_HINT
from conformance.report_types import DYNAMIC_SHAPE_CAUSE, QUANTIZATION
from conformance.results import Result


def may_be_repairable(result: Result) -> bool:
    """Return whether float weights, fixed shapes or disabling XNNPACK could fix `result`."""
    if result.culprits:
        return any(
            culprit["op"] == DYNAMIC_SHAPE_CAUSE
            or culprit["blame"].startswith(QUANTIZATION)
            or culprit["blame"].endswith("XNNPACK")
            for culprit in result.culprits
        )
    if result.status == "unsupported":
        return FIXED_SIZE_HINT in result.message
    # Outputs have metrics only if the model is quantized or has a required bound.
    outputs_with_metrics = (
        output for output in result.outputs if output.measures and not output.compared_with
    )
    if result.status == "mismatch" and any(outputs_with_metrics):
        return True
    # Only `explain` can tell whether XNNPACK caused an exception.
    return result.runtime == "litert" and (
        result.stage in SEQUENCE_STAGES or result.cause != "error"
    )
