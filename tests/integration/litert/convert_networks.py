"""Write a small network in each of TensorFlow's quantization modes, and its float tensors."""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

output_directory = Path(sys.argv[1])
rng = np.random.default_rng(0)
kernel, dense_weights = (
    rng.normal(0, 0.2, shape).astype(np.float32) for shape in ((3, 3, 8, 16), (1024, 10))
)
images = rng.normal(size=(16, 1, 8, 8, 8)).astype(np.float32)
module = tf.Module()


@tf.function(input_signature=[tf.TensorSpec((1, 8, 8, 8), name="x")], autograph=False)
def network(x):
    return {
        "y": tf.reshape(tf.nn.relu(tf.nn.conv2d(x, kernel, 1, "SAME")), (1, -1)) @ dense_weights
    }


CALIBRATION_OPTIONS = {"representative_dataset": lambda: ([x] for x in images)}
OPS = tf.lite.OpsSet
OPTIONS_BY_MODE = {
    "float32": {"optimizations": []},
    "float16": {"target_spec": tf.lite.TargetSpec(supported_types=[tf.float16])},
    "dynamic-range": {},
    "int8": CALIBRATION_OPTIONS
    | {
        "target_spec": tf.lite.TargetSpec([OPS.TFLITE_BUILTINS_INT8]),
        "inference_input_type": tf.int8,
        "inference_output_type": tf.int8,
    },
    "int16": CALIBRATION_OPTIONS
    | {
        "target_spec": tf.lite.TargetSpec(
            [OPS.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8]
        )
    },
}
for mode, options in OPTIONS_BY_MODE.items():
    functions = [network.get_concrete_function()]
    converter = tf.lite.TFLiteConverter.from_concrete_functions(functions, module)
    for name, value in ({"optimizations": [tf.lite.Optimize.DEFAULT]} | options).items():
        setattr(converter, name, value)
    (output_directory / f"{mode}.tflite").write_bytes(converter.convert())
np.savez(output_directory / "inputs.npz", x=images[0])
np.savez(output_directory / "expected.npz", y=network(images[0])["y"].numpy())
