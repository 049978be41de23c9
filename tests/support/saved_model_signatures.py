"""Writes a SavedModel with the signatures `double` and `negate`, and no `serving_default`."""

import sys

import tensorflow as tf

module = tf.Module()
module.double = tf.function(lambda x: {"y": 2 * x}, input_signature=[tf.TensorSpec([3], name="x")])
module.negate = tf.function(lambda z: {"y": -z}, input_signature=[tf.TensorSpec([3], name="z")])
tf.saved_model.save(module, sys.argv[1], {"double": module.double, "negate": module.negate})
