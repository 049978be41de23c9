"""Gate a data set on three backends, in one page. Arguments: browser, tfjs, model, data set."""

import sys
from pathlib import Path

import numpy as np
from tfjs_page import open_tfjs_browser

browser, tfjs, model, data_set = sys.argv[1:]
with open_tfjs_browser(browser, tfjs, model) as new_page:
    predict = new_page()
    for backend in ("cpu", "webgl", "wasm"):
        for file in Path(data_set, "inputs").iterdir():
            (x,) = np.load(file).values()
            (expected,) = np.load(Path(data_set, "expected", file.name)).values()
            np.testing.assert_allclose(predict(backend, "model", x), expected.ravel(), 1e-4, 1e-5)
