"""`bench --ssh` against a real sshd on loopback, with keys made for the test."""

import os
import shutil
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from tiny_bundles import write_bundle

import hvexport
from hvexport import InputError
from hvexport.runtime.bench.remote import Remote
from hvexport.runtime.bundle.folder import Bundle


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    sshd = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
    if sshd is None:
        pytest.skip("install openssh-server")
    folder = tmp_path_factory.mktemp("sshd")
    (folder / "tmp").mkdir()
    for key in ("host", "user"):
        keygen = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key]
        subprocess.run(keygen, check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (folder / "config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nPidFile none\n"
        f"AuthorizedKeysFile {folder}/user.pub\nStrictModes no\nPasswordAuthentication no\n"
        f"KbdInteractiveAuthentication no\nSetEnv TMPDIR={folder}/tmp\n"
        'ForceCommand echo a login script talks; eval "$SSH_ORIGINAL_COMMAND"\n'
    )
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)  # sshd's service makes this when it starts
    command = [sshd, "-D", "-e", "-f", folder / "config"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("Server listening" in line for line in process.stderr)
            options = [
                *(f"Port={port}", f"IdentityFile={folder}/user", "IdentitiesOnly=yes"),
                *(f"UserKnownHostsFile={folder}/known", "BatchMode=yes", "IdentityAgent=none"),
            ]
            yield Remote("127.0.0.1", sys.executable, options), folder / "tmp"
        finally:
            process.terminate()


def test_the_round_trip_selects_here_and_leaves_nothing_there(tmp_path, server):
    remote, its_tmp = server
    bundle = write_bundle(tmp_path / "it's $HOME; a bundle", gain=1.5)
    result = hvexport.bench(bundle, targets=["onnxruntime"], seconds=0, select=True, ssh=remote)
    assert result.passed
    selection = Bundle(bundle).manifest.selected["onnxruntime"]
    assert (selection.candidate, selection.by) == ("fp32", "bench")
    assert len(list(bundle.glob("results/*.json"))) == 1
    assert not any(its_tmp.iterdir())


def test_failures_name_their_cause(tmp_path, server):
    (remote, its_tmp), bundle = server, write_bundle(tmp_path)
    with pytest.raises(InputError, match=r"on 127.0.0.1: .*no provider 'Abacus'"):
        hvexport.bench(bundle, provider="Abacus", ssh=remote)
    with pytest.raises(InputError, match=r"no such python; true.*--python"):
        hvexport.bench(bundle, ssh=replace(remote, python="no such python; true"))
    no_key = replace(remote, options=["PubkeyAuthentication=no", *remote.options])
    with pytest.raises(InputError, match=r"ssh to 127.0.0.1 failed: .*Permission denied"):
        hvexport.bench(bundle, ssh=no_key)
    assert not any(its_tmp.iterdir())
