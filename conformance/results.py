"""The result and report types. Their fields are the keys of report.json."""

import re
import zlib
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from conformance.cases import Sizes, format_case_label
from conformance.errors import Cause, ModelStage, Stage, Status
from conformance.report_types import (
    AppliedRewrite,
    Culprit,
    Environment,
    Evidence,
    ResultSettings,
    RewriteCost,
    WorkaroundRecord,
)

Verdict = Literal["pass", "fail", "incomplete"]
Blame = Literal["runtime", "conversion", "quantization"]
FlagValue = bool | int | float
FAILURE_STATUSES: tuple[Status, ...] = ("mismatch", "error", "unsupported")
USAGE_EXIT_CODE = 2
INTERRUPTED_EXIT_CODE = 130
LOCALIZABLE_COMMANDS = ("run", "gate", "sweep")
DEFAULT_BROWSER = "chromium"
REMOTE = "remote"
BROWSERS = (DEFAULT_BROWSER, "firefox", "webkit", REMOTE)


@dataclass(frozen=True)
class Element:
    """One element of an output. Values are text, since JSON has no NaN and rounds integers."""

    index: list[int]
    expected: str
    actual: str


@dataclass(frozen=True)
class OutputResult:
    """The verdict on one output."""

    name: str
    status: Status
    message: str = ""
    pattern: str | None = None
    elements: int = 0
    mismatches: int = 0
    worst: Element | None = None
    # The maximum ratio of error to tolerance; None if it is not finite.
    share: float | None = None
    precision: str | None = None
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # For a mismatch: the next worst elements, and a thumbnail of expected, actual and error.
    also_wrong: list[Element] = field(default_factory=list)
    picture: dict[str, Any] | None = None
    # With --rtol or --atol: the status under the automatic tolerance.
    automatic_status: Status | None = None
    # The number of elements that noise can move past the cap.
    too_noisy: int = 0
    # The number of those elements whose error exceeds the cap, if noise explains every error.
    past_cap: int = 0
    # Metrics of a quantized model against its float reference, averaged over `measured_rows`.
    measures: dict[str, float] = field(default_factory=dict)
    measured_rows: int = 0
    # The baseline runtime that it failed to match, if that was not the oracle.
    compared_with: str | None = None
    # For a gate's mismatch: which part is at fault, where that is known.
    blame: Blame | None = None

    def with_pattern(self, pattern: str, prefix: str) -> "OutputResult":
        """Return a copy with `pattern` and a message `prefix`, or `self` if the output passed."""
        changed = replace(self, pattern=pattern, message=f"{prefix}: {self.message}")
        return self if self.status == "pass" else changed


@dataclass(frozen=True)
class KnownFailure:
    """The entry of the expectations file that applies to a result."""

    status: Status
    reason: str
    link: str | None = None


@dataclass(frozen=True)
class Cost:
    """What it costs to ship a model to one runtime. None is unknown."""

    bytes: int | None = None
    load_seconds: float | None = None
    first_run_seconds: float | None = None
    run_seconds: float | None = None
    leaked_tensors: int | None = None


@dataclass(frozen=True, kw_only=True)
class Result:
    """The outcome of one sample on one runtime. docs/report.md describes each field."""

    case: str
    sizes: Sizes = field(default_factory=dict)
    toolchain: str | None = None
    runtime: str
    profile: str | None = None
    # None outside a browser, and in a report from before there was a choice of browsers.
    browser: str | None = None
    # Which remote device it was, in a merge of several.
    device: str | None = None
    flags: dict[str, FlagValue] = field(default_factory=dict)
    sample: int = 0
    # The file with the sample's inputs, if the gate has several such files.
    input_file: str | None = None
    # Set only for a model that has several signatures.
    signature: str | None = None
    status: Status
    # True for a failure that the expectations file predicts.
    expected: bool = False
    stage: Stage
    message: str = ""
    gpu_calls: int | None = None
    outputs: list[OutputResult] = field(default_factory=list)
    culprits: list[Culprit] = field(default_factory=list)
    required: bool = True
    shapes: dict[str, list[int]] = field(default_factory=dict)
    expectation: KnownFailure | None = None
    renderer: str | None = None
    driver: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    # What went wrong or was not checked. On a pass, each entry is a caveat.
    warnings: list[str] = field(default_factory=list)
    # Information that does not weaken the result.
    notes: list[str] = field(default_factory=list)
    evidence: Evidence = field(default_factory=lambda: Evidence())
    # Why the step ended before the comparison, or that the GPU reported an error.
    cause: Cause | None = None
    # The status that release 0.1.0 gave this outcome. Expectations with it still match.
    former_status: Status | None = None
    # Whether a second runtime should have checked this one, and none could run the model.
    lacks_peer: bool = False
    # In a report of several jobs or gates: the settings of the job that gave this result.
    settings: ResultSettings | None = None
    # In a report of several gates: the name of this result's gate.
    gate: str | None = None
    cost: Cost = field(default_factory=Cost)
    # The model's outputs that were not selected, or that are not tensors.
    unjudged_outputs: list[str] = field(default_factory=list)
    # Outputs with a looser tolerance, because their saved expected values have lower precision.
    coarse_outputs: list[str] = field(default_factory=list)

    @property
    def share(self) -> float | None:
        """The maximum ratio of error to tolerance over all outputs."""
        error_ratios = [output.share for output in self.outputs]
        if None in error_ratios:
            return None
        return max(filter(None, error_ratios), default=0.0 if error_ratios else None)

    def with_outputs(self, outputs: list[OutputResult]) -> "Result":
        """Return a copy with `outputs`, and with the status and messages of any that fail."""
        messages = [f"{out.name}: {out.message}" for out in outputs if out.status != "pass"]
        if not messages:
            return replace(self, outputs=outputs)
        return replace(self, outputs=outputs, status="mismatch", message="\n".join(messages))

    @property
    def label(self) -> str:
        name = self.case
        if self.gate:
            name = self.gate if self.case in self.gate else f"{self.gate}: {self.case}"
        if self.signature:
            name += f" [{self.signature}]"
        return format_case_label(name, self.sizes) + (
            f" sample {self.sample}" if self.sample else ""
        )

    @property
    def is_on_a_software_gpu(self) -> bool:
        return self.driver in ("swiftshader", "mesa", "software")

    @property
    def column(self) -> str:
        return format_column_name(
            self.runtime, self.profile, format_browser_name(self.browser, self.device)
        )

    @property
    def slug(self) -> str:
        """A file name. The digest distinguishes results whose names differ only in symbols."""
        name = f"{self.label} {self.column}"
        identity = f"{name} {self.toolchain} {self.versions.get('tfjs')}".encode(errors="replace")
        safe_name = re.sub(r"[^A-Za-z0-9_]+", "-", name.replace("=", "")).strip("-")
        return f"{safe_name[-80:]}-{zlib.crc32(identity):08x}"

    @property
    def is_unexpected_pass(self) -> bool:
        return self.status == "pass" and self.expectation is not None

    @property
    def is_localizable(self) -> bool:
        """Whether it is a failure of the model, and not of the case or the machine."""
        return self.status in FAILURE_STATUSES and self.stage in get_args(ModelStage)

    @property
    def fails(self) -> bool:
        return self.is_unexpected_pass or (self.status in FAILURE_STATUSES and not self.expected)


def format_browser_name(browser: str | None, device: str | None) -> str | None:
    return f"{browser}:{device}" if device else browser


def format_column_name(runtime: str, profile: str | None, browser: str | None = None) -> str:
    """Return a name such as `tfjs-webgl+f16@firefox`, omitting the default browser."""
    name = f"{runtime}+{profile}" if profile else runtime
    return name if browser in (None, DEFAULT_BROWSER) else f"{name}@{browser}"


@dataclass(frozen=True, kw_only=True)
class Threshold:
    """A change between two adjacent sizes or versions."""

    runtime: str
    axis: str
    below: int | str
    above: int | str
    changes: list[str]
    explanation: str
    case: str = ""
    toolchain: str | None = None
    profile: str | None = None
    browser: str | None = None
    device: str | None = None
    # The sizes of the other axes.
    fixed: Sizes = field(default_factory=dict)
    # False if something between the two was not probed.
    exact: bool = True
    confirmed: bool = False
    # For a change that repeats, such as "odd sizes"; `below` and `above` are then one example.
    pattern: str | None = None

    @property
    def column(self) -> str:
        return format_column_name(
            self.runtime, self.profile, format_browser_name(self.browser, self.device)
        )


@dataclass(frozen=True)
class Point:
    """A summary of one column's result at one probe."""

    status: Status
    expected: bool
    gpu_calls: int | None
    share: float | None


@dataclass(frozen=True, kw_only=True)
class Line:
    """What one search along one axis covered."""

    case: str
    toolchain: str | None
    axis: str
    fixed: Sizes
    # The number of values on the axis, probed or not.
    listed: int
    probed: list[int | str]
    skipped: dict[str, str]
    widest_gap: list[int | str] | None
    ran_out_of_budget: bool
    # Each column's result at each probe.
    points: dict[str, list[Point | None]]


ReportEntry = Result | Threshold | Line


@dataclass(frozen=True, kw_only=True)
class FuzzFinding:
    """One cause of failures among generated programs. Paths are in the report directory."""

    runtime: str
    # Every column on which its case fails. The first is that of `runtime`.
    columns: list[str]
    toolchain: str | None
    op: str
    blame: str
    status: Status
    pattern: str | None
    programs: int = 0
    # The case's name, which identifies its results and expectations, and its file.
    name: str
    case: str
    reproducer: str | None
    draft: str | None
    # None if it also fails at its minimum size.
    threshold: Threshold | None
    only_in_batch: bool
    expected: bool
    # An identifier of the cause that is stable across reports.
    cause: str


@dataclass(frozen=True, kw_only=True)
class Coverage:
    """The coverage of one column by generated programs."""

    column: str
    toolchain: str
    programs: int
    # The number of `programs` whose outputs were compared.
    judged: int
    # For each op of the generator, the size classes in which it passed.
    ops: dict[str, list[str]]
    # The exporter's reason for each op that it lacks.
    refused: dict[str, str]


@dataclass(frozen=True)
class GatedModel:
    """The files of the model that was checked, and what it was compared with."""

    path: str
    format: str
    # The SHA-256 of each file, by its name in the model's directory. The main file comes first.
    files: dict[str, str]
    reference: str
    reference_runtime: str | None = None
    # As --require and --mask gave them.
    require: list[str] = field(default_factory=list)
    masks: list[str] = field(default_factory=list)
    # The absolute path of the reference, if that was another model.
    reference_model: str | None = None
    # The fingerprint of its oracle and options, which `verify` compares with the configuration.
    terms: dict[str, str] = field(default_factory=dict)
    # All of the model's signature names, if it has several.
    signatures: list[str] = field(default_factory=list)
    is_quantized: bool = False
    # The usage error that stopped this gate of a configuration. `files` is then empty.
    refusal: str | None = None


@dataclass(frozen=True)
class Shard:
    """One part of a job that `--shard` has split.

    It runs every `count`th unit, starting at the 1-based `index`.
    """

    index: int
    count: int
    # A digest that is the same in all the shards of one job.
    job: str
    units: list[str]


@dataclass(kw_only=True, repr=False)
class Report:
    """The results of one command.

    It is truthy only if its verdict is "pass", so that `assert conformance.run(...)` works.
    """

    command: str
    model: GatedModel | None = None
    # In place of `model`, the gates of a configuration file by name.
    gates: dict[str, GatedModel] = field(default_factory=dict)
    shard: Shard | None = None
    results: list[Result] = field(default_factory=list)
    thresholds: list[Threshold] = field(default_factory=list)
    lines: list[Line] = field(default_factory=list)
    findings: list[FuzzFinding] = field(default_factory=list)
    coverage: list[Coverage] = field(default_factory=list)
    rewrites: list[AppliedRewrite] = field(default_factory=list)
    rewrite_cost: RewriteCost | None = None
    remedies: list[WorkaroundRecord] = field(default_factory=list)
    environment: Environment = field(default_factory=lambda: Environment())
    notes: list[str] = field(default_factory=list)
    # False while the job runs, and permanently if it ended early.
    finished: bool = False
    interrupted: bool = False

    @property
    def verdict(self) -> Verdict:
        if any(result.fails for result in self.results):
            return "fail"
        unavailable_results = [
            result
            for result in self.results
            if result.status == "unavailable" and not result.expected
        ]
        nothing_ran = len(unavailable_results) == len(self.results)
        if (
            not self.finished
            or nothing_ran
            or any(result.required for result in unavailable_results)
        ):
            return "incomplete"
        if self.model and self.model.refusal:
            return "incomplete"
        return "pass" if all(map(self.select_gate, self.gates)) else "incomplete"

    @property
    def refusals(self) -> list[str]:
        """The usage error of each configured gate that was refused."""
        return [gate.refusal for gate in self.gates.values() if gate.refusal]

    def select_gate(self, name: str) -> "Report":
        """Return the report of gate `name`, as if it had run alone."""
        results = [result for result in self.results if result.gate == name]
        return replace(self, command="gate", model=self.gates[name], gates={}, results=results)

    @property
    def exit_code(self) -> int:
        if self.interrupted:
            return INTERRUPTED_EXIT_CODE
        if self.refusals and self.verdict != "fail":
            return USAGE_EXIT_CODE
        return {"pass": 0, "fail": 1, "incomplete": 3}[self.verdict]

    def __bool__(self) -> bool:
        return self.verdict == "pass"

    def __repr__(self) -> str:
        return f"<Report of {self.command}: {self.verdict}, {len(self.results)} results>"
