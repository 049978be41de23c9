"""`python -m benchmarks.speed [NAME...]` prints the table in docs/speed.md."""

import argparse
import itertools
import json
import shutil
import sys
import tempfile
import urllib.request
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import tomlkit
from polygraphy.json import save_json

from benchmarks.speed.by_hand.tfjs_page import open_tfjs_browser
from benchmarks.speed.commands import CommandBenchmarks
from benchmarks.speed.measuring import Cost, format_row, measure_command, measure_pairs
from benchmarks.speed.workspace import BIN, DIRECTORY, Workspace
from conformance.fuzzing.generator.source import render_case_source
from conformance.fuzzing.generator.stream import generate_programs
from conformance.resources import MODELS_DIRECTORY
from conformance.toolchains.installers import chromium, environments, npm
from tests.support.models import SAMPLES, generate_floats, get_sample_arguments, write_dense_onnx

_PREFIX = "measure_"
_MINILM_URL = "https://huggingface.co/Xenova/all-MiniLM-L6-v2/resolve/main/onnx/model.onnx"
_FUZZ_PROGRAM_COUNT = 48
_FUZZ_RUNTIMES = {
    "without shaders": "node-cpu,node-wasm,tfjs-cpu,tfjs-wasm",
    "on the four backends": "tfjs-cpu,tfjs-wasm,tfjs-webgl,tfjs-webgpu",
}
_SCALING_COMMAND = ["run", DIRECTORY / "cases.py", "--runtimes", "jax-jit,onnxruntime,tfjs-webgl"]


class Benchmarks:
    """Each public method is a benchmark, named as on the command line, that yields table rows."""

    def __init__(self, directory: Path, slow_pair_count: int) -> None:
        self._slow_pair_count = slow_pair_count
        self._directory = directory
        self._page_arguments = [
            chromium.find_or_install_browser(print),
            npm.ensure_node_modules("tfjs", None, print) / "@tensorflow",
        ]
        self._workspace = Workspace(directory)

    def measure_help(self) -> Iterator[str]:
        numpy = partial(self._workspace.measure_command, sys.executable, "-c", "import numpy")
        yield format_row(
            "`--help`", measure_pairs(partial(self._workspace.measure_harness, "--help"), numpy, 15)
        )

    def measure_onnx(self) -> Iterator[str]:
        x = generate_floats(4, 64)
        weights = generate_floats(64, 32, seed=1)
        model = write_dense_onnx(self._directory / "dense.onnx", weights)
        yield format_row(
            "`gate`, a small ONNX model", self._compare_with_polygraphy(model, [{"x": x}])
        )

    def measure_minilm(self) -> Iterator[str]:
        feeds = [_generate_tokens(128, seed=0)]
        yield format_row("`gate`, MiniLM", self._compare_with_polygraphy(self._minilm, feeds))

    def measure_samples(self) -> Iterator[str]:
        feeds = [_generate_tokens(8 + index % 33, seed=index) for index in range(1000)]
        costs = self._compare_with_polygraphy(self._minilm, feeds[:50], pair_count=9)
        yield format_row("`gate`, MiniLM, 50 samples", costs)
        session = onnxruntime.InferenceSession(self._minilm)
        names = [output.name for output in session.get_outputs()]

        def prepare_gate(sample_count: int) -> Callable[[], Cost]:
            samples = (
                (feed, dict(zip(names, session.run(names, feed), strict=True)))
                for feed in feeds[:sample_count]
            )
            options = _write_data_set(self._directory / f"minilm{sample_count}", samples)
            command = [BIN / "conformance", "gate", self._minilm, *options]
            return partial(
                measure_command,
                command,
                self._directory,
                self._workspace.environment,
                track_memory=True,
            )

        costs = measure_pairs(prepare_gate(1000), prepare_gate(50), self._slow_pair_count)
        yield format_row("1,000 samples, against 50", costs)
        yield format_row("The same, in memory", costs, of_memory=True)

    def measure_images(self) -> Iterator[str]:
        sample = SAMPLES / "cnn"
        ((input_name, image),) = np.load(sample / "inputs.npz").items()
        (output_name,) = np.load(sample / "expected.npz")
        images = [generate_floats(*image.shape, seed=seed) for seed in range(100)]
        with open_tfjs_browser(*map(str, self._page_arguments), str(sample)) as new_page:
            predict = new_page()
            output_shape = np.load(sample / "expected.npz")[output_name].shape
            samples = [
                ({input_name: x}, {output_name: predict("cpu", "model", x).reshape(output_shape)})
                for x in images
            ]
        directory = self._directory / "images"
        options = _write_data_set(directory, samples)
        measure_harness = partial(
            self._workspace.measure_harness, "gate", sample / "model", *options
        )
        script = [sys.executable, DIRECTORY / "by_hand/data_set.py", *self._page_arguments]
        measure_script = partial(self._workspace.measure_command, *script, sample, directory)
        costs = measure_pairs(measure_harness, measure_script, self._slow_pair_count)
        yield format_row("`gate`, tfjs, 100 samples", costs)

    def measure_gate(self) -> Iterator[str]:
        measure_harness = partial(
            self._workspace.measure_harness, "gate", *get_sample_arguments("cnn")
        )
        yield format_row(
            "`gate`, tfjs",
            measure_pairs(measure_harness, partial(self._measure_manual_gate, SAMPLES / "cnn"), 9),
        )

    def measure_gates(self) -> Iterator[str]:
        copies = [shutil.copytree(SAMPLES / "cnn", self._directory / f"cnn{n}") for n in range(10)]
        files = {"model": "model", "inputs": "inputs.npz", "expected": "expected.npz"}
        tables = [{key: f"{copy.name}/{name}" for key, name in files.items()} for copy in copies]
        configuration = self._directory / "gates.toml"
        configuration.write_text(tomlkit.dumps({"gate": tables}))

        def measure_sequential_gates() -> Cost:
            return Cost(sum(self._measure_manual_gate(copy).seconds for copy in copies))

        measure_harness = partial(
            self._workspace.measure_harness, "gate", "--config", configuration
        )
        yield format_row(
            "Ten such gates",
            measure_pairs(measure_harness, measure_sequential_gates, self._slow_pair_count),
        )

    def measure_again(self) -> Iterator[str]:
        run = ["run", MODELS_DIRECTORY / "networks.py", "--runtimes", "onnxruntime,tfjs-webgl"]
        costs = [
            [self._workspace.measure_uncached(*run), self._workspace.measure_harness(*run)][::-1]
            for _ in range(self._slow_pair_count)
        ]
        report = json.loads((self._directory / "conformance-report/report.json").read_text())
        export_count = report["environment"]["exports"]["made"]
        yield format_row(f"The same `run` again ({export_count} exports)", costs)

    def measure_sweep(self) -> Iterator[str]:
        options = ["--size", "n=1..256", "--toolchain", "legacy", "--runtimes", "tfjs-webgl"]
        measure_harness = partial(
            self._workspace.measure_uncached,
            "sweep",
            f"{MODELS_DIRECTORY}/incidents.py::outer",
            *options,
        )
        python = environments.ensure_managed_python("legacy", ["playwright"], print)
        script = [python, DIRECTORY / "by_hand/sweep.py", *self._page_arguments]
        loop = partial(
            self._workspace.measure_command,
            *script,
            environments.ensure_tensorflowjs_directory(print),
            256,
        )
        yield format_row("`sweep`", measure_pairs(measure_harness, loop, self._slow_pair_count))

    def measure_cases(self) -> Iterator[str]:
        many, few = (
            partial(self._workspace.measure_uncached, *_SCALING_COMMAND, CASES=n) for n in (100, 10)
        )
        costs = measure_pairs(many, few, self._slow_pair_count)
        yield format_row("100 cases, against 10", costs)
        yield format_row("The same, in memory", costs, of_memory=True)

    def measure_elements(self) -> Iterator[str]:
        large, small = (
            partial(self._workspace.measure_uncached, *_SCALING_COMMAND, ELEMENTS=n)
            for n in (16_000_000, 1_600_000)
        )
        yield format_row(
            "16M elements, against 1.6M", measure_pairs(large, small, self._slow_pair_count)
        )

    def measure_fuzz(self) -> Iterator[str]:
        directory = self._directory / "programs"
        directory.mkdir()
        for program in itertools.islice(generate_programs(0), _FUZZ_PROGRAM_COUNT):
            name = f"program_{program.number}"
            (directory / f"{name}.py").write_text(render_case_source(program, name))
        for label, runtimes in _FUZZ_RUNTIMES.items():
            fuzz = partial(
                self._workspace.measure_allowing_failures,
                "fuzz",
                "--runtimes",
                runtimes,
                "--programs",
                _FUZZ_PROGRAM_COUNT,
            )
            run = partial(
                self._workspace.measure_allowing_failures, "run", directory, "--runtimes", runtimes
            )
            yield format_row(f"`fuzz` {label}", measure_pairs(fuzz, run, self._slow_pair_count))

    def measure_programs(self) -> Iterator[str]:
        fuzz = partial(
            self._workspace.measure_allowing_failures,
            "fuzz",
            "--runtimes",
            "tfjs-wasm",
            "--programs",
        )
        costs = measure_pairs(partial(fuzz, 320), partial(fuzz, 80), self._slow_pair_count)
        yield format_row("320 programs, against 80, in memory", costs, of_memory=True)

    def measure_dense(self) -> Iterator[str]:
        return self._measure_commands("dense")

    def measure_dinov2(self) -> Iterator[str]:
        return self._measure_commands("dinov2")

    def measure_t5(self) -> Iterator[str]:
        return self._measure_commands("t5")

    def measure_whisper(self) -> Iterator[str]:
        return self._measure_commands("whisper")

    def _measure_commands(self, network: str) -> Iterator[str]:
        return CommandBenchmarks(self._workspace, network, self._slow_pair_count).iter_rows()

    @cached_property
    def _minilm(self) -> Path:
        return Path(urllib.request.urlretrieve(_MINILM_URL, self._directory / "minilm.onnx")[0])

    def _compare_with_polygraphy(
        self, model: Path, feeds: list[dict[str, Any]], pair_count: int = 15
    ) -> list[list[Cost]]:
        inputs = str(self._directory / "inputs.json")
        outputs = self._directory / "outputs.json"
        save_json(feeds, inputs)
        run = [BIN / "polygraphy", "run", model, "--onnxrt", "--load-inputs", inputs]
        self._workspace.measure_command(*run, "--save-outputs", outputs)
        measure_harness = partial(
            self._workspace.measure_harness,
            "gate",
            model,
            "--inputs",
            inputs,
            "--expected",
            outputs,
        )
        return measure_pairs(
            measure_harness,
            partial(self._workspace.measure_command, *run, "--load-outputs", outputs),
            pair_count,
        )

    def _measure_manual_gate(self, sample: Path) -> Cost:
        return self._workspace.measure_command(
            sys.executable, DIRECTORY / "by_hand/gate.py", *self._page_arguments, sample
        )


def _generate_tokens(length: int, seed: int) -> dict[str, Any]:
    ids = np.random.default_rng(seed).integers(1000, 30000, (1, length))
    return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}


def _write_data_set(directory: Path, samples: Iterable[tuple[Any, Any]]) -> list[object]:
    """Save each pair of inputs and expected outputs, and return the options that name them."""
    for index, tensors_by_role in enumerate(samples):
        for role, tensors in zip(("inputs", "expected"), tensors_by_role, strict=True):
            (directory / role).mkdir(parents=True, exist_ok=True)
            np.savez(directory / role / f"{index}.npz", **tensors)
    return ["--inputs", directory / "inputs", "--expected", directory / "expected"]


def main() -> None:
    names = [name.removeprefix(_PREFIX) for name in vars(Benchmarks) if name.startswith(_PREFIX)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(names)}")
    parser.add_argument("--pairs", type=int, default=3, help="for those that take minutes")
    arguments = parser.parse_args()
    selected = arguments.names or names
    if unknown := set(selected) - set(names):
        parser.error(f"there is no benchmark {min(unknown)}")
    print("| Work | Ours | Baseline | Ratio | Pairs |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        benchmarks = Benchmarks(Path(directory), arguments.pairs)
        for name in selected:
            for row in getattr(benchmarks, _PREFIX + name)():
                print(row, flush=True)


if __name__ == "__main__":
    main()
