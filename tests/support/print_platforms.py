"""Prints the platforms that a SavedModel's XlaCallModule was lowered for."""

import sys
from pathlib import Path

from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

if __name__ == "__main__":
    saved_model = SavedModel.FromString(Path(sys.argv[1], "saved_model.pb").read_bytes())
    functions = saved_model.meta_graphs[0].graph_def.library.function
    calls = [
        node for function in functions for node in function.node_def if node.op == "XlaCallModule"
    ]
    print(*sorted({name.decode() for node in calls for name in node.attr["platforms"].list.s}))
