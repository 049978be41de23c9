import http.client

import pytest

from conformance.runtimes.page_server import PageServer


@pytest.fixture
def server(tmp_path):
    for name in ("listed.json", "private.txt"):
        (tmp_path / name).write_text(name)
    with PageServer() as server:
        server.files["model/listed.json"] = tmp_path / "listed.json"
        yield server
        server.shutdown()


def get_status(server, path):
    connection = http.client.HTTPConnection("127.0.0.1", server.server_port)
    connection.request("GET", path)
    status = connection.getresponse().status
    connection.close()
    return status


def test_server_listens_on_loopback_and_serves_only_registered_files(server, tmp_path):
    assert server.server_address[0] == "127.0.0.1"
    assert get_status(server, f"/{server.secret}/model/listed.json") == 200
    for name in ("model/private.txt", "model/../private.txt", "model/", tmp_path / "private.txt"):
        assert get_status(server, f"/{server.secret}/{name}") == 404
    assert get_status(server, "/guess/model/listed.json") == 404
