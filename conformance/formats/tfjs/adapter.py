"""Run a tfjs graph model in TensorFlow, which defines its ops and shares no code with tfjs."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf import json_format

from conformance.artifacts import Array, Tensors
from conformance.formats.tfjs.reader import read_tfjs
from conformance.formats.tfjs.weights import Weight, read_weights
from conformance.runtimes.python_worker import Inference


class Adapter:
    """Runs tfjs graph models in TensorFlow."""

    def __init__(self, on_gpu: bool) -> None:
        self.versions = {"tensorflow": tf.__version__}

    def transpose(self, square: Array) -> Array:
        return np.asarray(tf.transpose(square))

    def load(self, model: dict[str, Any], example: Tensors, evidence: dict[str, Any]) -> Inference:
        artifact = read_tfjs(Path(model["path"]))
        document = json.loads(artifact.path.read_bytes())
        graph_def = json_format.ParseDict(document["modelTopology"], tf.compat.v1.GraphDef())
        _restore_constants(read_weights(artifact, document), graph_def)
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(graph_def, name="")
        session = tf.compat.v1.Session(graph=graph)
        inputs = {port.name: f"{port.tensor}:0" for port in artifact.inputs if port.tensor}
        outputs = {port.name: graph.as_graph_element(port.tensor) for port in artifact.outputs}

        def run(feed: Tensors) -> Tensors:
            results = session.run(outputs, {tensor: feed[name] for name, tensor in inputs.items()})
            return {name: np.asarray(value) for name, value in results.items()}

        return run


def _restore_constants(weights: dict[str, Weight], graph_def: Any) -> None:
    """Copy `weights` into the Const nodes of `graph_def`, cast to each node's dtype.

    The converter moves the values of constants to the shards, using at most 32 bits.
    """
    function_nodes = (node for function in graph_def.library.function for node in function.node_def)
    for node in (*graph_def.node, *function_nodes):
        if node.op == "Const" and (array := weights[node.name].to_array()) is not None:
            dtype = tf.as_dtype(node.attr["dtype"].type).as_numpy_dtype
            node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(array.astype(dtype)))
