"""The graph of an export: its ops, its fusions and the names of its nodes."""

import base64
import subprocess
import sys

from hypothesis import given
from hypothesis import strategies as st

from conformance.export.lowering.provenance import Source, format_scope_name, source_of
from tests.support.cli import ROOT

NETWORK = """
    def apply_fn(p, x):
        y = lax.conv_general_dilated(x, p["w"], (1, 1), "SAME", None, None, layout)
        y = y + p["b"]
        y = jax.nn.relu(y)
        first = jnp.where(y > 1, y, 0.5)
        second = jnp.where(y > 2, first, 0.5)
        dense = second @ p["w"][0, 0]
        dense = dense + p["b"]
        return lax.scan(
            lambda c, row: (jnp.tanh(c + row), None),
            dense[0], dense)[0]
    layout = ("NHWC", "HWIO", "NHWC")
    params = {"w": np.random.rand(3, 3, 4, 4), "b": np.random.rand(4)}
    convert_jax(apply_fn, params, input_signatures=[((2, 5, 5, 4), np.float32)],
        model_dir=MODEL_DIR)
"""


def get_fused_ops(node):
    return [
        base64.b64decode(encoded_op).decode()
        for encoded_op in node["attr"]["fused_ops"]["list"]["s"]
    ]


def test_node_names_encode_primitive_and_line(harness):
    model = harness.run_script(NETWORK, "/home/someone/my réseau-1.py")

    def get_origins(op):
        return sorted(
            (s.primitive, s.line) for s in (source_of(n["name"]) for n in model.find_nodes(op))
        )

    assert get_origins("_FusedConv2D") == [("conv_general_dilated", 3)]
    assert get_origins("_FusedMatMul") == [("dot_general", 8)]
    # JAX traces jnp.where once, and both calls share that trace.
    assert get_origins("SelectV2") == [("select_n", 6), ("select_n", 7)]
    assert get_origins("Tanh") == [("tanh", 11)]
    assert {source_of(n["name"]).file for n in model.find_nodes("Tanh")} == {"my réseau-1.py"}
    assert "someone" not in (model.directory / "model.json").read_text()


def test_flax_layer_maps_to_calling_line(harness):
    lines = (ROOT / "models" / "networks.py").read_text().splitlines()
    convolutions = harness.export("dynamic.cnn_batch").find_nodes("_FusedConv2D")
    assert [get_fused_ops(node) for node in convolutions] == [["BiasAdd", "Relu"]] * 2
    for node in convolutions:
        source = source_of(node["name"])
        assert source.file == "networks.py"
        assert "nn.Conv(" in lines[source.line - 1]


def test_every_compute_node_has_source(harness):
    for program in ("dynamic.transformer_batch_and_length", "layers.fusions", "numbers.long_sum"):
        nodes = harness.export(program).nodes
        non_compute_ops = ("Placeholder", "Identity", "Const")
        nodes_without_source = [
            n for n in nodes if n["op"] not in non_compute_ops and source_of(n["name"]) is None
        ]
        assert all(node["name"].startswith("model.io/") for node in nodes_without_source)


def test_biases_and_activations_stay_fused(harness):
    model = harness.export("layers.fusions")
    assert ["BiasAdd", "Relu"] in map(get_fused_ops, model.find_nodes("_FusedConv2D"))
    depthwise = sorted(map(get_fused_ops, model.find_nodes("FusedDepthwiseConv2dNative")))
    assert depthwise == [["BiasAdd"], ["BiasAdd", "Relu6"]]


def test_dense_layers_on_sequences_are_fused(harness):
    model = harness.export("dynamic.transformer_batch_and_length")
    assert len(model.find_nodes("_FusedMatMul")) >= 3
    assert not model.find_nodes("Einsum")


def test_cumulative_ops_never_use_reverse(harness):
    cumulative_nodes = harness.export("layers.suffix_totals_of_two_lengths").find_nodes(
        "Cumsum", "Cumprod"
    )
    assert [node["attr"]["reverse"]["b"] for node in cumulative_nodes] == [False] * 4


def test_export_is_deterministic(harness):
    source = NETWORK.replace("params = ", "np.random.seed(0); params = ")
    first, second = (harness.run_script(source).directory for _ in range(2))
    for file in first.iterdir():
        assert file.read_bytes() == (second / file.name).read_bytes()


@given(st.text(min_size=1), st.text(min_size=1), st.integers(0, 10**6))
def test_source_of_parses_rewritten_name(primitive, file, line):
    source = Source(primitive, file, line)
    scope = format_scope_name(7, source)
    for name in (f"{scope}/3.Mul", f"ConstantFolding/{scope}/ArithmeticOptimizer/Rewrite_3.Mul"):
        assert source_of(name) == source


def test_source_of_returns_none_for_other_nodes():
    assert source_of("Identity_1") is None
    assert source_of("StatefulPartitionedCall/jax2tf_fn_/Mul") is None


def test_provenance_imports_only_standard_library():
    code = "from conformance.export.lowering.provenance import source_of"
    subprocess.run([sys.executable, "-S", "-c", code], cwd=ROOT, check=True)
