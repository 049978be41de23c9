"""A minimal hand-written tfjs driver: one process, one browser, tensors as bytes."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import numpy as np
from playwright.sync_api import sync_playwright

_FLAGS = ["--use-angle=swiftshader", "--enable-unsafe-swiftshader", "--no-first-run"]
_FLAGS += ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
Predict = Callable[[str, str, Any], Any]


@contextlib.contextmanager
def open_tfjs_browser(browser: str, tfjs: str, models: str) -> Iterator[Callable[[], Predict]]:
    """Yield a function that opens a page and returns that page's `predict`."""
    roots = {"here": Path(__file__).parent, "tfjs": Path(tfjs), "models": Path(models)}
    tensors: dict[str, bytes] = {}

    class Handler(SimpleHTTPRequestHandler):
        def translate_path(self, path: str) -> str:
            _, root, relative_path = path.split("/", 2)
            return str(roots[root] / relative_path)

        def do_GET(self) -> None:
            return self._reply(tensors["input"]) if self.path == "/input" else super().do_GET()

        def do_POST(self) -> None:
            tensors["output"] = self.rfile.read(int(self.headers["Content-Length"]))
            self._reply(b"")

        def _reply(self, body: bytes) -> None:
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: Any) -> None:
            """Suppress the request log."""

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=browser, args=_FLAGS)

        def new_page() -> Predict:
            page = chromium.new_page()
            page.goto(f"http://127.0.0.1:{server.server_port}/here/index.html")

            def predict(backend: str, model: str, x: Any) -> Any:
                tensors["input"] = b"" if x is None else x.tobytes()
                shape = None if x is None else list(x.shape)
                page.evaluate("predict", [backend, f"/models/{model}/model.json", shape])
                return np.frombuffer(tensors["output"], np.float32)

            return predict

        yield new_page
