import json

from conformance.artifacts import Artifact, Port
from conformance.formats.interface import (
    Exporter,
    ExportSupport,
    Format,
    ReadingSupport,
    build_python_runtime_spec,
)


def read(path):
    line = json.loads(path.read_text())
    inputs, outputs = ((Port(line[end], "float32", (None,)),) for end in ("input", "output"))
    return Artifact("toy", path, inputs, outputs, {path.name: path})


TOY = Format(
    name="toy",
    runtimes={"toy-numpy": build_python_runtime_spec("tests.support.toy.adapter", "numpy")},
    gate_defaults=("toy-numpy",),
    reading=ReadingSupport(pattern="*.toy", description="a .toy file", read=read),
    exporting=ExportSupport(exporter=lambda toolchain: Exporter("tests.support.toy.exporter")),
)
