"""What ONNX rewrites preserve, which nodes they select, and which runtime bugs they avoid."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

from conformance.errors import UnsupportedError
from conformance.formats.onnx.reader import read_onnx
from conformance.formats.onnx.rewrites.registry import REWRITE_REGISTRY
from conformance.graph.rewrites import ObservedValues
from tests.integration.rewrites.onnx_strategies import (
    parse_model,
    run_model,
    save_and_load,
    write_and_check,
)

REWRITES = {rewrite.name: rewrite for rewrite in REWRITE_REGISTRY.rewrites}
FEED = {"x": np.linspace(-2, 3, 25, dtype=np.float32).reshape(5, 5) ** 3}
NESTED_MODEL = """
    g (float[n,5] x) => (float[n,5] looped, float[n,5] first, float[n,5] second, float[n,5] third)
    <int64 count = {2}, bool yes = {1}> {
        looped = Loop(count, yes, x) <body = b (int64 i, bool go, float[n,5] s)
            => (bool on, float[n,5] next) { on = Identity(go) t = Tanh(s) next = Add(t, x) }>
        first = local.outer <slope = 0.5> (x)
        second = local.outer <slope = 0.25> (x)
        third = local.plain(x)
    }
    <domain: "local", opset_import: ["": 18, "local": 1]>
    outer <slope> (a) => (b) { t = local.inner(a) b = LeakyRelu <alpha: float = @slope> (t) }
    <domain: "local", opset_import: ["": 18]>
    inner (a) => (b) { b = Tanh(a) }
    <domain: "local", opset_import: ["": 18]>
    plain (a) => (b) { b = Abs(a) }
"""
# onnxruntime fuses this as if its means had kept their axis.
LAYER_NORM_MODEL = """
    g (float[5,5] x) => (float[5,5] y)
    <float two = {2}, float eps = {1e-4}, float[5] gain = {1, 2, 3, 4, 5}> {
        m = ReduceMean <axes = [-1], keepdims = 0> (x)
        c = Sub(x, m)
        q = Pow(c, two)
        v = ReduceMean <axes = [-1], keepdims = 0> (q)
        e = Add(v, eps)
        d = Sqrt(e)
        n = Div(c, d)
        g = Mul(n, gain)
        y = Add(g, gain)
    }
"""


def apply_rewrite(name, proto, directory, nodes=None, values=None):
    result = REWRITES[name].apply(
        save_and_load(proto, directory), nodes, ObservedValues(values or {})
    )
    return result.nodes, write_and_check(result.model, directory)


def list_op_types(graph):
    return [node.op_type for node in graph.node]


def assert_same_values(rewritten_model, original, feed=FEED, **run_options):
    for actual, expected in zip(
        run_model(rewritten_model, feed, **run_options), run_model(original, feed), strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("nodes", [["v"], ["d"], None])
def test_barrier_prevents_incorrect_layer_norm_fusion(tmp_path, nodes):
    original = parse_model(LAYER_NORM_MODEL, 17)
    _, rewritten_model = apply_rewrite("barrier_after", original, tmp_path, nodes)
    assert_same_values(rewritten_model, original, optimized=True)


@pytest.mark.parametrize(
    ("name", "body", "fused"),
    [
        ("barrier_after", "t = MatMul(x, w) y = Add(t, b)", "Gemm"),
        ("barrier_before", "t = MatMul(x, w) y = Add(t, b)", "Gemm"),
        ("unfuse_gemm", "y = Gemm(x, w, b)", "Gemm"),
        ("unfuse_gelu", "y = com.microsoft.Gelu(x)", "Gelu"),
        ("unfuse_gelu", "y = com.microsoft.FastGelu(x, b)", "Gelu"),
        ("unfuse_gelu", "y = com.microsoft.QuickGelu(x)", "Gelu"),
        ("unfuse_layer_norm", "y = LayerNormalization(x, b, b)", "Norm"),
        (
            "unfuse_matmul",
            "y = com.microsoft.FusedMatMul <transA = 1, alpha = 2.0> (x, w)",
            "Fused",
        ),
    ],
)
def test_optimizer_does_not_fuse_rewritten_ops(tmp_path, name, body, fused):
    weights = "<float[2,2] w = {1, 2, 3, 4}, float[2] b = {5, 6}>"
    apply_rewrite(
        name, parse_model(f"g (float[2,2] x) => (float[2,2] y) {weights} {{ {body} }}"), tmp_path
    )
    optimized_ops = {}
    for file in ("original", "rewritten"):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
        onnxruntime.InferenceSession(tmp_path / f"{file}.onnx", options)
        optimized_ops[file] = " ".join(list_op_types(onnx.load(tmp_path / "optimised.onnx").graph))
    assert fused in optimized_ops["original"]
    assert fused not in optimized_ops["rewritten"]


@pytest.mark.parametrize(
    ("nodes", "changed", "calls"),
    [
        (["looped"], ("looped",), ["outer", "outer", "plain"]),
        (["second", "third"], ("second",), ["outer", "plain"]),
        (None, ("looped", "first", "second"), ["plain"]),
        (["t", "no such node"], (), ["outer", "outer", "plain"]),
    ],
)
def test_loop_or_call_name_selects_nested_nodes(tmp_path, nodes, changed, calls):
    original = parse_model(NESTED_MODEL)
    names, rewritten_model = apply_rewrite("decompose_tanh", original, tmp_path, nodes)
    assert names == changed
    assert [node.op_type for node in rewritten_model.graph.node if node.domain] == calls
    assert [(f.name, list_op_types(f)) for f in rewritten_model.functions] == [
        (f.name, list_op_types(f)) for f in original.functions
    ]
    loop = next(node for node in rewritten_model.graph.node if node.op_type == "Loop")
    if "looped" in changed:
        assert "Tanh" not in list_op_types(loop.attribute[0].g)
    else:
        assert "Tanh" in list_op_types(loop.attribute[0].g)
    assert_same_values(rewritten_model, original)


def test_chained_rewrites_preserve_outputs(tmp_path):
    original = parse_model(NESTED_MODEL)
    model = save_and_load(original, tmp_path)
    for rewrite in REWRITE_REGISTRY.rewrites:
        result = rewrite.apply(model, None, ObservedValues())
        assert set(result.nodes) <= {"looped", "first", "second", "third"}
        model = result.model
    assert_same_values(write_and_check(model, tmp_path), original)


def test_node_name_selects_its_replacement_nodes(tmp_path):
    model = save_and_load(
        parse_model("g (float[5,5] x) => (float[5,5] y) { y = Gelu(x) }", 20), tmp_path
    )
    model = REWRITES["unfuse_gelu"].apply(model, ["y"], ObservedValues()).model
    result = REWRITES["barrier_after"].apply(model, ["y"], ObservedValues())
    op_types = list_op_types(write_and_check(result.model, tmp_path).graph)
    assert result.nodes == ("y",)
    assert op_types[op_types.index("Erf") + 1] == "Neg"


def test_write_preserves_metadata_external_weights_and_original_files(tmp_path):
    original = parse_model("g (float[n,5] x) => (float[n,300] y) { t = MatMul(x, w) y = Tanh(t) }")
    weight = np.linspace(-1, 1, 1500, dtype=np.float32).reshape(5, 300)
    original.graph.initializer.append(numpy_helper.from_array(weight, "w"))
    original.producer_name = "me"
    original.doc_string = "A model."
    original.model_version = 3
    onnx.helper.set_model_props(original, {"labels": "a, b"})
    expected = run_model(original, FEED)[0]
    original_directory = tmp_path / "old"
    original_directory.mkdir()
    onnx.save(original, original_directory / "m.onnx", save_as_external_data=True, location="w.bin")
    files = {path: path.read_bytes() for path in original_directory.iterdir()}
    model = REWRITE_REGISTRY.read(read_onnx(original_directory / "m.onnx"))
    model = REWRITES["decompose_tanh"].apply(model, None, ObservedValues()).model
    with pytest.raises(UnsupportedError, match="the original's weights"):
        REWRITE_REGISTRY.write(model, original_directory / "m.onnx")
    path = tmp_path / "new/m.onnx"
    for _ in range(2):
        REWRITE_REGISTRY.write(model, path)
    assert {path: path.read_bytes() for path in original_directory.iterdir()} == files
    assert read_onnx(path).files["w.bin"].read_bytes() == weight.tobytes()
    rewritten_model = onnx.load(path)
    assert rewritten_model.producer_name == "me"
    assert rewritten_model.doc_string == "A model."
    assert rewritten_model.model_version == 3
    assert rewritten_model.metadata_props == original.metadata_props
    np.testing.assert_allclose(run_model(path, FEED)[0], expected, atol=1e-6)


def test_rewrite_ignores_declared_sizes(tmp_path):
    original = parse_model(
        """g (float[n,2,2,2,2] x) => (float[2,2,2,2,n] y) <float[1,2,2,2,2] t>
        { t = Abs(x) y = Transpose(t) }"""
    )
    _, rewritten_model = apply_rewrite(
        "lower_transpose_rank", original, tmp_path, None, {"t": np.ones([1] + [2] * 4)}
    )
    del rewritten_model.graph.value_info[:]
    x = np.arange(48, dtype=np.float32).reshape(3, 2, 2, 2, 2)
    np.testing.assert_array_equal(run_model(rewritten_model, {"x": x})[0], x.T)


def test_rewrite_ignores_observed_rank_after_squeeze_without_axes(tmp_path):
    original = parse_model(
        """g (float[n,5] x) => (float[1] y) <int64[1] one = {1}>
        { s = Squeeze(x) m = ReduceMean(s) y = Reshape(m, one) }"""
    )
    values = {"s": np.ones(5, np.float32)}
    assert apply_rewrite("decompose_mean", original, tmp_path, None, values)[0] == ()


@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        ("", "r = RandomUniformLike(w) t = Abs(r)"),
        ("", "s = Shape(x) t = Cast <to = 1> (s)"),
        (", float[2] w", "t = Abs(w)"),
        ("", "h = Cast <to = 1> (half) t = Abs(h)"),
    ],
    ids=["random", "a size", "a weight that can be fed", "a quantised weight"],
)
def test_fold_constant_skips_variable_and_quantized_values(tmp_path, inputs, body):
    weights = "<float[2] w = {1, 2}, float16[2] half = {15360, 15361}>"
    text = f"g (float[n,2] x{inputs}) => (float[n,2] y) {weights} {{ {body} y = Add(x, t) }}"
    values = dict.fromkeys("rth", np.ones(2, np.float32))
    assert apply_rewrite("fold_constant", parse_model(text), tmp_path, None, values)[0] == ()


def test_reader_accepts_unsorted_nodes(tmp_path):
    original = parse_model("g (float[5,5] x) => (float[5,5] y) { y = Tanh(t) t = Abs(x) }")
    assert_same_values(apply_rewrite("decompose_tanh", original, tmp_path)[1], original)


def test_reader_rejects_sparse_weights(tmp_path):
    original = parse_model("g (float[2] x) => (float[2] y) { y = Add(x, w) }")
    parts = numpy_helper.from_array(np.float32([1]), "w"), numpy_helper.from_array(np.int64([0]))
    original.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [2]))
    with pytest.raises(UnsupportedError, match="sparse"):
        save_and_load(original, tmp_path)


def make_pow_feed(bases, exponents):
    return {"x": np.float32(bases), "z": np.float32(exponents)}


SPECIAL_VALUES = [0, -0.0, 1, -1, 0.5, -0.5, 2, -3, np.inf, -np.inf, np.nan]
WEBGPU_FAULTS = [
    ("pow_of_one", "Pow(x, z)", make_pow_feed([1, 2], [np.nan, 3])),
    (
        "pow_by_cases",
        "Pow(x, z)",
        make_pow_feed([SPECIAL_VALUES], [[exponent] for exponent in SPECIAL_VALUES]),
    ),
    ("log_by_cases", "Log(x)", {"x": np.float32(SPECIAL_VALUES)}),
    ("keep_nan", "Sigmoid(x)", {"x": np.float32(SPECIAL_VALUES)}),
    ("decompose_logsumexp", "ReduceLogSumExp(x)", {"x": np.float32([100, 101])}),
]


@pytest.mark.parametrize("is_repaired", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_rewrites_repair_webgpu_mismatches(cli, tmp_path, is_repaired):
    feed = {
        f"{k}{index}": v
        for index, (*_, case_feed) in enumerate(WEBGPU_FAULTS)
        for k, v in case_feed.items()
    }
    inputs = ", ".join(f"float{list(array.shape)} {name}" for name, array in feed.items())
    outputs = []
    body = ""
    for index, (name, call, case_feed) in enumerate(WEBGPU_FAULTS):
        outputs.append(f"float[{','.join('?' * case_feed['x'].ndim)}] {name}")
        body += f" {name} = " + call.replace("(x", f"(x{index}").replace("z)", f"z{index})")
    original = parse_model(f"g ({inputs}) => ({', '.join(outputs)}) {{ {body} }}")
    names = [name for name, *_ in WEBGPU_FAULTS]
    model = save_and_load(original, tmp_path)
    if is_repaired:
        for name in names:
            model = REWRITES[name].apply(model, [name], ObservedValues()).model
    write_and_check(model, tmp_path)
    np.savez(tmp_path / "inputs.npz", **feed)
    np.savez(tmp_path / "expected.npz", **dict(zip(names, run_model(original, feed), strict=True)))
    data = ("--inputs", "inputs.npz", "--expected", "expected.npz")
    outcome = cli("gate", "rewritten.onnx", *data, "--runtimes", "ort-web-webgpu")
    assert outcome.code == (0 if is_repaired else 1), outcome.out
