"""Export `outer` at every size and run it on WebGL. Takes a browser, tfjs and the last size."""

import sys
import tempfile
from functools import partial
from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np
from tfjs_page import open_tfjs_browser

browser, tfjs, converter, max_size = sys.argv[1:]
sys.path.append(converter)
sys.modules |= {n: ModuleType(n) for n in ("tensorflow_decision_forests", "tensorflow_hub")}
from tensorflowjs.converters import convert_jax  # noqa: E402


def outer(n: int, _params: Any) -> Any:
    line = jnp.linspace(0, 1, n, endpoint=False)
    return jnp.outer(line, line)


with (
    tempfile.TemporaryDirectory() as directory,
    open_tfjs_browser(browser, tfjs, directory) as new_page,
):
    predict = new_page()
    for n in range(1, int(max_size) + 1):
        fn = partial(outer, n)
        convert_jax(lambda p, fn=fn: fn(p), {}, input_signatures=[], model_dir=f"{directory}/{n}")
        np.testing.assert_allclose(predict("webgl", str(n), None), fn({}).ravel(), 1e-4, 1e-6)
