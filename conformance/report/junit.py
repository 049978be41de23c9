"""Rendering of junit.xml, with one test case for each result."""

from xml.etree import ElementTree

from conformance.report import costs, text
from conformance.results import Report, Result


def to_junit(report: Report) -> str:
    suite = ElementTree.Element("testsuite", name=f"conformance {report.command}")
    for result in report.results:
        _add_test_case(suite, result)
    has_required_unavailable = any(
        result.required and result.status == "unavailable" for result in report.results
    )
    if not report.finished or (report.verdict == "incomplete" and not has_required_unavailable):
        # Without this error, CI would show a run that checked nothing as passing.
        completion_test = ElementTree.SubElement(
            suite, "testcase", classname="conformance", name="complete", time=_format_total_time([])
        )
        ElementTree.SubElement(
            completion_test, "error", message="the run did not finish, or nothing ran"
        )
    suite.set("tests", str(len(suite)))
    for attribute, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
    suite.set("time", _format_total_time(report.results))
    root = ElementTree.Element("testsuites", suite.attrib)
    # Jenkins's schema allows `skipped` only on <testsuite>.
    del root.attrib["skipped"]
    root.append(suite)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _format_total_time(results: list[Result]) -> str:
    """Format the sum of the known timings of `results`, in seconds."""
    total_seconds = sum(sum(costs.get_timings(result).values()) for result in results)
    return f"{total_seconds:.3f}"


def _add_test_case(suite: ElementTree.Element, result: Result) -> None:
    class_name = result.label + (f" ({result.toolchain})" if result.toolchain else "")
    test_case = ElementTree.SubElement(
        suite,
        "testcase",
        classname=text.to_single_line(class_name),
        name=result.column,
        time=_format_total_time([result]),
    )
    if result.expected and result.expectation:
        tag = "skipped"
        lines = [f"expected {result.status}: {result.expectation.reason}"]
    elif result.status == "unavailable":
        tag = "error" if result.required else "skipped"
        lines = text.list_failure_details(result)
    else:
        tag = "error" if result.status == "error" else "failure"
        lines = text.list_failure_details(result)
    if result.status != "pass" or result.fails:
        message = text.to_single_line(lines[0] if lines else result.status)
        element = ElementTree.SubElement(test_case, tag, type=result.status, message=message)
        element.text = text.escape_unprintable("\n".join(lines))
    if result.warnings:
        ElementTree.SubElement(test_case, "system-out").text = text.escape_unprintable(
            "\n".join(result.warnings)
        )
