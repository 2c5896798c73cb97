import dataclasses
import hashlib
import subprocess
import sys

import pytest
import safetensors.torch
import torch

import hvexport
from hvexport import InputError
from hvexport.sources.checkpoints.download import fetch_checkpoint
from hvexport.zoo.catalog import CATALOG


@pytest.fixture
def server(http_server, tmp_path, monkeypatch):
    monkeypatch.setenv("HVEXPORT_CACHE", str(tmp_path))
    http_server.body = safetensors.torch.save({"w": torch.arange(1000.0)})
    http_server.url += "/weights.pth"
    return http_server


def test_pretrained_weights_are_downloaded_once(server, monkeypatch):
    entry = CATALOG["mixformer-b0"]
    config = entry.config | {"depths": (1, 1, 1, 1)}
    monkeypatch.setitem(
        CATALOG, entry.name, dataclasses.replace(entry, url=server.url, config=config)
    )
    published = hvexport.create_model(entry.name, num_classes=4)
    server.body = safetensors.torch.save(published.state_dict())
    for _ in range(2):
        model = hvexport.create_model(entry.name, pretrained=True)
        assert torch.equal(model.head.weight, published.head.weight)
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"cut": 100}, "IncompleteRead"),
        ({"cut": 100, "gives_length": False}, "not a whole checkpoint"),
        ({"body": b"<html>Sign in</html>"}, "not a whole checkpoint"),
        ({"status": 404}, "404"),
    ],
)
def test_a_failed_download_is_not_cached(server, tmp_path, fault, message):
    healthy = {name: getattr(server, name) for name in fault}
    vars(server).update(fault)
    with pytest.raises(InputError, match=message):
        fetch_checkpoint(server.url)
    assert {file.suffix for file in tmp_path.iterdir()} <= {".lock"}
    vars(server).update(healthy)
    assert fetch_checkpoint(server.url).tensors["w"][999] == 999


def test_a_damaged_cache_entry_is_named(server, tmp_path):
    (tmp_path / "weights.pth").write_bytes(server.body[:50])
    with pytest.raises(InputError, match=r"weights.pth is damaged: delete it"):
        fetch_checkpoint(server.url)


def test_two_processes_share_one_download(server):
    code = (
        "from hvexport.sources.checkpoints.download import fetch_checkpoint as fetch; "
        "print(flush=True); "
        f"print(int(fetch({server.url!r}).tensors['w'].sum()))"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as other:
        # The download stays open until the other process is asking for the same file.
        server.before_body = other.stdout.readline
        assert fetch_checkpoint(server.url).tensors["w"].sum() == 499500
        assert other.stdout.read().strip() == b"499500"
    assert len(server.requests) == 1


def test_checksums_guard_the_download_and_the_cache(server, tmp_path):
    with pytest.raises(InputError, match="does not match"):
        fetch_checkpoint(server.url, "0" * 64)
    assert fetch_checkpoint(server.url, hashlib.sha256(server.body).hexdigest()).tensors
    (tmp_path / "weights.pth").write_bytes(server.body[:-1] + b"\1")
    with pytest.raises(InputError, match="is damaged"):
        fetch_checkpoint(server.url)
