"""Paths of the resources that ship with the Python package."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent

# These directories are inside the package in a wheel, and next to it in a checkout.
_ROOT = PACKAGE if (PACKAGE / "browser").is_dir() else PACKAGE.parent

BROWSER_DIRECTORY = _ROOT / "browser"
NODE_RUNNER_DIRECTORY = _ROOT / "node_runner"
SELFTEST_DIRECTORY = _ROOT / "selftest"
MODELS_DIRECTORY = _ROOT / "models"
BUNDLED_EXPECTATIONS = MODELS_DIRECTORY / "expectations.toml"
DEFAULT_OUTPUT_DIRECTORY = Path("conformance-report")
