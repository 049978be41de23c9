"""Print each generated program whose declared output shapes or dtypes differ from JAX's.

Runs in a toolchain, and reads a JSON list of (source, expected output types) from stdin.
"""

import json
import sys

import jax

for source, expected_types in json.load(sys.stdin):
    namespace = {}
    exec(source, namespace)
    outputs = jax.eval_shape(namespace["fn"], *namespace["arguments"])
    actual_types = [[list(output.shape), output.dtype.name] for output in outputs]
    if actual_types != expected_types:
        print(source, outputs, expected_types)
