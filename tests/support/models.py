"""Builders of small models, and helpers that gate them on a shared session."""

import json
from dataclasses import replace

import numpy as np
import onnx
from onnx import TensorProto, helper

from conformance.config.runtime_matrix import plan_configs
from conformance.formats.models import read_model
from conformance.gating.trials import TrialBuilder
from conformance.io.lazy_list import LazyList
from conformance.io.saved_sample import SavedSample
from conformance.io.tensors import read_samples
from conformance.report.progress import Progress
from conformance.session.session import Session
from tests.support.cli import DATA

SAMPLES = DATA / "models"
DATA_SET_OPTIONS = ("--inputs", "inputs", "--expected", "expected")
FLOAT = {"type": "DT_FLOAT"}


def get_sample_arguments(name):
    """Return the `gate` arguments for the sample model `name`."""
    directory = SAMPLES / name
    return [
        directory / "model",
        "--inputs",
        directory / "inputs.npz",
        "--expected",
        directory / "expected.npz",
    ]


def make_tensor_shape(sizes):
    return {"dim": [{"size": str(size)} for size in sizes]}


def make_placeholder(name, sizes, dtype="DT_FLOAT"):
    attributes = {"dtype": {"type": dtype}, "shape": {"shape": make_tensor_shape(sizes)}}
    return {"name": name, "op": "Placeholder", "attr": attributes}


def make_tfjs_node(name, op, *inputs, **attributes):
    return {"name": name, "op": op, "input": list(inputs), "attr": {"T": FLOAT, **attributes}}


def write_tfjs(
    directory, nodes, outputs=None, weights=None, *, shard_bytes=1 << 22, name="model.json"
):
    """Write a tfjs graph model to `directory` and return `directory`.

    `outputs` maps signature keys to tensor names; without it the model has no signature.
    """
    directory.mkdir(parents=True, exist_ok=True)
    specs = []
    data = b""
    for key, value in (weights or {}).items():
        array, extra_fields = value if isinstance(value, tuple) else (value, {})
        specs.append({"name": key, "shape": array.shape, "dtype": array.dtype.name} | extra_fields)
        data += array.tobytes()
    shards = [data[start : start + shard_bytes] for start in range(0, len(data), shard_bytes)]
    paths = [f"group1-shard{i + 1}of{len(shards)}.bin" for i in range(len(shards))]
    for path, shard in zip(paths, shards, strict=True):
        (directory / path).write_bytes(shard)
    constants = [{"name": spec["name"], "op": "Const"} for spec in specs]
    document = {
        "format": "graph-model",
        "modelTopology": {"node": [*constants, *nodes], "versions": {}},
        "weightsManifest": [{"paths": paths, "weights": specs}],
    }
    if outputs:
        input_names = [node_def["name"] for node_def in nodes if node_def["op"] == "Placeholder"]
        inputs = {name: {"name": f"{name}:0"} for name in input_names}
        signature_outputs = {key: {"name": tensor} for key, tensor in outputs.items()}
        document["signature"] = {"inputs": inputs, "outputs": signature_outputs}
    (directory / name).write_text(json.dumps(document))
    return directory


def write_square_model(directory, sizes=(2000,), dtype="DT_FLOAT"):
    return write_tfjs(
        directory,
        [make_placeholder("x", sizes, dtype), make_tfjs_node("y", "Mul", "x", "x")],
        {"y": "y:0"},
    )


def write_dense_onnx(path, weights, *, external=False):
    """Write an ONNX model of y = relu(x @ weights), with a dynamic batch dimension."""
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", weights.shape[0]])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, ["batch", weights.shape[1]])
    nodes = [helper.make_node("MatMul", ["x", "w"], ["h"]), helper.make_node("Relu", ["h"], ["y"])]
    graph = helper.make_graph(
        nodes, "dense", [x], [y], [onnx.numpy_helper.from_array(weights, "w")]
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, save_as_external_data=external, location="dense.data", size_threshold=0)
    return path


def write_onnx_graph(path, nodes, inputs, weights=None, outputs=("y",)):
    """Write an ONNX model with float outputs, and the dtypes and shapes of `inputs`' arrays."""
    input_infos = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in inputs.items()
    ]
    output_infos = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs
    ]
    initializers = [
        onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in (weights or {}).items()
    ]
    graph = helper.make_graph(nodes, "graph", input_infos, output_infos, initializers)
    onnx.save(
        helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), path
    )
    return path


def generate_floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def open_session(settings):
    return Session(settings, Progress(), settings.out / "logs")


def gate_in_session(session, model, inputs, expected, runtimes, profiles=()):
    """Gate `model` on the open `session` and return the results by column."""
    artifact = read_model(model)
    toolchain = session.get_toolchain("current") if "onnxruntime" in runtimes else None
    model_trials = TrialBuilder(session, artifact, model.name, toolchain)
    saved_inputs = model_trials.match_saved_inputs(SavedSample("inputs", inputs))
    (trial,) = model_trials.build_saved_trials(
        LazyList.from_items(saved_inputs), LazyList.from_items(SavedSample("expected", expected))
    )
    configs = plan_configs(replace(session.settings, runtimes=runtimes, profiles=profiles), [])
    return {result.column: result for result in session.run([(trial, configs)])}


def gate_sample(session, name, runtimes, profiles=()):
    directory = SAMPLES / name
    inputs, expected = (
        read_samples(directory / filename, "input")[0].tensors
        for filename in ("inputs.npz", "expected.npz")
    )
    return gate_in_session(session, directory / "model", inputs, expected, runtimes, profiles)


def make_keras_layer(class_name, name, **config):
    return {"class_name": class_name, "config": {"name": name, **config}}


def write_layers_model(directory, layers, weights):
    path = write_tfjs(directory, [], weights=weights) / "model.json"
    topology = {"class_name": "Sequential", "config": {"layers": layers}}
    overrides = {"format": "layers-model", "modelTopology": topology}
    path.write_text(json.dumps(json.loads(path.read_text()) | overrides))
    return directory


def assign_stages(feeds):
    """Return `feeds` keyed by distinct stage names, as `Runtime.run` takes them."""
    stages = ("run", "rerun", "decoy", "resize", "compare", "require")
    return {stages[index]: feed for index, feed in enumerate(feeds)}


def write_data_set(directory, inputs, function):
    """Save `inputs` as x, and the outputs of `function` as y, where DATA_SET_OPTIONS reads them."""
    for role in ("inputs", "expected"):
        (directory / role).mkdir()
    for index, x in enumerate(inputs):
        np.savez(directory / f"inputs/{index}.npz", x=x)
        np.savez(directory / f"expected/{index}.npz", y=function(x))
