"""Whole models, through the commands, on the current toolchain."""

from pathlib import Path

import numpy as np
import pytest

from tests.support.cli import MODELS

pytestmark = pytest.mark.slow
PRETRAINED = Path(__file__).with_name("pretrained.py")


def run_cases(cli, targets, runtimes):
    options = ("--toolchain", "current", "--runtimes", ",".join(runtimes), "--timeout", 900)
    outcome = cli("run", *targets, *options)
    assert outcome.code == 0, outcome.out + outcome.err
    return outcome


def test_bundled_networks_pass_on_every_backend(cli):
    runtimes = ("tfjs-cpu", "tfjs-webgl", "tfjs-wasm", "tfjs-webgpu")
    outcome = run_cases(cli, [MODELS / "networks.py", MODELS / "networks_nnx.py"], runtimes)
    for case in ("cnn", "transformer", "transformer_nnx", "rnn"):
        assert outcome.get_statuses(case=case, profile=None) == dict.fromkeys(runtimes, "pass")


@pytest.mark.parametrize("case", ["resnet18", "minilm"])
def test_pretrained_model_passes(cli, case):
    runtimes = ("tfjs-wasm", "tfjs-webgl")
    outcome = run_cases(cli, [f"{PRETRAINED}::{case}"], runtimes)
    assert outcome.get_statuses() == dict.fromkeys(runtimes, "pass")
    assert outcome.get_result(runtime="tfjs-webgl")["gpu_calls"] > 0


def export_and_gate(cli, case, format_name, runtimes, *options):
    common_options = ("--toolchain", "current", "--timeout", 900)
    export_outcome = cli(
        "export",
        f"{PRETRAINED}::{case}",
        "--to",
        format_name,
        "--dir",
        "m",
        *common_options,
        *options,
    )
    assert export_outcome.code == 0, export_outcome.err
    oracle_options = ("--inputs", "m", "--expected", "m")
    outcome = cli("gate", "m", *oracle_options, "--runtimes", ",".join(runtimes), "--timeout", 900)
    assert outcome.code == 0, outcome.out + outcome.err
    assert sorted(result["runtime"] for result in outcome.list_results(status="pass")) == sorted(
        2 * runtimes
    )
    return outcome


def test_sampling_decoder_with_growing_cache_matches_jax_tokens(cli, tmp_path):
    shapes = ("--shape", "ids=n", "--shape", "past=6,p,...")
    outcome = export_and_gate(cli, "decode_step", "tfjs", ["tfjs-wasm", "tfjs-webgl"], *shapes)
    assert len(set(np.load(tmp_path / "m/expected.npz")["tokens"])) > 4
    # A near tie that resolved differently would pass with a warning, so check for warnings too.
    token_outputs = [
        o for r in outcome.list_results() for o in r["outputs"] if o["name"] == "tokens"
    ]
    assert [output["mismatches"] for output in token_outputs] == [0] * 4
    assert [output["warnings"] for output in token_outputs] == [[]] * 4


def test_audio_front_end_passes_on_every_backend(cli):
    runtimes = ["tfjs-cpu", "tfjs-webgl", "tfjs-wasm", "tfjs-webgpu"]
    export_and_gate(cli, "log_mel", "tfjs", runtimes, "--shape", "audio=b,_")


@pytest.mark.parametrize(
    ("format_name", "runtimes"),
    [("tfjs", ["tfjs-wasm", "tfjs-webgl"]), ("onnx", ["onnxruntime", "ort-web-wasm"])],
)
def test_float16_classifier_passes_with_dynamic_batch(cli, tmp_path, format_name, runtimes):
    options = ("--shape", "images=b,...", "--quantize", "float16")
    export_and_gate(cli, "resnet18", format_name, runtimes, *options)
    files = [path for path in (tmp_path / "m").iterdir() if path.suffix != ".npz"]
    assert sum(path.stat().st_size for path in files) < 2.1 * 11_700_000
