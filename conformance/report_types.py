"""The parts of a report that are plain dicts, here as in report.json. See docs/report.md."""

from typing import Any, Literal, TypedDict

# What computed a sample's expected outputs.
Source = Literal["jax", "file", "runtime", "model"]
JAX_SOURCE: Source = "jax"
# Values of `blame` other than a runtime.
EXPORTER = "the exporter"
INIT_SCRIPT = "the init script"
QUANTIZATION = "quantisation"
# The suffix of `blame` if no runtime has been shown to run the op.
OR_EXPORTER_SUFFIX = f" or {EXPORTER}"
# The value of `op` if the cause is a dynamic shape.
DYNAMIC_SHAPE_CAUSE = "An input's size that varies"


class Texture(TypedDict):
    """How WebGL laid out one tensor."""

    shape: list[int]
    texture: list[int]
    packed: bool


class StoredFailureRecord(TypedDict, total=False):
    """The location of a stored failure in the report directory, and the settings to rerun it."""

    folder: str
    source: Source
    classes: dict[str, list[str]]
    rtol: float | None
    atol: float | None
    tfjs_version: str | None
    init_script: str | None
    case: dict[str, Any]
    case_sha256: str | None
    inputs: dict[str, str]
    outputs: dict[str, str]
    # None for a gated model, which is named by the report and not copied.
    model: str | None
    # Whether its low-precision dtypes loosened the comparison.
    is_narrow: bool
    # The outputs that --require checks by metrics.
    by_measures: list[str]
    has_edge_inputs: bool
    # Only in reports of 0.1.0, which pooled the scales of a gate's samples.
    shares_scales: bool
    is_generated: bool


class Evidence(TypedDict, total=False):
    """Diagnostic data for a result, other than its outputs."""

    hlo: str
    custom_calls: list[str]
    textures: list[Texture]
    # The stored files that reproduce this result's failure.
    kept: StoredFailureRecord
    # In a failed gate: this sample with its expected outputs, regardless of this result's status.
    truth: StoredFailureRecord
    # For a failure at the stage "history": the samples that must run first on the same load, by
    # their positions in the gate.
    history: list[int]
    # The directory with those samples and this one, as a data set.
    replay: str
    explanation: list[str]


class Culprit(TypedDict, total=False):
    """The ops at fault for a failure, and the files that reproduce it."""

    op: str
    node: str
    # Every node that fails for this cause. `node` is the one in the reproducer.
    nodes: list[str]
    source: str | None
    blame: str
    message: str
    shapes: list[list[int]]
    reproducer: str | None
    draft: str | None
    confirmed: bool


class StoredOptions(TypedDict, total=False):
    """The options that a report records."""

    seed: int
    inputs_from: str
    rtol: float | None
    atol: float | None
    init_script: str | None
    requirements: list[str]
    timeout: float


class ResultSettings(StoredOptions, total=False):
    """The options of one result in a merged report, and its gate's oracle."""

    reference: str | None
    require: list[str]
    masks: list[str]


class Environment(StoredOptions, total=False):
    """The machine and the options of a job."""

    conformance: str
    started: str
    platform: str
    python: str
    exports: dict[str, int]
    toolchains: dict[str, dict[str, str]]
    # The fields of each runtime's Device.
    runtimes: dict[str, dict[str, Any]]


class AppliedRewrite(TypedDict):
    """One rewrite that `fix` made, and the nodes or weights that it changed."""

    name: str
    nodes: list[str]
    reason: str


class Change(TypedDict):
    """A measurement of the original model and of the fixed model. None means unknown."""

    before: float | None
    after: float | None


class RewriteCost(TypedDict):
    """What the rewrites cost: in the model's size, and in one warm run on each column."""

    bytes: Change
    seconds: dict[str, Change]


class WorkaroundRecord(TypedDict):
    """A verified workaround for a failure that does not modify the model."""

    # The column that failed.
    column: str
    description: str
    code: str
