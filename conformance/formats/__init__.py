"""One subpackage per model format. Workers load each `__init__.py`, so none imports anything."""


def guess_worker_module(arguments: list[str]) -> str:
    """Guess the module that the first worker of a gate imports, from its unparsed `arguments`."""
    if any(argument.lower().endswith(".onnx") for argument in arguments):
        return "conformance.formats.onnx.adapter"
    return "conformance.runtimes.browser_worker"
