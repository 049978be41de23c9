import json
from pathlib import Path

import numpy as np

from conformance.formats.exporting import build_export_result


def start():
    return {}


def export(program, outputs, model_directory):
    ((name, spec),) = program.arguments.items()
    bias, one = (float(program.call_flat(np.full(spec.shape, x, spec.dtype))[0][0]) for x in (0, 1))
    line = {"input": name, "output": outputs[0], "gain": one - bias, "bias": bias}
    Path(model_directory, "line.toy").write_text(json.dumps(line))
    return build_export_result([name], outputs)
