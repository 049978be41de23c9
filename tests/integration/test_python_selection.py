"""Selection of the Python version for a toolchain."""

import subprocess

import pytest

from conformance.errors import UnavailableError
from conformance.toolchains.installers import pythons


def test_current_python_is_selected_when_supported(tmp_path):
    assert (
        pythons.select_version(pythons.SUPPORTED_VERSIONS, [], tmp_path) == pythons.CURRENT_VERSION
    )
    assert pythons.select_version(("3.8", "3.9"), [], tmp_path) == "3.9"
    pythons.create_environment(tmp_path, pythons.CURRENT_VERSION)
    assert pythons.CURRENT_VERSION in subprocess.check_output(
        [tmp_path / "bin/python", "-V"], text=True
    )


@pytest.mark.parametrize(
    ("requirement", "supported"),
    [("jax==0.12.1", ("3.12", "3.13")), ("jaxlib==0.4.30", ("3.11", "3.12"))],
)
def test_selected_python_is_supported_by_requirement(tmp_path, requirement, supported):
    selected_version = pythons.select_version(pythons.SUPPORTED_VERSIONS, [requirement], tmp_path)
    assert selected_version == (
        pythons.CURRENT_VERSION if pythons.CURRENT_VERSION in supported else supported[-1]
    )


def test_unavailable_python_error_includes_install_hint(tmp_path, monkeypatch):
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
    with pytest.raises(UnavailableError, match=r"needs Python 3\.99, .* put python3\.99 on PATH"):
        pythons.create_environment(tmp_path, "3.99")
