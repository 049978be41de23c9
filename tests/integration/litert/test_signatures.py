"""Selecting one signature of a .tflite file."""

import json

import numpy as np
import pytest

from conformance.errors import UsageError
from conformance.formats.litert.adapter import Adapter
from conformance.formats.models import read_model
from tests.integration.litert.model_builder import SubgraphBuilder
from tests.support.explain import REPORT_PATH, prepare_gate_command
from tests.support.models import SAMPLES

X = np.float32([[1, -2, 3, -4]])


def build_model(**ops_by_signature):
    """Build a model in which each signature applies one op to `x`."""
    builder = None
    for signature, op in ops_by_signature.items():
        builder = SubgraphBuilder(builder)
        builder.set_outputs(builder.op(op, [builder.input("x", X)], "y", X)).add_signature(
            signature
        )
    return builder


@pytest.mark.parametrize(
    ("names", "expected"), [(("b", "a"), "b"), (("a", "serving_default"), "serving_default")]
)
def test_default_signature_is_serving_default_or_the_first(tmp_path, names, expected):
    artifact = read_model(build_model(**dict.fromkeys(names, "NEG")).save(tmp_path))
    assert artifact.signatures == names
    assert artifact.signature == expected
    assert [port.name for port in artifact.inputs] == ["x"]


def test_interpreter_runs_the_selected_signature(tmp_path):
    path = build_model(negate="NEG", absolute="ABS").save(tmp_path)
    infer = Adapter(False).load({"path": str(path), "signature": "absolute"}, {}, {})
    np.testing.assert_array_equal(infer({"x": X})["y"], abs(X))


def test_unknown_signature_lists_the_choices(tmp_path):
    path = build_model(negate="NEG", absolute="ABS").save(tmp_path)
    with pytest.raises(UsageError, match=r"no signature 'other'\. It has negate, absolute"):
        read_model(path, "other")


def test_format_without_signatures_rejects_a_signature():
    with pytest.raises(UsageError, match="no named signatures"):
        read_model(next(SAMPLES.glob("*/model/model.json")), "other")


@pytest.fixture
def failed_gate(cli, tmp_path):
    """Gate a model whose second signature has a Flex op, which LiteRT lacks."""
    model = build_model(first="NEG", second="CUSTOM")
    model.tree.operatorCodes[-1].customCode = "FlexErf"
    gate = prepare_gate_command(tmp_path, model.save(tmp_path), {"x": X}, {"y": -X})
    outcome = cli(*gate, "--signature", "second")
    assert outcome.code == 1, outcome.out + outcome.err
    return outcome


def test_explain_searches_the_signature_that_failed(cli, failed_gate):
    culprits = cli("explain", REPORT_PATH).get_result()["culprits"]
    assert [culprit["op"] for culprit in culprits] == ["FlexErf"]


def test_explain_refuses_a_report_without_the_signature(cli, failed_gate, tmp_path):
    report = failed_gate.report
    del report["results"][0]["signature"]
    (tmp_path / REPORT_PATH).write_text(json.dumps(report))
    cli("explain", REPORT_PATH).assert_refused("several signatures", "Gate the model again")


def test_fix_refuses_several_failing_signatures(cli, tmp_path):
    path = build_model(first="ABS", second="SQUARE").save(tmp_path)
    inputs = {"first.x": X, "second.x": X}
    expected = {"first.y": -X, "second.y": -X}
    assert cli(*prepare_gate_command(tmp_path, path, inputs, expected)).code == 1
    outcome = cli("fix", REPORT_PATH, "--dir", "fixed", "--out", "again")
    outcome.assert_refused("several signatures fail", "--signature")
