import json
from pathlib import Path


class Adapter:
    """It forgets the bias from 37 elements on."""

    def __init__(self, on_gpu):
        self.versions = {"toy": "1.0"}

    def transpose(self, square):
        return square.T

    def load(self, model, example, evidence):
        line = json.loads(Path(model["path"]).read_text())

        def run(feed):
            x = feed[line["input"]]
            return {line["output"]: line["gain"] * x + (line["bias"] if x.size < 37 else 0)}

        return run
