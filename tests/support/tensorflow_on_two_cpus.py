"""Runs SavedModels through the tf-gpu adapter, with a second logical CPU in place of the GPU.

Prints a JSON object that maps each model to its evidence or its `UnsupportedError` message.
"""

import json
import sys

import numpy as np
import tensorflow as tf
from jax.experimental import jax2tf

from conformance.errors import UnsupportedError
from conformance.formats.savedmodel.adapter import Adapter


def run_on_host(op, *arguments):
    with tf.device("/device:CPU:0"):
        return op(*arguments)


def run_sin_on_host(x):
    return run_on_host(tf.sin, x)


def to_tf_function(body, **options):
    return tf.function(body, autograph=False, **options)


def to_noinline_function(body):
    return to_tf_function(body, experimental_attributes={"_noinline": True})


def wrap_in_loop(body):
    return lambda x: tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, body(y)), (0, x))[1]


def to_int32(x):
    return tf.cast(x, tf.int32)


# No model has consecutive unary ops, since TensorFlow fuses those across CPU devices.
MODELS = {
    # Must be first: only the first upload in a process leaves a graph that could be miscounted.
    "nothing": lambda x: tf.reshape(x, [-1, 1]),
    "plain": lambda x: tf.sin(x) * x,
    "jax2tf": jax2tf.convert(lambda x: x * x + 1, polymorphic_shapes=["n"], with_gradient=False),
    "compiled": to_tf_function(run_sin_on_host, jit_compile=True),
    "loop": wrap_in_loop(tf.sin),
    "call": to_noinline_function(tf.sin),
    "shapes": lambda x: tf.reshape(tf.sin(x), [tf.size(x) // 2, 2]),
    "pinned shapes": lambda x: tf.reshape(
        tf.sin(x), [run_on_host(tf.math.floordiv, tf.size(x), 2), 2]
    ),
    "int32": lambda x: tf.abs(to_int32(x)) + 7,
    "pinned": lambda x: run_sin_on_host(x) * x,
    "pinned in a call": lambda x: to_tf_function(run_sin_on_host)(x) * x,
    "pinned in a call that stays": lambda x: to_noinline_function(run_sin_on_host)(x) * x,
    "pinned in a loop": wrap_in_loop(run_sin_on_host),
    "pinned in a branch": lambda x: tf.cond(x[0] > 9, lambda: run_sin_on_host(x), lambda: x),
    "pinned integers": lambda x: run_on_host(tf.abs, to_int32(x)),
    "no kernel in a call": to_noinline_function(lambda x: tf.strings.to_number(tf.as_string(x))),
}


def run_model(adapter, body, path):
    module = tf.Module()
    module.f = to_tf_function(
        lambda x: {"y": body(x)}, input_signature=[tf.TensorSpec([None], name="x")]
    )
    tf.saved_model.save(module, path, signatures=module.f)
    feed = {"x": np.arange(4, dtype=np.float32)}
    evidence = {}
    run = adapter.load({"path": path}, feed, evidence)
    try:
        run(feed)
        run(feed)
    except UnsupportedError as error:
        return str(error)
    return evidence


if __name__ == "__main__":
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    adapter = Adapter(True, card="/device:CPU:1")
    outcomes = {
        name: run_model(adapter, body, f"{sys.argv[1]}/{name}") for name, body in MODELS.items()
    }
    print(json.dumps(outcomes))
