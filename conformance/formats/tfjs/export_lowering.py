"""Export JAX 0.4.36 and later to a tfjs graph model, with our own lowering."""

import sys
from pathlib import Path

from conformance.export.lowering.model import lower_function
from conformance.formats.exporting import ExportResult, build_export_result
from conformance.formats.tfjs.converter import load_converters
from conformance.formats.tfjs.graph_writer import write_graph_model
from conformance.reference.program import Program


def start(tensorflowjs: str) -> dict[str, str]:
    load_converters(tensorflowjs)
    return {"tensorflowjs": sys.modules["tensorflowjs"].__version__}


def export(program: Program, outputs: list[str], directory: str) -> ExportResult:
    inputs = dict(zip(program.arguments, program.specs, strict=True))
    lowered = lower_function(program.call_flat, inputs, outputs)
    write_graph_model(lowered, load_converters(None), Path(directory))
    return build_export_result(list(inputs), outputs, lowered.warnings)
