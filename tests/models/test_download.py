"""Downloads of pretrained weights, from a server on the loopback interface."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from cucssod.errors import InputError
from cucssod.models.pretrained import fetch_weights

WEIGHTS = b"pretrained weights"


class HubHandler(BaseHTTPRequestHandler):
    def send_weights(self):
        """Apply the next of the server's faults for this HTTP method, or send the file."""
        faults = self.server.faults.get(self.command)
        if (status := faults.pop(0) if faults else 200) == "timeout":
            self.rfile.read(1)  # returns when the client closes the connection
            return
        self.send_response(status)
        for name, value in {"X-Repo-Commit": "a" * 40, "ETag": "b" * 64, "Content-Length": len(WEIGHTS)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(WEIGHTS)

    do_GET = do_HEAD = send_weights


@pytest.fixture
def hub_server(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        server.faults, server.retry_delays = {}, []
        overrides = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_ETAG_TIMEOUT": 0.5,
            "HF_HUB_DOWNLOAD_TIMEOUT": 0.5,
        }
        for name, value in overrides.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=server.retry_delays.append))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    "faults", [{"HEAD": [429, 429, 503]}, {"HEAD": ["timeout"]}, {"GET": [429]}, {"GET": ["timeout"]}], ids=str
)
def test_a_download_survives_transient_faults_and_is_cached(faults, hub_server):
    hub_server.faults = {method: list(statuses) for method, statuses in faults.items()}
    assert fetch_weights("resnet26.bt_in1k").read_bytes() == WEIGHTS
    assert not any(hub_server.faults.values())
    hub_server.faults = {"HEAD": [404]}
    assert fetch_weights("resnet26.bt_in1k").read_bytes() == WEIGHTS and hub_server.faults["HEAD"]


def test_an_unreachable_hub_gives_an_input_error_within_half_a_minute(hub_server):
    hub_server.shutdown()
    hub_server.server_close()
    with pytest.raises(InputError, match=r"ConnectError.*resolve/main/model.safetensors.*--weights"):
        fetch_weights("resnet26.bt_in1k")
    assert 0 < sum(hub_server.retry_delays) < 30
