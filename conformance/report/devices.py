"""Naming of remote devices, so that their results stay distinct in a merged report."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from conformance.results import REMOTE, Report, Result, Threshold

DeviceRecord = TypeVar("DeviceRecord", Result, Threshold)


def assign_device_names(files: Sequence[Path], reports: Sequence[Report]) -> list[Report]:
    """Return `reports` with each remote device named after its file, if there are several devices.

    Only shards of the same job count as one device, because many phones share a user agent.
    """
    device_keys = [
        report.shard.job if report.shard else index for index, report in enumerate(reports)
    ]
    used_names = {result.device for report in reports for result in report.results if result.device}
    device_names: dict[str | int, str] = {}
    for key, file, report in zip(device_keys, files, reports, strict=True):
        if key not in device_names and any(map(_is_unnamed_remote_device, report.results)):
            stem = file.resolve().parent.name if file.name == "report.json" else file.stem
            candidates = itertools.chain(
                [stem], (f"{stem}-{suffix}" for suffix in itertools.count(2))
            )
            device_names[key] = next(name for name in candidates if name not in used_names)
            used_names.add(device_names[key])
    if len(used_names) < 2:
        return list(reports)
    pairs = zip(device_keys, reports, strict=True)
    return [
        _assign_device(report, device_names[key]) if key in device_names else report
        for key, report in pairs
    ]


def _is_unnamed_remote_device(record: Result | Threshold) -> bool:
    return record.browser == REMOTE and record.device is None


def _assign_device(report: Report, device: str) -> Report:
    def with_device(record: DeviceRecord) -> DeviceRecord:
        return replace(record, device=device) if _is_unnamed_remote_device(record) else record

    renamed_columns = {result.column: with_device(result).column for result in report.results}
    environment = report.environment.copy()
    started_runtimes = environment.get("runtimes", {}).items()
    environment["runtimes"] = {
        renamed_columns.get(column, column): runtime_info
        for column, runtime_info in started_runtimes
    }
    return replace(
        report,
        results=list(map(with_device, report.results)),
        thresholds=list(map(with_device, report.thresholds)),
        lines=[
            replace(
                line,
                points={
                    renamed_columns.get(column, column): points
                    for column, points in line.points.items()
                },
            )
            for line in report.lines
        ],
        environment=environment,
    )
