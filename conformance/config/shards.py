"""`--shard`: one part of a job, for a CI matrix."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from conformance.cases import Sizes, format_case_label
from conformance.config.options import Settings, get_options_for
from conformance.io.access import compute_file_digest
from conformance.results import Result, Shard


def format_unit_name(toolchain: str | None, case: str, sizes: Sizes) -> str:
    return f"{format_case_label(case, sizes)} ({toolchain})"


def get_result_unit(command: str, result: Result) -> str:
    """Return the work unit of `result`. A run is split by case and size, a gate by column."""
    return (
        result.column
        if command == "gate"
        else format_unit_name(result.toolchain, result.case, result.sizes)
    )


def build_shard(settings: Settings, units: Sequence[str], job_identity: object) -> Shard | None:
    """Return the shard that `--shard` selects, or None without that option.

    `job_identity` is any other data that must be the same in every shard.
    """
    if settings.shard is None:
        return None
    options = {name: getattr(settings, name) for name in get_options_for("shard")}
    text = json.dumps([list(units), job_identity, options], default=_to_digestible_value)
    return Shard(*settings.shard, hashlib.sha256(text.encode()).hexdigest(), list(units))


def list_shard_units(shard: Shard) -> list[str]:
    return shard.units[shard.index - 1 :: shard.count]


def format_shard_note(shard: Shard) -> str:
    return (
        f"This is shard {shard.index} of {shard.count}, with {len(list_shard_units(shard))} of "
        f"{len(shard.units)} parts of the job. `conformance merge` joins the shards."
    )


def _to_digestible_value(value: object) -> object:
    if isinstance(value, Path):
        return compute_file_digest(value)
    if isinstance(value, Mapping):
        return dict(value)
    return hashlib.sha256(np.asarray(value).tobytes()).hexdigest()
