import os
from functools import partial

import pytest
from hypothesis import settings

from conformance.config.options import Settings

pytest.register_assert_rewrite("tests.support")

from tests.support.cli import run_conformance  # noqa: E402
from tests.support.models import open_session  # noqa: E402

# Disable the export cache, since a cache hit would leave the exporter untested.
os.environ["CONFORMANCE_EXPORT_CACHE_MB"] = "0"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def cli(tmp_path):
    return partial(run_conformance, tmp_path)


@pytest.fixture(scope="session")
def session(tmp_path_factory):
    """A session that reuses its browsers and Node workers across tests of small models."""
    with open_session(Settings(out=tmp_path_factory.mktemp("session"))) as shared_session:
        yield shared_session


@pytest.fixture(scope="module")
def visitor(session):
    """A browser that opens self-tests."""
    # Imported here, so that other tests do not wait for Playwright's import.
    from tests.support.selftest import open_selftest_browser

    with open_selftest_browser(session) as opened_visitor:
        yield opened_visitor
