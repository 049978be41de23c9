"""Python runtimes where forking is unsafe, as on macOS."""

import numpy as np
import pytest

from conformance.config.options import Settings
from conformance.errors import StepError
from conformance.formats.models import read_model
from conformance.runtimes import python
from conformance.runtimes.protocol import RuntimeConfig
from tests.integration.litert.examples import X, build_negation_model, build_out_of_bounds_model
from tests.support.models import open_session

SITE_CUSTOMIZATION = """\
import os
del os.fork
with open({log_path!r}, "a") as log:
    print(os.getpid(), file=log)
"""


def test_each_model_gets_a_new_process(tmp_path, monkeypatch):
    log_path = tmp_path / "pids"
    with open_session(Settings(out=tmp_path / "out")) as session:
        toolchain = session.get_toolchain(
            session.executor.get_default_toolchain_name("ai_edge_litert")
        )
        (tmp_path / "sitecustomize.py").write_text(
            SITE_CUSTOMIZATION.format(log_path=str(log_path))
        )
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
        monkeypatch.setattr(python, "CAN_FORK", False)
        runtime = session.get_runtime(RuntimeConfig("litert"), toolchain)
        runtime.start()
        with pytest.raises(StepError, match="out of bounds"):
            runtime.run(
                read_model(build_out_of_bounds_model().save(tmp_path)), {"run": {"x": X}}, "a test"
            )
        for _ in range(2):
            execution = runtime.run(
                read_model(build_negation_model().save(tmp_path)), {"run": {"x": X}}, ""
            )
            np.testing.assert_array_equal(execution.outputs["run"]["y"], -X)
    assert len(log_path.read_text().split()) == 3
