"""Running `bench.pyz` on another machine, over one connection of the system's `ssh`.

The bundle goes up as a tar stream into a temporary folder, which is removed afterwards. The
result and any engines come back as a zip file.
"""

import io
import json
import logging
import shlex
import shutil
import subprocess
import tarfile
import tempfile
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

from hvexport.runtime.bench.flags import SERVE
from hvexport.runtime.bench.measure import BenchOptions, Engines, measure
from hvexport.runtime.bench.results import BenchResult
from hvexport.runtime.bundle.folder import BENCH, MANIFEST, Bundle
from hvexport.runtime.bundle.pyz import pack_runtime
from hvexport.runtime.errors import CheckFailed, InputError
from hvexport.runtime.progress import log
from hvexport.runtime.records import dumps, from_json

_SSH_FAILED, _NOT_FOUND = 255, 127
_SCRIPT = """\
folder=$(mktemp -d) || exit 2
trap 'rm -rf "$folder"' EXIT
trap 'exit 130' HUP INT PIPE TERM
tar -xmf - -C "$folder" || exit 2
{python} "$folder/{bench}" "$folder/bundle" {flags} "$folder" >/dev/null || exit $?
cat "$folder/answer.zip"
"""


@dataclass(frozen=True)
class Remote:
    """`host` is what `ssh` takes, and each of `options` is an `-o` value, such as `Port=2222`."""

    host: str
    python: str = "python3"
    options: Sequence[str] = ()


def measure_remotely(
    bundle: Bundle, options: BenchOptions, remote: Remote
) -> tuple[BenchResult, Engines]:
    if not remote.host or remote.host.startswith("-"):
        raise InputError(f"{remote.host!r} is not a host: give [user@]host, as for ssh")
    if shutil.which("ssh") is None:
        raise InputError("there is no ssh on the PATH: install an OpenSSH client")
    bundle.candidates(options.targets)
    options = replace(options, trust=all(map(bundle.trusts, bundle.manifest.kept)))
    home = "~/" if remote.python.startswith("~/") else ""
    script = _SCRIPT.format(
        python=home + shlex.quote(remote.python.removeprefix(home)),
        bench=BENCH,
        flags="--quiet " * (not log.isEnabledFor(logging.INFO)) + SERVE,
    )
    flags = [part for option in remote.options for part in ("-o", option)]
    # On one line, which login shells other than sh also accept.
    command = ["ssh", "-T", *flags, remote.host, f"sh -c {shlex.quote(_one_line(script))}"]
    log.info("sending the bundle to %s", remote.host)
    with tempfile.TemporaryFile() as upload, tempfile.TemporaryFile() as answer:
        _pack_request(bundle, options, upload)
        status, last_line = _run(command, upload, answer)
        if status == _SSH_FAILED:
            raise InputError(f"ssh to {remote.host} failed: {last_line}")
        if status == _NOT_FOUND:
            raise InputError(f"{remote.host}: {last_line}; name its Python with --python")
        if status:
            kind = InputError if status == InputError.exit_status else CheckFailed
            raise kind(f"on {remote.host}: {last_line.removeprefix('error: ')}")
        return _unpack_answer(answer, remote.host)


def serve(bundle: Bundle, folder: Path) -> BenchResult:
    """The remote side: run the request that was unpacked into `folder`, and zip the result."""
    request = json.loads((folder / "request.json").read_bytes())
    options = from_json(BenchOptions, request, "the request")
    if options.trust:
        bundle.trust()
    result, engines = measure(bundle, options)
    with zipfile.ZipFile(folder / "answer.zip", "w") as archive:
        archive.writestr("result.json", dumps(result))
        for target, choice in result.fastest.items():
            if (key := f"{target}/{choice.candidate}") in engines:
                archive.writestr(key, engines[key])
    return result


def _one_line(script: str) -> str:
    return "; ".join(script.splitlines())


def _pack_request(bundle: Bundle, options: BenchOptions, file: IO[bytes]) -> None:
    """Packs the bundle's own files, and this version's `bench.pyz` to read the request."""
    contents = {BENCH: pack_runtime(), "request.json": dumps(options).encode()}
    with tarfile.open(fileobj=file, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for name, content in contents.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
        for name in (MANIFEST, *bundle.manifest.hashes):
            entry = tarfile.TarInfo(f"bundle/{name}")
            entry.size = (bundle.folder / name).stat().st_size
            with (bundle.folder / name).open("rb") as source:
                archive.addfile(entry, source)
    file.seek(0)


def _run(command: list[str], upload: IO[bytes], answer: IO[bytes]) -> tuple[int, str]:
    """Runs ssh and logs its stderr as progress. Returns the exit status and stderr's last line."""
    last_line = "no reason given"
    with subprocess.Popen(command, stdin=upload, stdout=answer, stderr=subprocess.PIPE) as ssh:
        try:
            for line in ssh.stderr or ():
                last_line = line.decode(errors="replace").strip() or last_line
                if not last_line.startswith("error: "):
                    log.info("  %s", last_line)
        except BaseException:
            ssh.terminate()
            raise
    return ssh.returncode, last_line


def _unpack_answer(answer: IO[bytes], host: str) -> tuple[BenchResult, Engines]:
    try:
        # A zip file is read from its end, so whatever a login script printed does no harm.
        with zipfile.ZipFile(answer) as archive:
            engines = {name: archive.read(name) for name in archive.namelist()}
        data = json.loads(engines.pop("result.json"))
    except (zipfile.BadZipFile, KeyError, ValueError) as error:
        raise InputError(f"{host} sent back no result: can it run commands over ssh?") from error
    return from_json(BenchResult, data, f"the result from {host}"), engines
