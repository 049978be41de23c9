"""Standalone reproducers, which do not depend on this package, and upstream bug report drafts."""

import base64
import functools
import gzip
import json
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from conformance.artifacts import Array, Artifact, Tensors, get_dtype_kind
from conformance.compare.precision import CLASS_RANKS, GPU_TRIGONOMETRY_CLASS, get_loosest_precision
from conformance.formats.registry import FORMATS
from conformance.report.text import escape_unprintable, to_single_line
from conformance.report_types import EXPORTER, Culprit
from conformance.resources import BROWSER_DIRECTORY, PACKAGE
from conformance.results import OutputResult, Result

_MAX_LITERAL_ELEMENTS = 512
_DEFAULT_TOLERANCE = 1e-3
_IMPORT_STATEMENT = re.compile(r"^import .* from \"\./(.*)\";\n", re.M)


@dataclass(frozen=True)
class Diagnosis:
    """A culprit and the failures that it explains."""

    culprit: Culprit
    # The results of the extracted subgraph and of the full model.
    subgraph_result: Result
    model_result: Result
    # One line for each tensor and node of the subgraph.
    graph: Sequence[str] = ()
    init_script: str | None = None

    @property
    def title(self) -> str:
        verb = "gives a wrong result" if self.subgraph_result.status == "mismatch" else "fails"
        op = self.culprit["op"]
        subject = f"The export of {op}" if self.culprit["blame"] == EXPORTER else op
        return to_single_line(f"{subject} {verb} on {self.model_result.column}")

    @property
    def environment(self) -> list[str]:
        """The versions, renderer and settings with which the failure occurred."""
        lines = [f"{name} {version}" for name, version in self.model_result.versions.items()]
        if self.model_result.renderer:
            lines.append(f"renderer: {self.model_result.renderer}")
        lines += [
            f"flag {name} = {json.dumps(value)}"
            for name, value in self.subgraph_result.flags.items()
        ]
        if self.init_script:
            lines.append("patched by an init script")
        return list(map(to_single_line, lines))


@dataclass(frozen=True)
class OutputCheck:
    """One expected output, with its tolerances.

    An element mismatches if its distance from `expected` exceeds both `atol` and `rtol`.
    """

    expected: Array
    atol: float
    rtol: float


def build_checks(
    expected: Tensors, subgraph_result: Result, model_names: Mapping[str, str] | None
) -> dict[str, OutputCheck]:
    """Return an `OutputCheck` for each output, keyed by its name in `model_names`, if given."""
    output_results = {output.name: output for output in subgraph_result.outputs}
    return {
        model_names[name] if model_names else name: _build_check(array, output_results.get(name))
        for name, array in expected.items()
    }


def _build_check(expected: Array, output_result: OutputResult | None) -> OutputCheck:
    """Choose tolerances for `expected`, from the recorded comparison if it has an error ratio.

    The worst element's error divided by the error ratio is the absolute tolerance that applied.
    """
    if get_dtype_kind(expected.dtype) in ("bool", "integer"):
        return OutputCheck(expected, 0, 0)
    precision = (output_result and output_result.precision) or ""
    precision_tolerance = _DEFAULT_TOLERANCE
    if precision in CLASS_RANKS and precision != GPU_TRIGONOMETRY_CLASS:
        precision_tolerance = get_loosest_precision([precision]).tolerance
    if output_result and output_result.worst and output_result.share:
        error = abs(complex(output_result.worst.actual) - complex(output_result.worst.expected))
        return OutputCheck(
            expected,
            float(f"{error / output_result.share:.3g}"),
            min(precision_tolerance, _DEFAULT_TOLERANCE),
        )
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return OutputCheck(
        expected, max(precision_tolerance, _DEFAULT_TOLERANCE) * float(scale), _DEFAULT_TOLERANCE
    )


def render_program_source(**variables: Any) -> str:
    """Render Python source that defines `fn` and `arguments`."""
    return render_template("program.py.jinja", **variables)


def render_case_source(program: str, *, x64: bool) -> str:
    return render_template("case.py.jinja", program=program, x64=x64)


def render_script(
    template: str,
    diagnosis: Diagnosis,
    checks: Mapping[str, OutputCheck],
    *,
    on_gpu: bool,
    **variables: Any,
) -> str:
    """Render a Python reproducer from a format's `template`.

    `variables` holds either `program` or the template's variables for a model.
    """
    return render_template(template, diagnosis=diagnosis, checks=checks, on_gpu=on_gpu, **variables)


def render_page(
    diagnosis: Diagnosis,
    options: Mapping[str, Any],
    library: Mapping[str, Path],
    model: Artifact,
    request: Mapping[str, Any],
    checks: Mapping[str, OutputCheck],
) -> str:
    """Render a self-contained HTML reproducer that embeds `library`, `model` and the inputs."""
    problem = {key: options.get(key) for key in ("backend", "flags", "initScript")}
    problem |= {
        "description": request["model"],
        "inputs": {
            name: _serialize_tensor(array) for name, array in request["feeds"]["run"].items()
        },
        "expected": {
            name: _serialize_tensor(check.expected) | {"atol": check.atol, "rtol": check.rtol}
            for name, check in checks.items()
        },
    }
    embed = FORMATS[model.format].localization.get_embedded_model
    model_entries, model_files = embed(model) if embed else ({}, model.files)
    problem |= model_entries
    files = {**library, **model_files}
    main_module = (BROWSER_DIRECTORY / f"reproducer_{options['library']}.mjs").read_text()
    imported_modules = [
        (BROWSER_DIRECTORY / name).read_text() for name in _IMPORT_STATEMENT.findall(main_module)
    ]
    return render_template(
        "page.html.jinja",
        diagnosis=diagnosis,
        problem=json.dumps(problem).replace("<", "\\u003c"),
        script=_IMPORT_STATEMENT.sub("", "\n".join([*imported_modules, main_module])),
        files={name: _encode_file(path, path.stat().st_mtime_ns) for name, path in files.items()},
    )


def render_bug_report(diagnosis: Diagnosis, program: str | None) -> str:
    return render_template("draft.md.jinja", diagnosis=diagnosis, program=program)


@functools.lru_cache(maxsize=8)
def _encode_file(path: Path, mtime_ns: int) -> str:
    """Return the file at `path` as base64 gzip. `mtime_ns` only invalidates the cache."""
    return base64.b64encode(gzip.compress(path.read_bytes(), 6, mtime=0)).decode()


def _serialize_tensor(array: Array) -> dict[str, Any]:
    flat = np.ascontiguousarray(array).reshape(-1)
    flat = flat.view(flat.real.dtype) if get_dtype_kind(flat.dtype) == "complex" else flat
    values: Sequence[Any]
    if get_dtype_kind(flat.dtype) == "float":
        # JSON has no NaN, but JavaScript's Number parses "NaN" and "Infinity".
        values = [
            value if np.isfinite(value) else json.dumps(value)
            for value in flat.astype(float).tolist()
        ]
    else:
        values = [str(value) if flat.itemsize == 8 else int(value) for value in flat.tolist()]
    return {"dtype": array.dtype.name, "shape": array.shape, "values": values}


def _to_python_expression(array: Array) -> str:
    """Return a Python expression for `array`.

    A large or complex array uses `unpack`, which the templates define.
    """
    dtype = f'"{array.dtype.name}"'
    if array.size > _MAX_LITERAL_ELEMENTS or get_dtype_kind(array.dtype) == "complex":
        return f'unpack("{_encode_bytes(array.tobytes())}", {dtype}, {array.shape})'
    printable_array = array.astype(np.float32) if array.dtype.kind == "V" else array
    literals = (re.sub("(nan|inf)", r"np.\1", str(value)) for value in printable_array.reshape(-1))
    return f"np.array([{', '.join(literals)}], {dtype}).reshape({array.shape})"


def _encode_bytes(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data, 1)).decode()


@functools.cache
def _get_jinja_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([Path(__file__).parent, PACKAGE]),
        autoescape=jinja2.select_autoescape(["html.jinja"], default_for_string=False),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "python": _to_python_expression,
        "compress": _encode_bytes,
        "repr": repr,
        "single_line": to_single_line,
        "printable": escape_unprintable,
    }
    return environment


def render_template(template_name: str, /, **variables: Any) -> str:
    """Render a template, named relative to this directory or to the package root."""
    return _get_jinja_environment().get_template(template_name).render(variables)
