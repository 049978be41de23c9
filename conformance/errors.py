"""Exceptions, and the statuses, stages and causes of failures."""

import difflib
from collections.abc import Collection, Iterable, Mapping
from typing import Any, ClassVar, Literal, get_args

Status = Literal["pass", "mismatch", "error", "unsupported", "unavailable"]
# "decoy" is the stored name for the run of perturbed inputs.
ModelStage = Literal["export", "load", "run", "decoy", "rerun", "compare", "require"]
CaseStage = Literal["import", "build", "reference", "rebuild", "fingerprint"]
# The stages of a failure that may need other runs before it on the same load.
SequenceStage = Literal["resize", "history"]
Stage = Literal["start", "init-script", "check", CaseStage, ModelStage, SequenceStage]
FatalCause = Literal["crashed", "timed-out"]
UnavailableCause = Literal[
    "unavailable", "lacks-feature", "proves-nothing", "too-noisy", "stale-worker"
]
# "objection" is the stored name for an error that the GPU reported.
Cause = Literal["error", FatalCause, "out-of-memory", "objection", "unsupported", UnavailableCause]
SEQUENCE_STAGES: tuple[Stage, ...] = get_args(SequenceStage)
FATAL_CAUSES: tuple[Cause, ...] = get_args(FatalCause)


def get_first_line(message: object) -> str:
    """Return the first line of an exception or a message, or "" if it is blank."""
    return str(message).strip().partition("\n")[0]


class ConformanceError(Exception):
    """The base of every error that this package raises on purpose."""


class UsageError(ConformanceError):
    """Bad usage or an unreadable input. It ends the command."""


class MissingPackageError(UsageError):
    """A case file imports a package that its toolchain lacks."""


class StepError(ConformanceError):
    """A step failed, which affects only one result. Subclasses identify specific causes.

    `former_status` is the status that release 0.1.0 reported for this failure, if different.
    Expectations with that status still match.
    """

    status: ClassVar[Status] = "error"
    cause: ClassVar[Cause] = "error"

    def __init__(
        self, message: str, stage: Stage | None = None, former_status: Status | None = None
    ) -> None:
        super().__init__(message)
        self.stage = stage
        self.former_status = former_status


class CrashedError(StepError):
    """A process, page or device crashed during the step."""

    cause = "crashed"


class TimedOutError(StepError):
    """A step exceeded its timeout, and its worker was terminated."""

    cause = "timed-out"


class OutOfMemoryError(StepError):
    """An allocation raised an exception, and the process survived."""

    cause = "out-of-memory"


class StaleWorkerError(StepError):
    """An earlier case changed this process, so the call must be made in a new one."""

    cause = "stale-worker"


class UnsupportedError(StepError):
    """The exporter or the runtime lacks an op, a kernel or a dtype."""

    status = "unsupported"
    cause = "unsupported"


class UnavailableError(StepError):
    """This machine lacks the runtime, or the runtime failed its known-answer check."""

    status: ClassVar[Status] = "unavailable"
    cause: ClassVar[Cause] = "unavailable"


class LacksFeatureError(UnavailableError):
    """The device is healthy, but lacks an optional feature that this model needs."""

    cause = "lacks-feature"


class InconclusiveMatchError(UnavailableError):
    """The outputs match, but a runtime that computed nothing would also match."""

    cause = "proves-nothing"


class TooNoisyError(UnavailableError):
    """The outputs are within the case's noise, which is too large to rule out a fault."""

    cause = "too-noisy"


_ERROR_CLASS_BY_CAUSE: dict[str, type[StepError]] = {"error": StepError}
for _error_class in StepError.__subclasses__() + UnavailableError.__subclasses__():
    _ERROR_CLASS_BY_CAUSE[_error_class.cause] = _error_class


def deserialize_error(failure: Mapping[str, Any], stage: Stage | None = None) -> ConformanceError:
    """Build the exception for a worker's or page's `failure` reply, whose `kind` is a Cause."""
    if usage_error_class := {"usage": UsageError, "missing-package": MissingPackageError}.get(
        failure["kind"]
    ):
        return usage_error_class(failure["message"])
    error_class = _ERROR_CLASS_BY_CAUSE.get(failure["kind"], StepError)
    return error_class(
        failure["message"], failure.get("stage") or stage, failure.get("former_status")
    )


def build_unknown_name_error(category: str, name: str, choices: Collection[str]) -> UsageError:
    """Build the error for a `name` that is not in `choices`, suggesting the closest match."""
    close_matches = difflib.get_close_matches(name, list(choices), n=1)
    suggestion = f" Did you mean {close_matches[0]}?" if close_matches else ""
    return UsageError(
        f"unknown {category} {name!r}.{suggestion} The choices are {', '.join(choices)}."
    )


def check_names(category: str, names: Iterable[str], choices: Collection[str]) -> None:
    for name in names:
        if name not in choices:
            raise build_unknown_name_error(category, name, choices)
