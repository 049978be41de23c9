"""Architecture rules that import-linter cannot check."""

import ast
import re
import shutil
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from conformance.config.options import OPTIONS, Keywords, Settings, get_options_for
from conformance.formats.registry import FORMATS, list_runtime_names
from conformance.report_types import StoredOptions
from conformance.resources import PACKAGE
from conformance.toolchains.toolchain import Toolchain

SYNTAX_TREES = {
    path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")
}
TOOLCHAINS = [Toolchain("any", Path(), {"jax": version}) for version in ("0.4.30", "0.10.2")]
SELECTORS = list(filter(None, (format.exporting.exporter for format in FORMATS.values())))
EXPORTERS = {select(toolchain) for select in SELECTORS for toolchain in TOOLCHAINS}
DOTTED_PATH = re.compile(r"conformance\.(?P<module>\w+(\.\w+)+)(:(?P<function>\w+))?")


def list_string_literals(tree):
    return [node.value for node in ast.walk(tree) if isinstance(getattr(node, "value", None), str)]


def list_definitions(module):
    body = SYNTAX_TREES[
        Path(*module.removeprefix("conformance.").split(".")).with_suffix(".py")
    ].body
    return {node.name for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)}


def test_dotted_worker_paths_resolve():
    literals = [text for tree in SYNTAX_TREES.values() for text in list_string_literals(tree)]
    paths = list(filter(None, map(DOTTED_PATH.fullmatch, literals)))
    assert len(paths) > 20
    for path in paths:
        names = list_definitions(path["module"])
        assert path["function"] in {None, *names}, path[0]
        assert "Adapter" in names or not path["module"].endswith("adapter")


def test_dotted_paths_are_literals_except_exporter_start():
    f_strings = (
        node
        for tree in SYNTAX_TREES.values()
        for node in ast.walk(tree)
        if isinstance(node, ast.JoinedStr)
    )
    f_string_sources = {ast.unparse(node) for node in f_strings}
    assert {text for text in f_string_sources if re.fullmatch(r"f'\{[\w.]+\}:[a-z_]+'", text)} == {
        "f'{exporter.module}:start'"
    }


@pytest.mark.parametrize(
    "exporter", sorted(EXPORTERS, key=repr), ids=lambda exporter: exporter.module
)
def test_exporter_has_entry_points_and_template(exporter):
    assert {"start", "export"} <= list_definitions(exporter.module)
    assert not exporter.reproducer_template or (PACKAGE / exporter.reproducer_template).is_file()


def find_compared_strings(tree):
    """Yield (string, condition source) for each string literal that a condition in `tree` tests."""
    for node in ast.walk(tree):
        method = isinstance(node, ast.Call) and getattr(node.func, "attr", "")
        if isinstance(node, ast.Compare | ast.MatchValue) or method in ("startswith", "endswith"):
            yield from ((text, ast.unparse(node)) for text in list_string_literals(node))


def test_only_formats_package_branches_on_format_or_runtime_name():
    names = {*FORMATS, *list_runtime_names()}
    # `jax` is also a Python package, which an environment may or may not have.
    package_pattern = re.compile(r"versions|sys\.modules|overridden|jaxlib")
    assert [
        (str(path), condition)
        for path, tree in SYNTAX_TREES.items()
        for text, condition in find_compared_strings(tree)
        if path.parts[0] != "formats" and text in names and not package_pattern.search(condition)
    ] == []


def test_no_code_branches_on_message_text():
    message_pattern = re.compile(r"\.message\b|str\(error\)|\.warnings\b|\.notes\b")
    assert [
        (str(path), condition)
        for path, tree in SYNTAX_TREES.items()
        for text, condition in find_compared_strings(tree)
        if text and message_pattern.search(condition)
    ] == []


def test_format_init_modules_have_no_imports():
    init_trees = [
        tree
        for path, tree in SYNTAX_TREES.items()
        if path.parts[0] == "formats" and path.name == "__init__.py"
    ]
    nodes = [node for tree in init_trees for node in ast.walk(tree)]
    assert not any(isinstance(node, ast.Import | ast.ImportFrom) for node in nodes)


def test_option_types_match_option_declarations():
    assert list(OPTIONS) == [field.name for field in fields(Settings)]
    assert set(Keywords.__annotations__) == {*OPTIONS, "config"}
    assert set(StoredOptions.__annotations__) == set(get_options_for("stored"))


@pytest.mark.parametrize(
    "file",
    [
        *sorted(exporter.module.replace(".", "/") + ".py" for exporter in EXPORTERS),
        "conformance/export/lowering/rules/matmul.py",
        "conformance/toolchains/installers/environments.py",
    ],
)
def test_exporter_or_converter_pin_change_invalidates_cache(tmp_path, file):
    shutil.copytree(PACKAGE, tmp_path / "conformance")
    module = "conformance.formats.tfjs.export_lowering"
    script = "from conformance.storage.export_cache import *\n"
    script += f"print(compute_exporter_digest({module!r}))"

    def compute_digest():
        return subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)

    before = compute_digest()
    source = (tmp_path / file).read_text()
    repinned = source.replace("tensorflowjs==4.22.0", "tensorflowjs==4.21.0")
    (tmp_path / file).write_text(repinned if "environments" in file else f"{source}# Changed.\n")
    assert compute_digest() != before
