from conformance.config.options import Settings
from conformance.gating.fingerprint import compute_fingerprint, list_fingerprint_errors
from conformance.gating.oracle import Oracle
from tests.support.directories import create_files


def test_data_set_with_missing_file_has_changed(tmp_path):
    create_files(tmp_path, [f"{n}/{role}.npz" for n in range(2) for role in ("inputs", "expected")])
    oracle = Oracle(inputs=[tmp_path], expected=[tmp_path])
    recorded = compute_fingerprint(oracle, Settings())
    (tmp_path / "1/expected.npz").unlink()
    errors = list_fingerprint_errors(oracle, Settings(), recorded)
    assert errors == ["expected has changed since the gate"]
