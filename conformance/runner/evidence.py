"""Collect the diagnostic data of an execution: XLA log warnings, textures and HLO."""

import re

from conformance.io.output_directory import REPORT_OWNER, OutputDirectory
from conformance.report_types import Evidence
from conformance.results import Result
from conformance.runtimes.protocol import Execution

_XLA_MISMATCH_MESSAGES = (
    "Results do not match the reference",
    "Results mismatch between different convolution algorithms",
)
_CUSTOM_CALL = re.compile(r'custom_call_target="([^"]+)"|"kind":"(__[^"]+)"')


def list_xla_warnings(log: str) -> list[str]:
    """Return a warning if XLA logged that its kernels disagree. XLA continues with one of them."""
    return [
        f'XLA logged "{message}"; see the worker\'s log'
        for message in _XLA_MISMATCH_MESSAGES
        if message in log
    ]


def collect_evidence(
    execution: Execution,
    result: Result,
    output_directory: OutputDirectory,
    *,
    include_textures: bool,
) -> Evidence:
    """Return the evidence to store in `result`. Save a mismatch's HLO in `output_directory`."""
    evidence = execution.evidence.copy()
    if not include_textures:
        evidence.pop("textures", None)
    # An execution holds the HLO text, whereas a result holds the path of its file.
    if (hlo := evidence.pop("hlo", None)) and result.status == "mismatch":
        evidence["hlo"] = output_directory.add_file(REPORT_OWNER, f"hlo/{result.slug}.txt", hlo)
        calls = {target or fusion for target, fusion in _CUSTOM_CALL.findall(hlo)}
        evidence["custom_calls"] = sorted(calls)
    return evidence
