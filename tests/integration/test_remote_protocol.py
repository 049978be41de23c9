"""The result of a model run when the remote page disconnects, reconnects or sends bad replies."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from conformance.errors import CrashedError, TimedOutError, UnavailableError
from conformance.runtimes.browsers import remote
from conformance.runtimes.browsers.host import DeviceDisconnectedError, Page
from conformance.runtimes.browsers.remote import RemoteDevice
from conformance.toolchains.machine import Machine
from conformance.workers.pool import Pool
from tests.support.cli import wait_until
from tests.support.device import FakeDevicePage

PAGE = Page("played", {}, {})
RUN_RESULT = {"outputs": {"run": {"y": np.ones(2, np.float32)}}}


@pytest.fixture
def pool():
    with contextlib.closing(Pool(None, jobs=1, timeout=60)) as pool:
        yield pool


@pytest.fixture
def host(pool):
    return RemoteDevice(Machine(pool, print))


@pytest.fixture
def submit_run(pool, host):
    """A function that starts a model run and returns its future."""

    def run():
        device = host.open_page(PAGE)
        return device, host.run_model(PAGE, {}, {"feeds": {"run": {}}}, "a test")

    with ThreadPoolExecutor() as executor:
        yield lambda: executor.submit(run)
        pool.close()


@pytest.fixture
def active_run(host, submit_run):
    """A page that has received a `run` call, and the future of that run."""
    future = submit_run()
    wait_until(lambda: host._server)
    page = FakeDevicePage(host._server)
    page.start_frame(page.connect(), renderer="first")
    assert page.receive_call()["call"] == "run"
    return page, future


def complete_run(page, state=None, renderer="first"):
    page.start_frame(state, renderer=renderer)
    page.receive_call()
    page.reply({"value": RUN_RESULT})


def test_remote_device_times_out_without_connection(pool, submit_run, monkeypatch, capsys):
    monkeypatch.setattr(remote, "MIN_CONNECT_TIMEOUT_SECONDS", 0)
    pool.timeout = 0.2
    for _ in range(2):
        with pytest.raises(UnavailableError, match=r"no device opened the address in 0\.2 s"):
            submit_run().result()
    stderr = capsys.readouterr().err
    assert stderr.count("Waiting 0.2 s") == 1
    assert stderr.count("http://127.0.0.1:") == 1
    assert "adb reverse" in stderr
    assert "█" in stderr


@pytest.mark.parametrize(
    ("page_status", "last"), [({}, "orderly"), ({"left": True}, ""), ({"hidden": True}, "running")]
)
def test_model_reruns_after_page_reload_or_backgrounding(active_run, page_status, last):
    page, future = active_run
    page.post_status(**page_status)
    page.disconnect()
    complete_run(page, page.connect(last=last))
    device, execution = future.result()
    assert device["details"] == {"user_agent": "<b>played</b>"}
    assert execution["outputs"]["run"]["y"].tolist() == [1, 1]
    assert "the model ran again" in execution["warnings"][0]


@pytest.mark.parametrize(("hidden", "last"), [(False, "running"), (True, "context-lost")])
def test_crash_or_context_loss_is_reported_despite_reconnect(active_run, submit_run, hidden, last):
    page, future = active_run
    page.post_status(hidden=hidden)
    page.disconnect()
    page.connect(last=last)
    with pytest.raises(CrashedError):
        future.result()
    next_future = submit_run()
    complete_run(page)
    assert next_future.result()


def test_reconnect_on_different_gpu_is_unavailable(active_run):
    page, future = active_run
    page.start_frame(page.connect(last="orderly"), renderer="second")
    with pytest.raises(UnavailableError, match="the device changed"):
        future.result()


@pytest.mark.parametrize(
    ("leave", "message"),
    [
        (FakeDevicePage.disconnect, "closed its page"),
        (lambda page: page.post_status(hidden=True), "in the background"),
        (lambda page: None, "it disconnected, or its page is frozen"),
    ],
    ids=["closes", "hides", "goes-silent"],
)
def test_disconnected_device_is_awaited_once_and_can_reconnect(
    pool, active_run, submit_run, leave, message
):
    page, future = active_run
    leave(page)
    pool.timeout = 0.6
    with pytest.raises(DeviceDisconnectedError, match=message):
        future.result()
    pool.timeout = 600
    with pytest.raises(DeviceDisconnectedError, match=message):
        submit_run().result(60)
    page.connect()
    next_future = submit_run()
    complete_run(page)
    assert next_future.result()


def test_model_hang_in_responsive_page_times_out(pool, active_run):
    page, future = active_run
    pool.timeout = 4
    wait_until(lambda: page.post_status() and future.done())
    with pytest.raises(TimedOutError):
        future.result()


@pytest.mark.parametrize(
    "reply",
    [
        [],
        {"stage": "elsewhere"},
        {"error": {"kind": "pass", "message": ""}},
        {"value": {"outputs": {}}},
        {"value": {"outputs": {"run": {"y": [1, 1]}}}},
        {"value": RUN_RESULT | {"gpu_calls": "many"}},
        {"value": RUN_RESULT | {"seconds": float("nan")}},
    ],
    ids=lambda reply: str(reply)[-30:],
)
def test_malformed_reply_is_reported_as_unavailable(active_run, reply):
    page, future = active_run
    page.reply(reply)
    with pytest.raises(UnavailableError, match="cannot be used"):
        future.result()
