"""Sharded runs and Dask clusters produce the same results as a single machine."""

import json
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from tests.support.cli import (
    COMMAND,
    SCRIPTS,
    create_isolated_export_cache,
    run_conformance,
    wait_until,
    write_cases,
)
from tests.support.models import (
    DATA_SET_OPTIONS,
    generate_floats,
    get_sample_arguments,
    write_data_set,
    write_square_model,
)

CASES = """
from pathlib import Path
import helper

@case(sizes={"n": range(1, 5)})
def scaled(n):
    time.sleep(0.2)
    gain = float(Path(__file__).with_name("gain.txt").read_text())
    return lambda x: helper.fn(x) * gain, (floats(n),)

@case
def rounding():
    return jax.lax.round, (np.float32([0.5, 2.5]),)

@case
def broken():
    raise ValueError("no")
"""
RUN_ARGUMENTS = ["run", "cases/cases.py", "--runtimes", "jax-jit,onnxruntime"]
GATE_ARGUMENTS = ["gate", *get_sample_arguments("conv"), "--runtimes", "node-cpu,node-wasm"]


def extract_comparable_fields(outcome):
    keys = ("case", "sizes", "toolchain", "runtime", "status", "stage", "message", "outputs")
    return [[result[key] for key in keys] for result in outcome.list_results()]


@pytest.fixture(scope="module")
def cache_variables(tmp_path_factory):
    return create_isolated_export_cache(tmp_path_factory.mktemp("cached") / "cache")


@pytest.fixture(scope="module")
def local_outcome(tmp_path_factory, cache_variables):
    directory = tmp_path_factory.mktemp("local")
    write_cases(directory / "cases/cases.py", CASES)
    (directory / "cases/helper.py").write_text("def fn(x): return x + 1")
    (directory / "cases/gain.txt").write_text("3")
    outcome = run_conformance(directory, *RUN_ARGUMENTS, "--out", "local", env=cache_variables)
    assert outcome.code == 1, outcome.out + outcome.err
    return replace(outcome, directory=directory / "local")


@pytest.mark.slow
def test_merged_shards_match_unsharded_run(local_outcome, cache_variables):
    cli = partial(run_conformance, local_outcome.directory.parent, env=cache_variables)
    for index in (1, 2):
        cli(*RUN_ARGUMENTS, "--shard", f"{index}/2", "--out", f"part{index}")
    merged = cli("merge", "part2/report.json", "part1")
    assert merged.code == 1
    assert extract_comparable_fields(merged) == extract_comparable_fields(local_outcome)
    stored_failure = merged.get_result(status="mismatch")["evidence"]["kept"]
    assert (merged.directory / stored_failure["model"]).exists()


@pytest.mark.slow
def test_sharded_gate_requires_all_matching_shards(cli):
    model = GATE_ARGUMENTS[1]
    runtimes = ["--runtimes", "node-cpu"]
    for index in (1, 2):
        assert cli(*GATE_ARGUMENTS, "--shard", f"{index}/2", "--out", f"part{index}").code == 0
    assert cli("verify", model, "--report", "part1", *runtimes).code == 1

    partial_merge = cli("merge", "part1")
    assert partial_merge.code == 3
    assert partial_merge.report["verdict"] == "incomplete"
    assert "Missing, of 2 shards: 2." in partial_merge.out
    assert cli("verify", model, "--report", partial_merge.directory, *runtimes).code == 1

    cli(*GATE_ARGUMENTS, "--shard", "2/2", "--atol", "9", "--out", "other")
    assert cli("merge", "part1", "other").code == 3
    cli("merge", "part1", "part1").assert_refused("both shard 1 of 2")
    cli("merge", "part1", "part2", "--out", "part1").assert_refused("another --out")

    complete_merge = cli("merge", "part1", "part2")
    assert complete_merge.code == 0
    assert complete_merge.get_statuses() == {"node-cpu": "pass", "node-wasm": "pass"}
    assert cli("verify", model, "--report", complete_merge.directory, *runtimes).code == 0


@pytest.mark.parametrize("shard", ["0/2", "3/2", "1", "a/b"])
def test_gate_rejects_invalid_shard(cli, shard):
    cli(*GATE_ARGUMENTS, "--shard", shard).assert_refused("--shard")


@pytest.fixture
def cluster(tmp_path_factory):
    """A Dask scheduler and two workers on loopback. The second worker declares a GPU resource."""
    directory = tmp_path_factory.mktemp("cluster")
    file = directory / "scheduler.json"
    common_options = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
    processes = []

    def start(role, *options):
        command = [
            COMMAND.with_name("dask"),
            role,
            *common_options,
            "--scheduler-file",
            file,
            *options,
        ]
        with (directory / f"{len(processes)}.log").open("w") as log:
            processes.append(subprocess.Popen(command, cwd=directory, stdout=log, stderr=log))

    try:
        start("scheduler", "--port", "0")
        for resources in ([], ["--resources", "GPU=1"]):
            start("worker", "--nthreads", "2", "--no-nanny", *resources)
        logs = [directory / "1.log", directory / "2.log"]
        wait_until(lambda: all("Registered to" in log.read_text() for log in logs))
        yield json.loads(file.read_text())["address"], processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.mark.slow
def test_cluster_matches_local_results_after_worker_loss(local_outcome, cluster):
    from distributed import Client

    address, workers = cluster
    cli = partial(run_conformance, local_outcome.directory.parent)
    with ThreadPoolExecutor(1) as executor, Client(address) as client:
        future = executor.submit(cli, *RUN_ARGUMENTS, "--no-cache", "--scheduler", address)
        worker_infos = client.scheduler_info()["workers"]
        (cpu_worker,) = (name for name, worker in worker_infos.items() if not worker["resources"])
        wait_until(lambda: future.done() or len(client.processing()[cpu_worker]) > 1)
        assert not future.done(), future.result().out + future.result().err
        workers[0].kill()
        outcome = future.result()
    assert outcome.code == 1
    assert extract_comparable_fields(outcome) == extract_comparable_fields(local_outcome)
    assert list((outcome.directory / "logs").glob("127-0-0-1-*/current-reference.log"))


def test_cluster_runs_data_set_on_one_load_of_each_runtime(cli, cluster, tmp_path):
    model = write_square_model(tmp_path / "model", [-1])
    write_data_set(tmp_path, map(generate_floats, [2002, 2003, 2005]), np.square)
    options = ["--init-script", SCRIPTS / "wrong_after_size.js", "--scheduler", cluster[0]]
    outcome = cli("gate", model, *DATA_SET_OPTIONS, "--runtimes", "node-cpu,node-wasm", *options)
    histories = [result["evidence"]["history"] for result in outcome.list_results(sample=2)]
    assert histories == [[0], [0]]


@pytest.mark.slow
def test_cluster_gate_requires_gpu_worker_for_hardware_profile(cli, cluster):
    address, workers = cluster
    gate_arguments = ["gate", *get_sample_arguments("conv_2x1_h6"), "--scheduler", address]
    outcome = cli(*gate_arguments, "--runtimes", "node-cpu,node-wasm")
    assert outcome.get_statuses() == {"node-cpu": "pass", "node-wasm": "mismatch"}

    workers[1].kill()
    outcome = cli(*gate_arguments, "--runtimes", "tfjs-webgl", "--profile", "hardware")
    assert outcome.get_result(profile=None)["status"] == "pass"
    assert (
        "no Dask worker has the resource GPU" in outcome.get_result(profile="hardware")["message"]
    )
    assert outcome.code == 3


@pytest.mark.slow
def test_cluster_fuzz_writes_findings_locally(cli, cluster):
    options = ["--runtimes", "node-cpu", "--init-script", SCRIPTS / "ten_wrong_kernels.js"]
    outcome = cli("fuzz", "--programs", 4, *options, "--scheduler", cluster[0])
    assert outcome.code == 1, outcome.out + outcome.err
    files = [
        finding[key] for finding in outcome.report["findings"] for key in ("case", "reproducer")
    ]
    assert {(outcome.directory / file).exists() for file in files} == {True}


@pytest.mark.slow
def test_gate_is_incomplete_without_scheduler(cli):
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        outcome = cli(*GATE_ARGUMENTS, "--scheduler", f"127.0.0.1:{bound_socket.getsockname()[1]}")
    assert outcome.code == 3
    assert outcome.report["verdict"] == "incomplete"
    assert "no Dask scheduler answers" in outcome.out
