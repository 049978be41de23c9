"""Copy a model and its sample as raw bytes, for a page to fetch. Argument: their directory."""

import shutil
import sys
from pathlib import Path

import numpy as np

source = Path(sys.argv[1])
output_directory = Path("by_hand_site")
output_directory.mkdir(exist_ok=True)
shutil.copy(source / "model.onnx", output_directory)
for role in ("inputs", "expected"):
    for name, array in np.load(source / f"{role}.npz").items():
        array.tofile(output_directory / f"{name}.bin")
