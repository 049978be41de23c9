"""Adding random rounding errors to a LiteRT model."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np

from conformance.artifacts import Artifact, Port
from conformance.compare.error_model import OpKind
from conformance.formats.litert.flatbuffer import (
    get_called_subgraphs,
    get_op_name,
    list_tensor_indices,
)
from conformance.formats.litert.noise.editor import LitertEditor
from conformance.formats.litert.noise.model import EditedModel
from conformance.graph.editing import SEED_INPUT, Operation
from conformance.graph.instrumentation import Instrumenter
from conformance.graph.random_errors import MAX_MULTIPLIER


def instrument_model(
    artifact: Artifact, rounding_modes: Collection[str], directory: Path
) -> Artifact:
    model = EditedModel(artifact)
    flatbuffer = model.flatbuffer
    random = np.random.default_rng(0)
    model.editor.seed = model.editor.add_tensor("float32")
    model.add_port("inputs", SEED_INPUT, model.editor.seed)
    editors = {model.subgraph_index: model.editor}
    pending_editors = [model.editor]
    for editor in pending_editors:
        subgraph = editor.subgraph
        variables = model.list_inputs() if editor is model.editor else subgraph.inputs
        instrumenter = Instrumenter(editor, rounding_modes, list_tensor_indices(variables), random)
        for operator in editor.remove_operators():
            callees = [index for _, index in get_called_subgraphs(operator).values()]
            for index in (index for index in callees if index not in editors):
                editors[index] = LitertEditor(flatbuffer, index)
                # A subgraph cannot read the seed. Its errors vary because its operands do.
                editors[index].seed = editors[index].add_constant(
                    (1 + MAX_MULTIPLIER) / 2, "float32"
                )
                pending_editors.append(editors[index])
            op = get_op_name(flatbuffer, operator)
            editor.current_operator = operator
            operation = Operation(
                op,
                [] if operator.inputs is None else list(map(int, operator.inputs)),
                list_tensor_indices(operator.outputs),
                bool(callees) or op == "READ_VARIABLE",
                model.get_quantization_role(subgraph, operator),
                OpKind.CALL if callees else None,
            )
            if not instrumenter.add_operation(operation):
                subgraph.operators.append(operator)
    inputs = (*artifact.inputs, Port(SEED_INPUT, "float32", ()))
    return replace(model.write(directory), inputs=inputs)
