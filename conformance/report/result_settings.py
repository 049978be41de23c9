"""Lookup of the options that produced a result."""

from typing import cast

from conformance.report_types import ResultSettings, StoredOptions
from conformance.results import Report, Result


def get_result_settings(result: Result, report: Report) -> ResultSettings:
    """Return the stored options of the job that produced `result`, with its gate's reference."""
    report_settings = {
        key: value
        for key, value in report.environment.items()
        if key in StoredOptions.__annotations__
    }
    report_settings["reference"] = report.model and report.model.reference
    if report.model and (report.model.require or report.model.masks):
        report_settings |= {"require": report.model.require, "masks": report.model.masks}
    return result.settings or cast(ResultSettings, report_settings)
