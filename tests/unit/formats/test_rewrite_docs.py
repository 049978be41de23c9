import pytest

from conformance.formats.registry import FORMATS
from tests.support.cli import ROOT


@pytest.mark.parametrize(
    "format", [name for name, model_format in FORMATS.items() if model_format.repair.load_registry]
)
def test_docs_name_every_rewrite(format):
    registry = FORMATS[format].repair.load_registry()
    _, from_heading = (ROOT / "docs/fix.md").read_text().split("\n## Rewrites\n")
    section = from_heading.partition("\n## ")[0]
    documentation = section + (ROOT / "docs/upstream-faults.md").read_text()
    names = [rewrite.name for rewrite in (*registry.rewrites, registry.restore)]
    undocumented = [name for name in names if f"`{name}`" not in documentation]
    assert undocumented == []
