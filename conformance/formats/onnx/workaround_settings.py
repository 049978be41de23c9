"""onnxruntime settings that can work around a runtime bug, cheapest first."""

from conformance.formats.interface import WorkaroundSetting

_LOWER_OPTIMIZATION_LABEL = "Lower the graph optimization level"
NATIVE = [
    WorkaroundSetting(
        _LOWER_OPTIMIZATION_LABEL,
        f"options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.{level}",
        optimization=level,
    )
    for level in ("ORT_ENABLE_EXTENDED", "ORT_ENABLE_BASIC", "ORT_DISABLE_ALL")
]
WEB = [
    WorkaroundSetting(
        _LOWER_OPTIMIZATION_LABEL,
        f'await ort.InferenceSession.create(model, {{ graphOptimizationLevel: "{level}" }});',
        optimization=level,
    )
    for level in ("extended", "basic", "disabled")
]
CPU_FALLBACK = WorkaroundSetting(
    "Run on the CPU",
    'onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])',
    runtime="onnxruntime",
)
WASM_FALLBACK = WorkaroundSetting(
    "Use the wasm provider",
    'await ort.InferenceSession.create(model, { executionProviders: ["wasm"] });',
    runtime="ort-web-wasm",
)
