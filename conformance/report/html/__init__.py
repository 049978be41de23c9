"""Rendering of report.html, a self-contained page that needs no other file and no network.

The page is static, and its script renders the embedded JSON. No template engine is used, because
importing one takes longer than writing all the other reports of a small gate.
"""

import base64
import hashlib
import re
import string
from html import escape
from pathlib import Path

from conformance.report import text
from conformance.report.html.content import build_page_content
from conformance.report.html.size_budget import encode_json
from conformance.results import Report

_ASSET_DIRECTORY = Path(__file__).parent
# These are concatenated in order, so each must follow its imports, and top-level names are shared.
_MODULES = ("dom", "pictures", "costs", "findings", "filter", "matrix", "chart", "main")
# Each import statement in those modules must fit on one line, or it is not fully removed.
_IMPORT_STATEMENT = re.compile(r"^import .*\n", re.MULTILINE)


def to_html(report: Report, report_directory: Path) -> str:
    """Return the text of report.html.

    `report_directory` is the page's directory, spelled as it should appear in suggested commands.
    """
    script = _IMPORT_STATEMENT.sub("", "".join(_read_asset(f"{name}.mjs") for name in _MODULES))
    return string.Template(_read_asset("page.html")).substitute(
        title=escape(
            text.to_single_line(f"{text.format_summary(report)} - conformance {report.command}")
        ),
        style=_read_asset("page.css"),
        content=encode_json(build_page_content(report, report_directory)),
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _read_asset(name: str) -> str:
    return (_ASSET_DIRECTORY / name).read_text(encoding="utf-8")
