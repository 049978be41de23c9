"""Validation of a page's replies. A remote page may be faulty, so every field is checked."""

import json
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any, Literal, TypedDict, TypeVar

import msgspec
import numpy as np

from conformance.errors import Cause, Stage, Status, UnavailableError, deserialize_error
from conformance.report_types import Texture

T = TypeVar("T")
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
_MAX_DESCRIPTION_LENGTH = 16_000
_MAX_MESSAGE_LENGTH = 20_000


@dataclass(frozen=True)
class _Failure:
    kind: Cause | Literal["usage"]
    message: str
    stage: Stage | None = None
    former_status: Status | None = None


@dataclass(frozen=True)
class PageReply:
    """The stage that a frame has reached, or the value or error of a finished call."""

    stage: Stage | None = None
    value: Any = None
    error: _Failure | None = None


@dataclass(frozen=True)
class _Device:
    versions: dict[str, str] = field(default_factory=dict)
    renderer: str | None = None
    precision: Literal["float32", "f16-textures"] = "float32"
    details: dict[str, Any] = field(default_factory=dict)


class _Evidence(TypedDict, total=False):
    textures: list[Texture]


@dataclass(frozen=True)
class _Execution:
    outputs: dict[Stage, dict[str, np.ndarray]]
    gpu_calls: Annotated[int, msgspec.Meta(ge=0)] | None = None
    seconds: _Seconds | None = None
    first_seconds: _Seconds | None = None
    load_seconds: _Seconds | None = None
    leaked_tensors: Annotated[int, msgspec.Meta(ge=0, le=2**53)] | None = None
    evidence: _Evidence = field(default_factory=lambda: _Evidence())
    objection: str | None = None


def parse_reply(message: Any, stage: Stage) -> PageReply:
    """Parse `message` as a PageReply, and raise its error if it has one."""
    reply = _validate_as(message, PageReply)
    if reply.error:
        text = reply.error.message[:_MAX_MESSAGE_LENGTH]
        raise deserialize_error(asdict(reply.error) | {"message": text}, stage)
    return reply


def parse_device(value: Any, user_agent: str) -> dict[str, Any]:
    """Validate `value` and return the fields of a Device."""
    try:
        if len(json.dumps(value, allow_nan=False)) > _MAX_DESCRIPTION_LENGTH:
            raise ValueError("its device description is too long")
    except (TypeError, ValueError) as error:
        raise _build_invalid_reply_error(error) from None
    device = _validate_as(value, _Device)
    return asdict(device) | {"details": device.details | {"user_agent": user_agent}}


def parse_execution(value: Any, stages: Collection[Stage]) -> dict[str, Any]:
    """Validate `value` and return the fields of an Execution, with any GPU error (`objection`)."""
    execution = _validate_as(value, _Execution)
    # A GPU error ends a run after its first feed.
    expected_stages = list(stages)[:1] if execution.objection else list(stages)
    if list(execution.outputs) != expected_stages:
        raise _build_invalid_reply_error("it did not return outputs for every feed")
    return dict(vars(execution))


def _validate_as(value: Any, expected_type: type[T]) -> T:
    try:
        return msgspec.convert(value, expected_type)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise _build_invalid_reply_error(error) from None


def _build_invalid_reply_error(reason: object) -> UnavailableError:
    return UnavailableError(f"the page sent a reply that cannot be used: {reason}", "check")
