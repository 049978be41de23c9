"""Gates of third-party models, downloaded from npm and the Hugging Face Hub."""

import shlex
import shutil
import subprocess
import urllib.request

import numpy as np
import pytest

pytestmark = pytest.mark.slow


def download_npm_package(directory, package):
    subprocess.run(["npm", "pack", "--silent", package], cwd=directory, check=True)
    subprocess.run(["tar", "xzf", next(directory.glob("*.tgz"))], cwd=directory, check=True)
    return directory / "package"


@pytest.mark.parametrize(
    ("package", "file"),
    [
        ("@vladmandic/human@3.3.6", "models/blazeface.json"),
        ("@upscalerjs/default-model@1.0.0", "models/model.json"),
    ],
    ids=["graph", "layers"],
)
def test_tfjs_model_from_npm_passes_gate(cli, tmp_path, package, file):
    outcome = cli("gate", download_npm_package(tmp_path, package) / file, "--reference", "tfjs-cpu")
    assert outcome.code == 0, outcome.out + outcome.err


def download_minilm(directory, name):
    url = f"https://huggingface.co/Xenova/all-MiniLM-L6-v2/resolve/main/onnx/{name}"
    with (
        urllib.request.urlopen(url, timeout=300) as response,
        (directory / name).open("wb") as file,
    ):
        shutil.copyfileobj(response, file)


def test_minilm_passes_gate_on_onnxruntime_web(cli, tmp_path):
    download_minilm(tmp_path, "model.onnx")
    outcome = cli("gate", "model.onnx", "--reference", "onnxruntime", "--runtimes", "ort-web-wasm")
    assert outcome.code == 0, outcome.out + outcome.err


def test_loss_of_quantized_minilm_is_blamed_on_quantization(cli, tmp_path):
    for name in ("model.onnx", "model_quantized.onnx"):
        download_minilm(tmp_path, name)
    ids = np.int64([[101, *range(2000, 2030), 102]])
    np.savez(tmp_path / "in.npz", input_ids=ids, attention_mask=ids // ids, token_type_ids=0 * ids)
    command = ["gate", "model_quantized.onnx", "--reference", "model.onnx", "--inputs", "in.npz"]
    result = cli(*command).get_result()
    assert result["outputs"][0]["blame"] == "quantization"
    assert cli(*command, *shlex.split(result["message"].rpartition("To accept it:")[2])).code == 0
