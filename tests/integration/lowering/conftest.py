import pytest

from tests.integration.lowering.harness import open_harness


@pytest.fixture(scope="package")
def harness(tmp_path_factory):
    with open_harness(tmp_path_factory.mktemp("lowering-logs")) as lowering_harness:
        yield lowering_harness
