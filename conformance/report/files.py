"""Writing the files of a report directory."""

import os
from pathlib import Path

from conformance.io.output_directory import REPORT_OWNER, OutputDirectory
from conformance.report.html import to_html
from conformance.report.json_file import to_json
from conformance.report.junit import to_junit
from conformance.report.markdown import to_markdown
from conformance.results import Report


def write_report(report: Report, directory: Path) -> None:
    OutputDirectory(directory).write_files(REPORT_OWNER, render_report(report, directory))


def render_report(report: Report, directory: Path) -> dict[str, str]:
    """Return each report file's text. report.json, which `verify` reads, is installed last."""
    return {
        "junit.xml": to_junit(report),
        "summary.md": to_markdown(report),
        "report.html": to_html(report, directory),
        "report.json": to_json(report),
    }


def append_step_summary(report: Report) -> None:
    """Append the Markdown summary to the file in GITHUB_STEP_SUMMARY, if that is set."""
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with Path(path).open("a", encoding="utf-8") as file:
                file.write(f"\n{to_markdown(report)}\n")
        except OSError as error:
            report.notes.append(f"Could not write GITHUB_STEP_SUMMARY ({path}): {error.strerror}")
