"""Run in-memory tfjs models, as the rewrites represent them, on real runtimes."""

from conformance.formats.registry import get_runtime_spec
from conformance.formats.tfjs.graph_extractor import TfjsGraphExtractor
from conformance.formats.tfjs.reader import read_tfjs
from conformance.formats.tfjs.rewrites.model import Model
from conformance.formats.tfjs.rewrites.registry import REGISTRY
from conformance.graph.rewrites import ObservedValues
from conformance.runtimes.protocol import RuntimeConfig
from tests.support.models import assign_stages

REWRITES = {rewrite.name: rewrite for rewrite in REGISTRY.rewrites}
BACKENDS = ("tfjs-cpu", "tfjs-wasm", "tfjs-webgl", "tfjs-webgpu")


def write_and_read_model(session, model):
    path = session.machine.pool.create_temp_directory() / "model.json"
    REGISTRY.write(model, path)
    return read_tfjs(path)


def run_model(session, model, runtime, *feeds):
    """Run `model` on `runtime`, and return the outputs for each of `feeds`."""
    config = RuntimeConfig(runtime)
    instance = session.machine.get_or_compute(
        (__name__, runtime),
        lambda: get_runtime_spec(runtime).create_runtime(config, session.machine),
    )
    instance.start()
    feeds_by_stage = assign_stages(feeds)
    outputs = instance.run(write_and_read_model(session, model), feeds_by_stage, "a test").outputs
    return [outputs[stage] for stage in feeds_by_stage]


def observe_values(session, model, feed):
    """Return the value of each tensor outside control flow, as node-cpu computes it for `feed`."""
    extractor = TfjsGraphExtractor(write_and_read_model(session, model), lambda _name: None)
    nodes = [node for node in extractor.graph.nodes if node.op not in ("While", "If")]
    tensors = [tensor for node in nodes for tensor in node.outputs]
    outputs = {f"tensor{i}": {"name": tensor} for i, tensor in enumerate(tensors)}
    signature = model.document["signature"] | {"outputs": outputs}
    instrumented = Model(model.document | {"signature": signature}, model.weights)
    (values,) = run_model(session, instrumented, "node-cpu", feed)
    inputs = {extractor.tensors[name]: array for name, array in feed.items()}
    return ObservedValues(inputs | {output["name"]: values[key] for key, output in outputs.items()})
