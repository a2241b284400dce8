"""Downloads, from a server on loopback that misbehaves as it is told to."""

import dataclasses
import hashlib
import http.server
import threading

import numpy as np
import pytest

import nin
from nin.data import download as downloads
from nin.data.named import NAMED_SETS, Host

CONTENT = np.random.default_rng(0).bytes(300_000)
CHECKSUM = hashlib.sha256(CONTENT).hexdigest()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.server.requests.append((self.path, start))
        answer = self.server.script.pop(0)
        if isinstance(answer, int):
            self.send_error(answer)
            return
        start = 0 if answer == "from the start" else start
        body = b"<html>Please log in</html>" if answer == "login page" else CONTENT[start:]
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if answer == "half" else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address, server.requests = f"http://127.0.0.1:{server.server_port}/", []
        second = Host(f"{address}second/", {"b": CHECKSUM})
        local = dataclasses.replace(NAMED_SETS["cifar10"], address=address, files={"a": CHECKSUM}, second_host=second)
        monkeypatch.setitem(NAMED_SETS, "cifar10", local)
        monkeypatch.setattr(downloads, "_WAITS", (0, 0))
        monkeypatch.setenv("NIN_CACHE", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("script", "requests"),
    [
        ([503, 429, "whole"], [("/a", 0)] * 3),
        (["half", "half", "whole"], [("/a", 0), ("/a", 150_000), ("/a", 225_000)]),
        (["half", "from the start"], [("/a", 0), ("/a", 150_000)]),
        ([404, "whole"], [("/a", 0), ("/second/b", 0)]),
        (["login page", "whole"], [("/a", 0), ("/second/b", 0)]),
        ([503, 503, 503, "whole"], [("/a", 0)] * 3 + [("/second/b", 0)]),
    ],
)
def test_it_gets_there_and_is_not_fetched_again(server, script, requests):
    server.script = list(script)
    for _ in range(2):
        (file,) = downloads.download("cifar10").glob("[!.]*")
        assert file.read_bytes() == CONTENT and server.requests == requests


def test_what_arrived_is_kept_for_the_next_run(server):
    server.script = ["half", 503, 503, 404]
    with pytest.raises(nin.InputError, match=r"Could not download .*/a .*503.*second/b .*404.*local copy"):
        downloads.download("cifar10")
    server.script = ["whole"]
    assert (downloads.download("cifar10") / "a").read_bytes() == CONTENT and server.requests[-1] == ("/a", 150_000)


def test_it_shows_its_progress(server, monkeypatch, capsys):
    monkeypatch.setattr("nin.console._SECONDS_BETWEEN_LINES", 0)
    server.script = ["whole"]
    downloads.download("cifar10")
    assert "Downloading: 100%" in capsys.readouterr().err
