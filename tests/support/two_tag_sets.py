"""Writes a SavedModel that computes 2 * x under the tag `serve` and 3 * x under `train`."""

import sys

import tensorflow.compat.v1 as tf

directory, as_text = sys.argv[1:]
tf.disable_eager_execution()
builder = tf.saved_model.Builder(directory)
for tag, gain in (("train", 3), ("serve", 2)):
    with tf.Session(graph=tf.Graph()) as session:
        x = tf.placeholder(tf.float32, [3])
        signatures = {
            "serving_default": tf.saved_model.predict_signature_def({"x": x}, {"y": gain * x})
        }
        if tag == "train":
            builder.add_meta_graph_and_variables(session, [tag], signatures)
        else:
            builder.add_meta_graph([tag], signatures)
builder.save(as_text=as_text == "True")
