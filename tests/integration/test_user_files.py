"""Models and tensors in the formats and layouts that users save."""

import gzip
import json
import shutil
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.numpy
from onnx import numpy_helper, parser

import conformance
from conformance.formats.models import read_model
from conformance.io.npz import write_npz
from conformance.io.tensors import read_samples
from tests.support.cli import DATA
from tests.support.models import (
    SAMPLES,
    gate_in_session,
    generate_floats,
    make_placeholder,
    make_tfjs_node,
    write_tfjs,
)

A = np.float32([1, 2, 3])
B = np.float32([5, 3, 1])
SUM_AND_DIFFERENCE_GRAPH = (
    "(float[3] a, float[3] b) => (float[3] sum, float[3] gap) {sum = Add(a, b) gap = Sub(a, b)}"
)
ONNX_RUNTIMES = ["onnxruntime", "ort-web-wasm"]


@pytest.fixture(autouse=True)
def _temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_onnx_model(graph_text, path="model.onnx"):
    header = '<ir_version: 10, opset_import: ["" : 21, "ai.onnx.ml" : 1]> graph '
    onnx.save(parser.parse_model(header + graph_text), path, format="protobuf")
    return Path(path)


def run_gate(graph_text, inputs, expected, **options):
    write_npz(Path("in.npz"), inputs)
    write_npz(Path("out.npz"), expected)
    return conformance.gate(
        write_onnx_model(graph_text), inputs="in.npz", expected="out.npz", **options
    )


def list_statuses(results):
    return [result.status for result in results.values()]


def save_json(path, tensors):
    # Like JavaScript, write integral values without a decimal point.
    Path(path).write_text(json.dumps({name: x.astype(int).tolist() for name, x in tensors.items()}))


def save_test_data(path, tensors):
    Path(path).mkdir()
    for index, x in enumerate(tensors.values()):
        onnx.save_tensor(numpy_helper.from_array(x, f"other_{index}"), f"{path}/{path}_{index}.pb")


@pytest.mark.parametrize(
    ("suffix", "save"),
    [
        (".safetensors", lambda path, tensors: safetensors.numpy.save_file(tensors, path)),
        (".json", save_json),
        (".npz", lambda path, tensors: np.savez(path, *tensors.values())),
        ("", save_test_data),
    ],
)
def test_gate_reads_each_tensor_format_in_order(suffix, save):
    save(f"input{suffix}", {"a": A, "b": B})
    save(f"output{suffix}", {"sum": A + B, "gap": A - B})
    assert conformance.gate(
        write_onnx_model(SUM_AND_DIFFERENCE_GRAPH),
        inputs=f"input{suffix}",
        expected=f"output{suffix}",
    )


def test_gate_rejects_positional_tensors_for_unordered_format():
    nodes = [
        make_placeholder("a", [3]),
        make_placeholder("b", [3]),
        make_tfjs_node("y", "Sub", "a", "b"),
    ]
    np.savez("in.npz", A, B)
    np.savez("out.npz", A - B)
    with pytest.raises(conformance.UsageError, match="cannot pair"):
        conformance.gate(write_tfjs(Path("web"), nodes), inputs="in.npz", expected="out.npz")


def test_bfloat16_loads_from_npy_and_safetensors():
    x = generate_floats(4).astype(ml_dtypes.bfloat16)
    np.save("x.npy", x)
    safetensors.numpy.save_file({"x": x}, "x.safetensors")
    for name in ("x.npy", "x.safetensors"):
        (actual,) = read_samples(Path(name), "input")[0].tensors.values()
        assert actual.dtype == x.dtype
        assert actual.tobytes() == x.tobytes()


def test_compare_accepts_json_integers_as_floats(cli):
    np.save("y.npy", A)
    for values, code in (([1, 2, 3], 0), ([1, 2, 4], 1)):
        Path("y.json").write_text(json.dumps(values))
        assert cli("compare", "y.json", "y.npy").code == code


def test_gate_feeds_strings_to_lookup_table(session):
    directory = DATA / "faults/string_input"
    inputs, expected = (dict(np.load(directory / f"{name}.npz")) for name in ("inputs", "expected"))
    runtimes = ["node-cpu", "tfjs-webgl"]
    assert (
        list_statuses(gate_in_session(session, directory / "web", inputs, expected, runtimes))
        == ["pass"] * 2
    )


def test_gate_compares_strings_exactly(session):
    strings = np.array(["fig", "k\N{LATIN SMALL LETTER I WITH ACUTE}wi", ""])
    nodes = [make_placeholder("x", [3], "DT_STRING"), make_tfjs_node("y", "Identity", "x")]
    models = {
        write_tfjs(Path("web"), nodes, {"y": "y:0"}).absolute(): ["node-cpu"],
        write_onnx_model(
            "(string[3] x) => (string[3] y) {y = Identity(x)}"
        ).absolute(): ONNX_RUNTIMES,
    }
    for model, runtimes in models.items():
        matching_results = gate_in_session(session, model, {"x": strings}, {"y": strings}, runtimes)
        assert set(list_statuses(matching_results)) == {"pass"}, matching_results
        mismatching_results = gate_in_session(
            session, model, {"x": strings}, {"y": np.char.upper(strings)}, runtimes
        )
        for result in mismatching_results.values():
            assert "is 'fig' but should be 'FIG'" in result.message


def test_gate_compares_tensor_output_and_reports_skipped_map(cli):
    graph_text = """(float[1,3] x) => (string[1] label, seq(map(int64, float)) chances) {
        top = ArgMax<axis = 1, keepdims = 0>(x)
        label = ai.onnx.ml.CategoryMapper<
            cats_int64s = [0, 1, 2], cats_strings = ["a", "b", "c"]>(top)
        chances = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1, 2]>(x)}"""
    report = run_gate(graph_text, {"x": A[None]}, {"label": np.array(["c"])})
    assert report
    assert "No verdict for chances" in cli("verify", "model.onnx", "--strict").out
    assert run_gate(graph_text, {"x": A[None]}, {"label": np.array(["a"])}).exit_code == 1


@pytest.mark.parametrize(
    ("expected", "code"),
    [
        ({"sum": A + B, "gap": A}, 0),
        ({"sum": A + B}, 0),
        ({"anything": A + B}, 0),
        ({"sum": A, "gap": A - B}, 1),
    ],
)
def test_outputs_option_selects_compared_outputs(expected, code):
    report = run_gate(SUM_AND_DIFFERENCE_GRAPH, {"a": A, "b": B}, expected, outputs="sum")
    (result,) = report.results
    assert report.exit_code == code
    assert [output.name for output in result.outputs] == ["sum"]
    assert result.unjudged_outputs == ["gap"]


@pytest.mark.parametrize(
    ("expected", "outputs", "message"),
    [
        ({"gap": A + B}, "sum", "names sum, for which nothing is expected"),
        ({"sum": A + B}, "smu", "Did you mean sum"),
        ({"sum": A + B}, ",", "names no output"),
        ({"sum": A + B}, (), "cannot pair"),
    ],
)
def test_gate_rejects_missing_or_misnamed_outputs(expected, outputs, message):
    with pytest.raises(conformance.UsageError, match=message):
        run_gate(SUM_AND_DIFFERENCE_GRAPH, {"a": A, "b": B}, expected, outputs=outputs)


def test_input_overrides_initializer():
    graph_text = "(float[3] a, float[3] b = {1, 1, 1}) => (float[3] y) {y = Add(a, b)}"
    assert run_gate(graph_text, {"a": A}, {"y": A + 1})
    assert run_gate(graph_text, {"a": A, "b": B}, {"y": A + B})


def test_optional_input_can_be_omitted():
    graph_text = """(float[3] a, optional(float[3]) b) => (float[3] y) {
        has = OptionalHasElement(b) one = Cast<to = 1>(has) y = Add(a, one)}"""
    assert run_gate(graph_text, {"a": A}, {"y": A})
    assert run_gate(graph_text, {"a": A, "b": B}, {"y": A + 1})


@pytest.mark.parametrize(
    ("graph_text", "status"),
    [
        ("(float[3] x) => (float8e4m3fn[3] y) {y = Cast<to = 17>(x)}", "pass"),
        ("(float8e5m2[3] x) => (float[3] y) {y = Cast<to = 1>(x)}", "pass"),
        (
            "(int4[3] x) => (float[3] y) <float s = {1}> {y = DequantizeLinear(x, s)}",
            "unsupported",
        ),
    ],
)
def test_low_precision_io_passes_or_is_unsupported(graph_text, status):
    x = A.astype(np.int8) if "int4" in graph_text else A
    assert [result.status for result in run_gate(graph_text, {"x": x}, {"y": A}).results] == [
        status
    ]


def test_shard_paths_accept_dot_prefix(session):
    model = shutil.copytree(SAMPLES / "conv/model", "web") + "/model.json"
    Path(model).write_text(Path(model).read_text().replace('"group1', '"./group1'))
    inputs, expected = (
        dict(np.load(SAMPLES / f"conv/{name}.npz")) for name in ("inputs", "expected")
    )
    results = gate_in_session(session, Path(model).absolute(), inputs, expected, ["tfjs-cpu"])
    assert list_statuses(results) == ["pass"]


def test_read_model_ignores_case_and_appledouble_files():
    write_onnx_model(SUM_AND_DIFFERENCE_GRAPH, "MODEL.ONNX")
    Path("._MODEL.ONNX").write_bytes(b"\0\5\26\7")
    assert read_model(Path()).path.name == "MODEL.ONNX"


@pytest.mark.parametrize("name", ["model.json", "group1-shard1of1.bin"])
def test_read_model_reports_gzipped_file(name):
    file = Path(shutil.copytree(SAMPLES / "cnn/model", "web"), name)
    file.write_bytes(gzip.compress(file.read_bytes()))
    with pytest.raises(conformance.UsageError, match=f"{name} is compressed with gzip"):
        read_model(Path("web"))


def write_two_arrays(file):
    np.save(file, A)
    np.save(file, B)


def write_oversized_header(file):
    header = {"descr": "<f4", "fortran_order": False, "shape": (0, 10**30)}
    np.lib.format.write_array_header_1_0(file, header)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.npy", write_two_arrays, "has trailing data after its array"),
        ("x.npy", write_oversized_header, "The limit for one tensor"),
        ("x.json", b"[" + b"9" * 10_000 + b"]", "too many digits"),
        ("x.json", b"[" + b"9" * 30 + b"]", "does not fit 64 bits"),
        ("x.json", b"[[1, 2], [3]]", "rows of different lengths"),
        ("x.json", b'[1, null, "2"]', "only numbers"),
        ("x.json", b'{"lst": [[null, 1], [2, 3]]}', "holds neither"),
        ("x.safetensors", b"\x08" + bytes(20), "not a valid safetensors file"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_read_samples_rejects_malformed_file(name, content, message):
    with Path(name).open("wb") as file:
        if callable(content):
            content(file)
        else:
            file.write(content)
    with pytest.raises(conformance.UsageError, match=message):
        read_samples(Path(name), "input")


@pytest.mark.parametrize(
    "get_named_entry",
    [
        lambda model: model["weightsManifest"][0]["weights"][0],
        lambda model: model["modelTopology"]["node"][0],
        lambda model: next(iter(model["signature"]["outputs"].values())),
        lambda model: next(iter(model["signature"]["inputs"].values())),
    ],
)
def test_read_model_rejects_null_name(get_named_entry):
    file = Path(shutil.copytree(SAMPLES / "conv/model", "web"), "model.json")
    model = json.loads(file.read_text())
    get_named_entry(model)["name"] = None
    file.write_text(json.dumps(model))
    with pytest.raises(conformance.UsageError, match="not a valid tfjs model"):
        read_model(file)


@pytest.mark.parametrize(("stop", "options"), [(10**12, {}), (10**7, {"exhaustive": True})])
def test_sweep_rejects_oversized_range(stop, options):
    with pytest.raises(conformance.UsageError, match=r"The limit|at most"):
        conformance.sweep("cases.py", sizes={"n": range(1, stop)}, **options)


@pytest.mark.slow
@pytest.mark.parametrize("as_text", [False, True])
def test_saved_model_loads_serve_tag_set(session, as_text):
    script = Path(__file__).parents[1] / "support" / "two_tag_sets.py"
    subprocess.run(
        [session.get_toolchain("current").python, script, "saved", str(as_text)], check=True
    )
    np.save("x.npy", A)
    np.save("y.npy", 2 * A)
    report = conformance.gate("saved", inputs="x.npy", expected="y.npy")
    assert report
    assert [*report.model.files] == ["saved_model.pbtxt" if as_text else "saved_model.pb"]


def test_onnx_test_data_accepts_sequence_beside_tensors():
    graph_text = (
        "(float[3] x) => (seq(float[3]) q, float[3] y) {q = SequenceConstruct(x) y = Neg(x)}"
    )
    Path("set").mkdir()
    onnx.save_tensor(numpy_helper.from_array(A), "set/input_0.pb")
    Path("set/output_0.pb").write_bytes(numpy_helper.from_list([A]).SerializeToString())
    for y, code in ((-A, 0), (A, 1)):
        onnx.save_tensor(numpy_helper.from_array(y), "set/output_1.pb")
        assert (
            conformance.gate(write_onnx_model(graph_text), inputs="set", expected="set").exit_code
            == code
        )


def test_all_empty_strings_give_no_verdict():
    graph_text = "(string[2] x) => (string[2] y) {y = Identity(x)}"
    blank = np.array(["", ""])
    assert run_gate(graph_text, {"x": blank}, {"y": blank}).exit_code == 3


def test_misspelled_optional_input_error_gives_correct_name():
    graph_text = "(float[3] a, float[3] bias = {1, 1, 1}) => (float[3] y) {y = Add(a, bias)}"
    with pytest.raises(conformance.UsageError, match="only by name, bias"):
        run_gate(graph_text, {"a": A, "bais": B}, {"y": A + B})


def test_json_reader_rejects_integer_that_would_round():
    Path("x.json").write_text("[9007199254740993, 3.0]")
    with pytest.raises(conformance.UsageError, match="would round"):
        read_samples(Path("x.json"), "input")
