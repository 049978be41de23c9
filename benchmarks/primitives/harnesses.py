"""The operator suite in JAX's wheel, as one case. Run as a script, this lists the suite."""

import json
import os
from typing import Any

import numpy as np
from jax._src.internal_test_util import test_harnesses

HARNESSES = sorted(
    (
        harness
        for harness in test_harnesses.all_harnesses
        if harness.dtype in (np.float32, np.int32, np.bool_) and harness.filter("cpu")
    ),
    key=lambda harness: harness.fullname,
)


def _build(index: int) -> tuple[Any, tuple[Any, ...]]:
    selected = HARNESSES[index]
    return selected.dyn_fun, tuple(selected.dyn_args_maker(np.random.RandomState(0)))


if __name__ == "__main__":
    print(json.dumps([[entry.group_name, entry.fullname] for entry in HARNESSES]))
else:
    from conformance import case

    harness = case(sizes={"index": json.loads(os.environ["HARNESS_INDICES"])})(_build)
