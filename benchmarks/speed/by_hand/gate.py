"""Gate a model on three backends, in one page. Arguments: browser, tfjs, sample directory."""

import sys

import numpy as np
from tfjs_page import open_tfjs_browser

browser, tfjs, sample = sys.argv[1:]
(x,) = np.load(f"{sample}/inputs.npz").values()
(expected,) = np.load(f"{sample}/expected.npz").values()
with open_tfjs_browser(browser, tfjs, sample) as new_page:
    predict = new_page()
    for backend in ("cpu", "webgl", "wasm"):
        np.testing.assert_allclose(predict(backend, "model", x), expected.ravel(), 1e-4, 1e-5)
