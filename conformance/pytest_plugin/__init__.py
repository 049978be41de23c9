"""`pytest --conformance` turns cases into tests. Without it, only the options are imported."""

from argparse import Namespace
from pathlib import Path

import pytest

from conformance.config.options import get_options_for
from conformance.errors import UsageError
from conformance.io.configuration import find_configured_output_directory
from conformance.resources import DEFAULT_OUTPUT_DIRECTORY
from conformance.storage.directory_lock import invalidate_verdict, is_locked_by_pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("conformance")
    group.addoption("--conformance", action="store_true", help="Collect cases and gates as tests.")
    group.addoption(
        "--conformance-config", help="Implies --conformance. Default: the nearest conformance.toml."
    )
    for name, option in get_options_for("pytest").items():
        flag = f"--conformance{option.flag[1:]}"
        # Parse as strings, or pytest would reject a bad number before the verdict is invalidated.
        action = "append" if option.is_repeatable else "store"
        if option.command_line_type is bool:
            action = "store_true"
        destination = f"conformance_{name}"
        group.addoption(flag, dest=destination, help=option.help, action=action, default=None)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    arguments = early_config.known_args_namespace
    if not _is_enabled(arguments) or arguments.help or arguments.collectonly:
        return
    out = Path(
        arguments.conformance_out
        or find_configured_output_directory(arguments.conformance_config)
        or DEFAULT_OUTPUT_DIRECTORY
    )
    # pytest-xdist workers also run this hook, while the main process locks the directory.
    if not is_locked_by_pytest(out):
        try:
            invalidate_verdict("run", out, [], print)
        except UsageError as error:
            raise pytest.UsageError(str(error)) from None


def pytest_configure(config: pytest.Config) -> None:
    if _is_enabled(config.option):
        from conformance.pytest_plugin.collection import Plugin

        config.pluginmanager.register(Plugin(config))


def _is_enabled(arguments: Namespace) -> bool:
    return bool(arguments.conformance or arguments.conformance_config)
