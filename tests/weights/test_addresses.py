"""Weights by address, from a local server that also plays Hugging Face."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest
import torch

import kairkit
from kairkit.core.errors import InputError
from kairkit.weights.addresses import local_file
from kairkit.weights.files import read_weights
from tests.support.exporting import run_export
from tests.support.harness import assert_identical

COMMIT = "a" * 40


class Files(BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = unquote(self.path.partition("?")[0])
        self.body = self.server.files.get(path, b"")
        self.send_response(200 if path in self.server.files else 404)
        headers = {
            "Content-Length": len(self.body),
            "X-Repo-Commit": COMMIT,
            "ETag": hashlib.sha1(self.body).hexdigest(),
        }
        for name, value in (headers | ({} if self.body else {"X-Error-Code": "EntryNotFound"})).items():
            self.send_header(name, str(value))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.server.fetches += 1
        self.wfile.write(self.body[: len(self.body) // 2] if "cut" in self.path else self.body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        server.files, server.fetches, server.url = {}, 0, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def weights(project):
    project.train({"task": "first", "train.total_iter": 2}).ok()
    return project.models("first") / "2_G.pth"


def test_an_address_is_fetched_once_and_serves_every_command(project, server, weights):
    server.files["/v1/my net.pth"] = content = weights.read_bytes()
    address = f"{server.url}/v1/my net.pth#sha256={hashlib.sha256(content).hexdigest()[:16].upper()}"
    project.train({"task": "whole", "path.pretrained_netG": str(weights)}).ok()
    project.train({"path.pretrained_netG": address, "train.total_iter": 4}).ok()
    assert "pretrained_netG was" not in project.train({"path.pretrained_netG": address}).ok().text
    project.assert_same_run(8)
    assert project.scores({}, "--model_path", address)["mean"] == project.scores({}, "--model_path", weights)["mean"]
    assert kairkit.load(address).weights.read_bytes() == content
    run_export(project, "safetensors", "--model_path", address).ok()
    assert_identical(
        dict(sorted(read_weights(project.folder / "my net.safetensors").tensors.items())),
        dict(sorted(torch.load(weights).items())),
    )
    assert server.fetches == 1


def test_two_addresses_that_end_alike_are_two_files(server, tmp_path):
    for number in (1, 2):
        torch.save({"weight": torch.tensor(number)}, tmp_path / "a.pth")
        server.files[f"/{number}/model.pth"] = (tmp_path / "a.pth").read_bytes()
    assert [torch.load(local_file(f"{server.url}/{number}/model.pth"))["weight"] for number in (1, 2)] == [1, 2]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.pth#sha256=0123456789", "has the SHA-256"),
        ("a.pth#md5=0123456789", "#sha256="),
        ("cut.pth", "cut off"),
        ("page.pth", "a web page"),
        ("absent.pth", "404"),
    ],
)
def test_a_wrong_download_is_refused_and_not_kept(server, tmp_path, name, message):
    torch.save({"weight": torch.zeros(99)}, tmp_path / "a.pth")
    server.files = dict.fromkeys(("/a.pth", "/cut.pth"), (tmp_path / "a.pth").read_bytes()) | {"/page.pth": b"<html>"}
    with pytest.raises(InputError, match=message) as refusal:
        local_file(f"{server.url}/{name}")
    assert server.url in str(refusal.value) and not [path for path in tmp_path.glob("torch/**/*") if path.is_file()]


def test_offline_the_message_says_where_to_put_the_file(project, server, weights):
    server.shutdown()
    server.server_close()
    changes = {"path.pretrained_netG": f"{server.url.replace('http', 'https')}/net.pth"}
    text = project.train(changes).refused("path.pretrained_netG", "put it at").text
    Path(text.rpartition("put it at ")[2].strip().removesuffix(".")).write_bytes(weights.read_bytes())
    project.train(changes).ok()


def test_hugging_face_names(project, server, weights):
    pytest.importorskip("huggingface_hub")
    run_export(project, "safetensors", "--model_path", weights, "--output", "a.safetensors").ok()
    server.files = {
        "/me/usual/resolve/main/model.safetensors": (project.folder / "a.safetensors").read_bytes(),
        "/me/two/resolve/v2/x4/net.pth": weights.read_bytes(),
        "/me/one/resolve/main/net.pth": weights.read_bytes(),
    }
    for repo, names in (("one", ["README.md", "net.pth"]), ("two", ["a.pth", "b.pth"])):
        listed = [{"type": "file", "path": name, "size": 1, "oid": COMMIT} for name in names]
        server.files[f"/api/models/me/{repo}/tree/main"] = json.dumps(listed).encode()
    program = f"""
        import os
        os.environ.update(HF_ENDPOINT="{server.url}", HF_HUB_CACHE="hub", HF_HOME="home", HF_HUB_OFFLINE="0")
        import kairkit
        for name in ("me/usual", "hf://me/two@v2/x4/net.pth", "hf://me/one", "me/two", "test/net", "me/net.pth"):
            try:
                print(name, kairkit.load(name)("test/0.png").sum())
            except kairkit.InputError as error:
                print(name, error)
    """
    lines = project.python(program).ok().text.splitlines()
    found = dict(line.split(" ", 1) for line in lines if line.startswith(("me/", "hf:", "test/")))
    wanted = str(kairkit.load(weights)(project.folder / "test/0.png").sum())
    assert found["me/usual"] == found["hf://me/two@v2/x4/net.pth"] == found["hf://me/one"] == wanted
    assert "has: a.pth, b.pth" in found["me/two"]
    assert found["test/net"].startswith("Cannot read") and found["me/net.pth"].startswith("Cannot read")


@pytest.mark.download
def test_a_real_name_on_hugging_face():
    assert "layer4.1.conv2.weight" in read_weights(local_file("timm/resnet18.a1_in1k", bare_names=True)).tensors
