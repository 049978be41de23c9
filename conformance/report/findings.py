"""Report text for the findings and the coverage of `fuzz`."""

from pathlib import Path

from conformance.results import Coverage, FuzzFinding, Report

_MAX_LISTED_OPS = 12
_STATUS_VERBS = {"mismatch": "is wrong", "error": "raises", "unsupported": "is unsupported"}


def format_finding_headline(finding: FuzzFinding) -> str:
    pattern = f" ({finding.pattern})" if finding.pattern else ""
    threshold = f" from n={finding.threshold.above}" if finding.threshold else ""
    batch_note = ", only beside another program" if finding.only_in_batch else ""
    verb = _STATUS_VERBS[finding.status]
    columns = ", ".join(finding.columns)
    return f"{finding.op} {verb}{pattern} on {columns}{threshold}{batch_note}"


def describe_findings(report: Report) -> list[str]:
    """Return one line for each finding, new ones first, with paths relative to the report."""
    return [
        _describe_finding(finding)
        for finding in sorted(report.findings, key=lambda finding: finding.expected)
    ]


def _describe_finding(finding: FuzzFinding) -> str:
    prefix = "Known: " if finding.expected else ""
    noun = "program" if finding.programs == 1 else "programs"
    program_count = f"{finding.programs:,} {noun}"
    files = ", ".join(filter(None, [finding.case, finding.reproducer, finding.draft]))
    return (
        f"{prefix}{format_finding_headline(finding)} ({finding.toolchain}). "
        f"At fault: {finding.blame}. Hit by {program_count}. {files}"
    )


def describe_coverage(report: Report) -> list[str]:
    return [
        line
        for column_coverage in report.coverage
        for line in _describe_column_coverage(column_coverage)
    ]


def _describe_column_coverage(coverage: Coverage) -> list[str]:
    column_label = f"{coverage.column} ({coverage.toolchain})"
    uncovered_ops = [op for op, size_classes in coverage.ops.items() if not size_classes]
    pair_count = sum(map(len, coverage.ops.values()))
    line = (
        f"{column_label}: {coverage.judged:,} of {coverage.programs:,} programs compared. "
        f"{len(coverage.ops) - len(uncovered_ops)} of {len(coverage.ops)} ops covered, "
        f"in {pair_count:,} pairs of op and size class."
    )
    if 0 < len(uncovered_ops) <= _MAX_LISTED_OPS:
        line += f" Not covered: {', '.join(uncovered_ops)}."
    refusal_line = f"{column_label}: the exporter refuses forms of {', '.join(coverage.refused)}."
    return [line, refusal_line] if coverage.refused else [line]


def build_run_arguments(report: Report, output_directory: Path) -> list[str]:
    """Return the arguments of a `run` command for the first new finding, or [] if there is none."""
    finding = next((candidate for candidate in report.findings if not candidate.expected), None)
    if finding is None:
        return []
    result = next(
        result
        for result in report.results
        if (result.case, result.column) == (finding.name, finding.columns[0])
    )
    options = {
        "--runtimes": result.runtime,
        "--toolchain": result.toolchain,
        "--profile": result.profile,
        "--browser": result.browser if result.column.count("@") else None,
        "--init-script": report.environment.get("init_script"),
        "--out": f"{output_directory}-case",
    }
    flags = [("--flag", f"{name}={str(value).lower()}") for name, value in result.flags.items()]
    option_pairs = [*((flag, value) for flag, value in options.items() if value), *flags]
    return [
        "run",
        str(output_directory / finding.case),
        *(argument for pair in option_pairs for argument in pair),
    ]
