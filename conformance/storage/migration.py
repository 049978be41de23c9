"""Opens what earlier releases stored.

Release 0.1.0 wrote no manifest, so its files are recognized by their contents. So are those of a
copy that omits hidden files. This module is imported at start-up, and defers its slow imports.
"""

import base64
import contextlib
import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from conformance.errors import UsageError
from conformance.io.limits import MAX_TEXT_BYTES
from conformance.io.manifest import Entry
from conformance.io.output_directory import FIXED_MODEL_OWNER, REPORT_OWNER, OutputDirectory
from conformance.storage.report_layout import REPORT_NAME, read_report_document

if TYPE_CHECKING:
    from conformance.artifacts import Tensors
    from conformance.compare.noise import MeasuredNoise

# Where release 0.1.0 stored the init script, without naming it in each result.
LEGACY_INIT_SCRIPT = "failures/init-script-00000000.js"

# SHA-256 prefixes of the self-test files for which the page.json of 0.1.0 has no checksum.
RELEASED_SELFTEST_DIGESTS = {
    ("index.html", "2914b06252c6cb6a"),
    ("page/dom.mjs", "e175afbcf989ed87"),
    ("page/files.mjs", "59e050652e0c0d32"),
    ("page/frame.mjs", "738ceaa3b09c5766"),
    ("page/litert.mjs", "467f460001de5715"),
    ("page/litert_library.mjs", "5ff41994a34d97c2"),
    ("page/ort.mjs", "1a39cb569f9ffcd7"),
    ("page/page.css", "2c932af45e384929"),
    ("page/page.mjs", "79374cf4b8c15703"),
    ("page/report.mjs", "d10a6a62d5809490"),
    ("page/tfjs.mjs", "cbef3b3b00f02035"),
    ("selftest.d.mts", "3cf8252aaa5d1889"),
    ("selftest.mjs", "5ab9298690dd7606"),
    ("selftest.mjs", "ae2002c4b0816af7"),
    ("selftest.mjs", "b1240ca9defe1591"),
}

# The lines of summary.md below its title. All free text in them is in code spans.
_SUMMARY_LINES = (
    "",
    "`.*` against `.*`",
    r"\| (`|---).* \|",
    "### .*\n\n- `.*`",
    "- `.*`",
    r"And [\d,]+ more in report\.json\.",
)
_HTML_TEMPLATE = Path(__file__).parents[1] / "report/html/page.html"
_MALFORMED_ERRORS = (
    OSError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    SyntaxError,
    UsageError,
)


def open_report_directory(path: Path, *, force: bool = False) -> OutputDirectory:
    """Return the directory, with the unlisted files of an earlier report adopted.

    A report.json that parses as a report is owned even if it was modified, since its verdict must
    not outlive the next command.
    """
    directory = OutputDirectory(path, force=force)
    if directory.list_owned_files([REPORT_OWNER], [REPORT_NAME]):
        return directory
    if document := read_report_document(path / REPORT_NAME):
        directory.adopt_files(REPORT_OWNER, lambda: _back_up_renderings(directory, document))
        directory.adopted_entries |= directory.create_entries(REPORT_OWNER, [REPORT_NAME])
        directory.adopted_entries |= _list_fixed_model_entries(document)
    return directory


def _back_up_renderings(directory: OutputDirectory, document: dict[str, Any]) -> Iterator[str]:
    """Yield the name of each rendering of `document`, once it has a backup.

    Their wording changes between releases, so they are recognized by their structure. The backup
    preserves any edit that keeps that structure.
    """
    predicates = {"summary.md": _is_summary, "junit.xml": _is_junit, "report.html": _is_html}
    for name, is_rendering in predicates.items():
        with contextlib.suppress(*_MALFORMED_ERRORS):
            path = directory.path / name
            digest = directory.compute_digest(name)
            if not digest or path.stat().st_size > MAX_TEXT_BYTES:
                continue
            if is_rendering(path.read_text(encoding="utf-8"), document):
                backup_name = f"{name}.{digest[:8]}.bak"
                if directory.compute_digest(backup_name) != digest:
                    # A link needs no free disk space, and replaces no file.
                    (directory.path / backup_name).hardlink_to(path)
                yield name


def _is_summary(text: str, document: dict[str, Any]) -> bool:
    title = re.escape(f"## conformance {document['command']}: {document['verdict'].upper()}: ")
    is_invalidated = any(text == f"INCOMPLETE: {note}\n" for note in document["notes"])
    pattern = f"{title}.*\n(({'|'.join(_SUMMARY_LINES)})\n)*+"
    return is_invalidated or bool(re.fullmatch(pattern, text))


def _is_junit(text: str, document: dict[str, Any]) -> bool:
    # A slow import, which only a directory without a manifest needs.
    from xml.etree import ElementTree

    root = ElementTree.fromstring(text)
    suite_names = [suite.get("name") for suite in root]
    # One more test case marks an unfinished report.
    has_every_result = len(root[0]) - len(document["results"]) in (0, 1)
    # Serializing drops any comment that was added.
    is_unedited = text.partition("\n")[2] == f"{ElementTree.tostring(root, 'unicode')}\n"
    return (
        suite_names == [f"conformance {document['command']}"] and has_every_result and is_unedited
    )


def _is_html(text: str, document: dict[str, Any]) -> bool:
    placeholders = {
        "title": f"{document['verdict'].upper()}: [^<]* - conformance {document['command']}",
        "script_digest": "(?P<digest>[^']*)",
        "script": "(?P<script>(?s:.*))",
    }
    pattern = re.sub(
        r"\\\$(\w+)",
        lambda match: placeholders.get(match[1], "[^<]*"),
        re.escape(_HTML_TEMPLATE.read_text(encoding="utf-8")),
    )
    page = re.fullmatch(pattern, text)
    if not page:
        return False
    return base64.b64decode(page["digest"]) == hashlib.sha256(page["script"].encode()).digest()


def _list_fixed_model_entries(document: dict[str, Any]) -> set[Entry]:
    with contextlib.suppress(*_MALFORMED_ERRORS):
        if document["rewrites"]:
            digests = document["model"]["files"]
            return {Entry(FIXED_MODEL_OWNER, name, str(digests[name])) for name in digests}
    return set()


def estimate_noise_from_float64(expected: "Tensors", exact: "Tensors") -> "MeasuredNoise":
    """Estimate the noise from the float64 reference of a stored failure, as a single draw."""
    import numpy as np

    from conformance.compare.chunks import compute_finite_magnitudes, to_double_precision
    from conformance.compare.noise import REFERENCE_REGIME, MeasuredNoise, Noise

    noises = {}
    for name, float64_values in exact.items():
        with np.errstate(all="ignore"):
            errors = compute_finite_magnitudes(
                np.atleast_1d(to_double_precision(expected[name]) - float64_values)
            )
        # A single draw is near zero for many elements by chance, so the median is a lower bound.
        sigma = np.maximum(errors, np.median(errors) if errors.size else 0).reshape(
            float64_values.shape
        )
        noises[name] = Noise("sigma", sigma, is_partial=True)
    return MeasuredNoise(regimes={REFERENCE_REGIME: noises})
