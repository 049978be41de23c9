"""Builds selftest.mjs by concatenating and minifying the files of selftest/module."""

import re

from rjsmin import jsmin

from conformance.resources import BROWSER_DIRECTORY, SELFTEST_DIRECTORY

_BANNER = "// See selftest.d.mts.\n"
_IMPORT = re.compile(r"^import .*", re.M)
_FROM_BROWSER = re.compile(r'from "\.\./\.\./browser/(.*)"')
_EXPORT = re.compile(r"^export ", re.M)


def build_module(library: str) -> str:
    """Return the source of the module for `library`. Only that library's file keeps exports."""
    paths = [
        SELFTEST_DIRECTORY / "module" / f"{name}.mjs"
        for name in ("files", "compare", "choose", library)
    ]
    paths[:0] = (
        BROWSER_DIRECTORY / name for name in _FROM_BROWSER.findall(paths[-1].read_text("utf-8"))
    )
    *shared_sources, library_source = (_IMPORT.sub("", path.read_text("utf-8")) for path in paths)
    return f"{_BANNER}{jsmin(_EXPORT.sub('', ''.join(shared_sources)) + library_source)}\n"
